"""Storage in a Cloud Storage bucket, which has no folders, renames, appends or locks of its own."""

import contextlib
import hashlib
import json
import logging
import os
import re
import secrets
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Generator
from pathlib import Path
from typing import TYPE_CHECKING

import filelock

from jaxvideo.errors import InputError, ResourceError
from jaxvideo.process import cache_root
from jaxvideo.storage.bucket_path import BucketPath, Stored, in_parallel
from jaxvideo.storage.disk import Disk
from jaxvideo.storage.interface import UNFINISHED, LockedError, Stamp, not_empty, reporting_full_disk
from jaxvideo.storage.repeating import repeating

if TYPE_CHECKING:
    import pyarrow as pa

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_RENEWALS, _RENEWALS_MISSED = 5.0, 4


class Bucket:
    can_append = False

    def list_files(self, root: BucketPath) -> list[Path]:
        return sorted(Path(name) for name in root.files() if "/." not in f"/{name}".rpartition("/")[0])

    def stamps(self, root: BucketPath, names: Collection[str]) -> dict[str, Stamp]:
        listed = root.files() if len(names) > 1 else {}  # a request for a thousand files, not for each
        try:
            found = {name: listed.get(name) or (root / name).stored() for name in names}
        except FileNotFoundError as error:
            raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from error
        return {name: stored.stamp for name, stored in found.items()}

    def open_file(self, path: BucketPath) -> tuple["pa.NativeFile", Stamp]:
        import pyarrow as pa

        return pa.PythonFile(path.reader(stored := path.stored()), "r"), stored.stamp

    def orbax_path(self, folder: BucketPath) -> BucketPath:
        if found := re.search(r"[#?\\\t\r\n]|gs:/", f"{folder.key}/"):  # orbax parses the path as a URL
            raise InputError(f"Checkpoints cannot be in {folder}, whose name holds {found[0]!r}. Choose another name.")
        return folder

    def tensorstore_spec(self, folder: BucketPath) -> dict[str, str]:
        return {"driver": "gcs", "bucket": folder.bucket, "path": f"{folder.key}/"}

    def local(self, path: BucketPath, wanted: Callable[[str], bool]) -> Path:
        copy = cache_folder(path) / (path.name or path.bucket)
        if path.is_file():
            files = {"": path.stored()}
        elif not (files := path.files()):
            raise InputError(f"There is nothing at {path}.")
        elif UNFINISHED in files:
            raise InputError(f"{path} is an export that has not finished. Wait for it, or export it again.")
        try:
            with filelock.FileLock(copy.parent / ".lock"):  # the processes of one machine fetch each file once
                Disk().remove_partial_files(copy.parent, 0)
                for file in copy.rglob("*"):
                    if file.is_file() and file.relative_to(copy).as_posix() not in files:
                        file.unlink()
                stale = [name for name in files if wanted(name) and not _is_current(copy / name, files[name])]
                purpose = f"a copy of {path} (XDG_CACHE_HOME moves the cache)"
                Disk().check_space(copy.parent, sum(files[name].size for name in stale), purpose)
                in_parallel(lambda name: _fetch(path / name, files[name], copy / name), stale)
        except OSError as error:
            raise InputError(
                f"Cannot copy {path} to {copy}: {error.strerror}. XDG_CACHE_HOME moves the cache."
            ) from error
        return copy

    def scratch_folder(self, folder: BucketPath) -> Path:
        return cache_folder(folder)

    def check_writable(self, path: BucketPath) -> None:
        """Only a write would tell."""

    def check_space(self, path: BucketPath, needed_bytes: float, purpose: str) -> None:
        """A bucket does not fill."""

    @contextlib.contextmanager
    def atomic_file(self, path: BucketPath, exclusive: bool) -> Generator[Path]:
        with reporting_full_disk(tempfile.gettempdir()), tempfile.TemporaryDirectory(prefix="jaxvideo-") as folder:
            yield (scratch := Path(folder, "upload"))
            path.upload(scratch, exclusive=exclusive)

    def remove_partial_files(self, folder: BucketPath, idle_seconds: float) -> None:
        """An upload that breaks off leaves no object."""

    @contextlib.contextmanager
    def staged_folder(self, output: BucketPath, last: str | None, resume: bool) -> Generator[Path]:
        """The files are made in a temporary folder that has the same name each time, so that a rerun clears it."""
        if (output / UNFINISHED).is_file():
            _remove_listed(output)
        if output.exists():
            raise not_empty(output)
        stage = Path(tempfile.gettempdir(), f"jaxvideo-{os.getuid()}-{_digest(output)}")
        with contextlib.ExitStack() as held:
            stage.mkdir(mode=0o700, exist_ok=True)
            if stage.lstat().st_uid != os.getuid():
                raise InputError(f"{stage} is another user's. Set TMPDIR to a folder of your own.")
            try:
                held.enter_context(Disk().lock(stage / ".lock"))
            except LockedError:
                raise InputError(f"Another process is writing {output}. Wait for it, or give another folder.") from None
            held.callback(Disk().remove_tree, stage)
            Disk().remove_tree(staged := stage / "files")
            with reporting_full_disk(stage):
                staged.mkdir()
                yield staged
            names = [file.relative_to(staged).as_posix() for file in staged.rglob("*") if file.is_file()]
            if output.exists():
                raise not_empty(output)
            _mark_unfinished(output, names)
            for batch in ([name for name in names if name != last], [name for name in names if name == last]):
                in_parallel(lambda name: (output / name).upload(staged / name), batch)
            (output / UNFINISHED).unlink()

    def remove_staged(self, folder: BucketPath) -> None:
        _mark_unfinished(folder, [name for name in folder.files() if name != UNFINISHED])
        _remove_listed(folder)

    def make_folder(self, path: BucketPath) -> None:
        (path / ".keep").write_bytes(b"")

    def remove_tree(self, path: BucketPath) -> None:
        path.remove_tree()

    @contextlib.contextmanager
    def lock(self, file: BucketPath) -> Generator[threading.Event]:
        """A lease: the holder keeps rewriting the file, and one that stays the same was a killed process's.

        Every write names the generation that it replaces, so of two processes that race, the service refuses one.
        """
        token, lost = secrets.token_hex(16).encode(), threading.Event()

        def write(replacing: int) -> None:
            with contextlib.suppress(FileExistsError):  # a retry of a write that succeeded is refused too
                file.write_bytes(token, replacing=replacing)

        def own_generation() -> int | None:
            with contextlib.suppress(FileNotFoundError):
                generation = file.stored().generation
                return generation if file.read_bytes() == token else None
            return None

        def renew() -> None:
            if generation := own_generation():
                write(generation)
            else:
                lost.set()

        write(_abandoned_generation(file))
        if not own_generation():
            raise LockedError(file)
        try:
            with repeating(renew, _SECONDS_BETWEEN_RENEWALS):
                yield lost
        finally:
            with contextlib.suppress(InputError, ResourceError, FileExistsError):  # the lease runs out by itself
                if generation := own_generation():
                    file.unlink(generation=generation)


def cache_folder(path: os.PathLike[str]) -> Path:
    """This machine's own place for what belongs to `path`."""
    return cache_root() / "buckets" / _digest(path)


def _digest(path: os.PathLike[str]) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def _abandoned_generation(file: BucketPath) -> int:
    """Of a lock that nobody renews. 0 stands for no object, as in the service's preconditions."""
    try:
        found = file.stored()
        logger.info("Checking whether the process that left %s is still running.", file)
        for _ in range(_RENEWALS_MISSED):
            time.sleep(_SECONDS_BETWEEN_RENEWALS)
            if file.stored() != found:
                raise LockedError(file)
    except FileNotFoundError:
        return 0
    return found.generation


def _is_current(copy: Path, stored: Stored) -> bool:
    """A copy has the object's generation, which counts microseconds, as its time."""
    return copy.exists() and (copy.stat().st_size, copy.stat().st_mtime_ns) == (stored.size, stored.generation * 1000)


def _fetch(source: BucketPath, stored: Stored, target: Path) -> None:
    if stored.size > 2**27:
        logger.info("Fetching %s (%.1f GiB).", source, stored.size / 2**30)
    with Disk().atomic_file(target, False) as scratch:
        source.download(scratch)
        if scratch.stat().st_size != stored.size:
            raise ResourceError(f"{source} changed or was cut short as it was fetched. Run the command again.")
        os.utime(scratch, ns=(stored.generation * 1000,) * 2)


def _mark_unfinished(folder: BucketPath, names: list[str]) -> None:
    """The mark lists the files, so that a rerun after a kill removes those and no others."""
    (folder / UNFINISHED).write_bytes(json.dumps(names).encode())


def _remove_listed(folder: BucketPath) -> None:
    in_parallel(lambda name: (folder / name).unlink(), json.loads((folder / UNFINISHED).read_bytes()))
    (folder / UNFINISHED).unlink()
