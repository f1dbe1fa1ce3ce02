"""The operations on files, for a path of any kind. `storage_of` is the one place that tells the kinds apart."""

import os
import re
import threading
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, TypeAlias

from jaxvideo.errors import InputError
from jaxvideo.storage.bucket import Bucket
from jaxvideo.storage.bucket_path import BucketPath
from jaxvideo.storage.disk import Disk
from jaxvideo.storage.interface import UNFINISHED, Stamp, Storage

if TYPE_CHECKING:
    import pyarrow as pa

AnyPath: TypeAlias = Path | BucketPath

_BUCKET_URL = re.compile(r"gs:/+([^/]*)(.*)", re.DOTALL)  # pathlib leaves one slash of the two
_OTHER_URL = re.compile(r"[a-z][a-z0-9]+://")
_LONGEST_NAME, _LONGEST_PATH = 255, 4095  # in bytes
_DISK: Storage[Path] = Disk()
_BUCKET: Storage[BucketPath] = Bucket()


def storage_of(path: AnyPath) -> Storage[Any]:
    return _BUCKET if isinstance(path, BucketPath) else _DISK


def locate(path: str | os.PathLike[str]) -> AnyPath:
    """What a user's path or gs:// URL names. A leading `~name` is a home folder only if there is such a user."""
    text = os.fspath(path)
    try:
        raw = os.fsencode(text)
    except UnicodeEncodeError:
        raise InputError(f"{text!a:.200} is not a path: it holds half of a character.") from None
    if b"\0" in raw:
        raise InputError(f"{text!r:.200} is not a path: it holds a null character.")
    if url := _BUCKET_URL.fullmatch(text):
        return BucketPath(url[1], PurePosixPath(url[2].lstrip("/")))
    if _OTHER_URL.match(text):
        raise InputError(f"{text:.200} is neither on a disk nor in a gs:// bucket. Download it, or mount its storage.")
    if len(raw) > _LONGEST_PATH or max(map(len, raw.split(b"/"))) > _LONGEST_NAME:
        raise InputError(f"{text:.80}... is too long for a path, in which a name has at most {_LONGEST_NAME} bytes.")
    return Path(os.path.expanduser(text))  # noqa: PTH111  (pathlib's raises an error for ~draft.png)


def on_disk(path: str | os.PathLike[str], purpose: str) -> Path:
    """For what cannot be in a bucket."""
    if storage_of(found := locate(path)) is not _DISK:
        raise InputError(f"{purpose} cannot be in a bucket, as {found} is. Use a disk, or mount it with gcsfuse.")
    return Path(found)


def list_files(root: AnyPath) -> list[Path]:
    """Files at any depth, relative to `root` and sorted. Linked folders are entered once, hidden ones never."""
    return storage_of(root).list_files(root)


def stamps(root: AnyPath, names: Collection[str]) -> dict[str, Stamp]:
    """The size and version of each named file below `root`, without reading any."""
    return storage_of(root).stamps(root, names)


def open_file(path: AnyPath) -> tuple["pa.NativeFile", Stamp]:
    """For random access to the version that has the returned stamp. A bucket sends only the ranges that are read."""
    return storage_of(path).open_file(path)


def local(path: AnyPath, wanted: Callable[[str], bool] = lambda name: True) -> Path:
    """A path on disk as it is; for one in a bucket, an up-to-date copy of the file, or of a folder's wanted files."""
    return storage_of(path).local(path, wanted)


def scratch_folder(folder: AnyPath) -> Path:
    """A place on disk for work in progress that outlives a kill: the folder itself, or one in the user's cache."""
    return storage_of(folder).scratch_folder(folder)


def check_writable(path: AnyPath) -> None:
    """Refuse a place where no file can be made. Creates nothing."""
    _refuse_mangled_url(path)
    storage_of(path).check_writable(path)


def check_space(path: AnyPath, needed_bytes: float, purpose: str) -> None:
    """Raise `DiskFullError` unless that much can be written at `path`, which need not exist yet."""
    storage_of(path).check_space(path, needed_bytes, purpose)


def atomic_file(path: AnyPath, *, exclusive: bool = False) -> AbstractContextManager[Path]:
    """A scratch path on disk that becomes `path` if the block ends well, and is removed otherwise.

    The file follows the umask, and a full disk is a `DiskFullError`. With `exclusive`, a file that is there by the end
    of the block stays, and `FileExistsError` is raised: of several commands that want one name, exactly one gets it.
    """
    _refuse_mangled_url(path)
    return storage_of(path).atomic_file(path, exclusive)


def write_atomically(path: AnyPath, content: str | bytes, *, exclusive: bool = False) -> None:
    with atomic_file(path, exclusive=exclusive) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def remove_partial_files(folder: AnyPath, *, idle_seconds: float = 0) -> None:
    """Clear what killed `atomic_file`s left. Without the folder's lock, spare live writers with `idle_seconds`."""
    storage_of(folder).remove_partial_files(folder, idle_seconds)


def staged_folder(output: AnyPath, *, last: str | None = None, resume: bool = False) -> AbstractContextManager[Path]:
    """An empty folder on disk whose files become `output`, which must be new or empty, if the block ends well.

    Files follow the umask, and a full disk is a `DiskFullError`. Where the files cannot all appear at once, the one
    named `last` comes last, and `is_whole` is false until then. A rerun clears what a kill left; with `resume`, a
    folder on disk is instead handed back as the kill or the error left it.
    """
    _refuse_mangled_url(output)
    return storage_of(output).staged_folder(output, last, resume)


def is_whole(folder: AnyPath) -> bool:
    return folder.exists() and not (folder / UNFINISHED).exists()


def make_folder(path: AnyPath) -> None:
    storage_of(path).make_folder(path)


def remove_tree(path: AnyPath) -> None:
    """A folder that is not there is no error."""
    storage_of(path).remove_tree(path)


def lock(file: AnyPath) -> AbstractContextManager[threading.Event]:
    """Hold a lock that ends with this process, or raise `LockedError`. The event is set if the lock is ever lost."""
    return storage_of(file).lock(file)


def _refuse_mangled_url(path: AnyPath) -> None:
    """A URL that was taken for a path would make a folder called `gs:`."""
    if storage_of(path) is _DISK:
        on_disk(path, "This output")
