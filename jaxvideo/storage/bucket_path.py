"""A path in a Google Cloud Storage bucket. gcsfs is imported only once a bucket is used."""

import contextlib
import errno
import functools
import io
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from jaxvideo.errors import InputError, ResourceError
from jaxvideo.storage.interface import Stamp, reporting_full_disk

_LEAST_READ_AHEAD, _MOST_READ_AHEAD = 2**16, 2**24
_REQUESTS_AT_ONCE = 8


class Stored(NamedTuple):
    """What a bucket says of an object. Its generation changes with every write."""

    size: int
    generation: int

    @property
    def stamp(self) -> Stamp:
        return Stamp(self.size, str(self.generation))

    @classmethod
    def of(cls, info: Mapping[str, Any]) -> "Stored":
        return cls(int(info["size"]), int(info["generation"]))


@dataclass(frozen=True, order=True)
class BucketPath:
    """The part of `pathlib.Path` that a bucket can honour. A folder is there as long as an object is below it.

    Nothing is cached, since other hosts write too, and no name is ever taken for a pattern.
    """

    bucket: str
    key: PurePosixPath

    def __str__(self) -> str:
        return "/".join(("gs:/", self.bucket, *self.key.parts))

    __fspath__ = __str__

    def __truediv__(self, name: str | os.PathLike[str]) -> "BucketPath":
        return BucketPath(self.bucket, self.key / name)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def stem(self) -> str:
        return self.key.stem

    @property
    def suffix(self) -> str:
        return self.key.suffix

    @property
    def anchor(self) -> str:
        return f"gs://{self.bucket}/"

    @property
    def parent(self) -> "BucketPath":
        return BucketPath(self.bucket, self.key.parent)

    def resolve(self) -> "BucketPath":
        return self

    absolute = resolve

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self) -> bool:
        try:
            return bool(self.name and self.stored())
        except FileNotFoundError:
            return False

    def is_dir(self) -> bool:
        return any(self._pages(maxResults=1))

    def stored(self) -> Stored:
        with self._client() as client:
            return Stored.of(client.call("GET", "b/{}/o/{}", self.bucket, str(self.key), json_out=True))

    def glob(self, pattern: str) -> list["BucketPath"]:
        """The matching files and folders directly in this one."""
        names = {name.rstrip("/") for page in self._pages(delimiter="/") for name in page}
        return [self / name for name in sorted(names) if name and PurePosixPath(name).match(pattern)]

    def files(self) -> dict[str, Stored]:
        """The files at any depth, by relative name. Names that no disk could hold, such as a/../b, are left out."""
        found = (entry for page in self._pages() for entry in page.items())
        return {name: Stored.of(info) for name, info in found if not {"", ".", ".."} & set(name.split("/"))}

    def read_bytes(self, start: int | None = None, stop: int | None = None, generation: int | None = None) -> bytes:
        with self._client() as client:
            return client.cat_file(str(self), start, stop, generation=generation)

    def read_text(self) -> str:
        return self.read_bytes().decode()

    def reader(self, stored: Stored | None = None) -> io.IOBase:
        """A file that fetches only the ranges that are read, all from one generation of the object."""
        return _Ranges(self, stored or self.stored())

    def write_bytes(self, data: bytes, *, replacing: int | None = None) -> None:
        """The object appears whole or not at all.

        With `replacing`, raise `FileExistsError` unless the object has that generation; 0 stands for no object.
        """
        with self._client() as client:
            client.pipe_file(str(self), data, if_generation_match=replacing)

    def upload(self, source: Path, *, exclusive: bool = False) -> None:
        with self._client() as client:
            client.put_file(str(source), str(self), mode="create" if exclusive else "overwrite")

    def download(self, target: Path) -> None:
        with self._client() as client, reporting_full_disk(target.parent):
            client.get_file(str(self), str(target))

    def unlink(self, *, generation: int | None = None) -> None:
        """With `generation`, raise `FileExistsError` if the object has another."""
        self._delete(str(self.key), ifGenerationMatch=generation)

    def remove_tree(self) -> None:
        in_parallel(self._delete, [self._prefix + name for page in self._pages() for name in page])

    @property
    def _prefix(self) -> str:
        return "".join(f"{part}/" for part in self.key.parts)

    def _delete(self, name: str, **conditions: int | None) -> None:
        with contextlib.suppress(FileNotFoundError), self._client() as client:  # a retry finds it gone
            client.call("DELETE", "b/{}/o/{}", self.bucket, name, **conditions)

    def _pages(self, **options: Any) -> Generator[dict[str, Any]]:
        """The listing below this folder: by relative name, an object's facts, or None for a folder."""
        while True:
            with self._client() as client:
                page = client.call("GET", "b/{}/o", self.bucket, prefix=self._prefix, json_out=True, **options)
            entries = dict.fromkeys(page.get("prefixes", ())) | {item["name"]: item for item in page.get("items", ())}
            yield {name.removeprefix(self._prefix): info for name, info in entries.items()}
            if "nextPageToken" not in page:
                return
            options["pageToken"] = page["nextPageToken"]

    @contextlib.contextmanager
    def _client(self) -> Generator[Any]:
        from gcsfs.retry import GenerationMismatchError

        client = _connect(self.bucket)
        try:
            yield client
        except FileNotFoundError as error:
            raise FileNotFoundError(errno.ENOENT, "No such object", str(self)) from error
        except (FileExistsError, GenerationMismatchError) as error:
            raise FileExistsError(errno.EEXIST, "Another process has written the object", str(self)) from error
        except InputError:
            raise
        except Exception as error:  # gcsfs passes on those of aiohttp and google-auth, which share no base
            _raise_if_transient(error, self)
            raise InputError(f"A request for {self} failed ({_cause(error)}). Check your access to it.") from error


def in_parallel(request: Callable[[str], Any], names: Iterable[str]) -> list[Any]:
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(request, names))


class _Ranges(io.IOBase):
    """Keeps its last few ranges, since a row's small cells lie between its large ones, and are not read in order."""

    def __init__(self, path: BucketPath, stored: Stored) -> None:
        self._path, (self._size, self._generation), self._position = path, stored, 0
        self._held: deque[tuple[int, bytes]] = deque(maxlen=3)
        self._ahead = _LEAST_READ_AHEAD

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1, /) -> bytes:
        start, stop = self._position, self._size if size < 0 else min(self._position + size, self._size)
        if start >= stop:
            return b""
        begun = [(first, data) for first, data in self._held if first <= start <= first + len(data)]
        if not (whole := [(first, data) for first, data in begun if stop <= first + len(data)]):
            self._ahead = min(2 * self._ahead, _MOST_READ_AHEAD) if begun else _LEAST_READ_AHEAD
            data = self._path.read_bytes(start, min(stop + self._ahead, self._size), self._generation)
            self._held.append((start, data))
        (first, data), self._position = (whole or self._held)[-1], stop
        return data[start - first : stop - first]


@functools.cache
def _connect(bucket: str) -> Any:
    """A client that is known to reach the bucket, so that a later 'not found' is about an object."""
    import fsspec.config

    # Orbax makes its own client, which would otherwise miss what other hosts, tensorstore and ours have written.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    os.environ.setdefault("EPATH_USE_TF", "0")
    try:
        client = fsspec.filesystem("gcs")
        client.call("GET", "b/{}/o", bucket, maxResults=1)
    except FileNotFoundError as error:
        raise InputError(f"There is no bucket gs://{bucket}. Check its name, or create it.") from error
    except Exception as error:
        _raise_if_transient(error, f"gs://{bucket}")
        raise InputError(
            f"Cannot open gs://{bucket} ({_cause(error)}). Run `gcloud auth application-default login`, or give "
            "this machine's service account access to the bucket."
        ) from error
    return client


def _raise_if_transient(error: Exception, url: object) -> None:
    """gcsfs has already retried these for a while. It retries a refused login too, which is for the user to mend."""
    from gcsfs.retry import is_retriable
    from google.auth.exceptions import RefreshError

    is_login = isinstance(error, RefreshError) or getattr(error, "code", None) == 401
    if isinstance(error, TimeoutError | ConnectionError) or (is_retriable(error) and not is_login):
        raise ResourceError(f"The network or the service failed for {url} ({_cause(error)}). Try again.") from error


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
