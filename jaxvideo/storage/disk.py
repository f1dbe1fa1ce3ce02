"""Storage on a disk, local or mounted."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import stat
import threading
import time
import uuid
from collections.abc import Callable, Collection, Generator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import filelock

from jaxvideo.errors import DiskFullError, InputError
from jaxvideo.process import cache_root
from jaxvideo.storage.interface import PARTIAL_FILES, UNFINISHED, LockedError, Stamp, not_empty, reporting_full_disk

if TYPE_CHECKING:
    import pyarrow as pa

_STATS_AT_ONCE = 16  # on a network file system each is a round trip
_MOVING = "moving.json"
# Orbax takes `gs:/` for a URL. tensorstore takes a backslash for a slash, keeps `.__lock` for itself, and needs UTF-8.
_MISREAD = re.compile(r"gs:\Z|\\|\.__lock\Z|[\udc80-\udcff]")


class Disk:
    can_append = True

    def list_files(self, root: Path) -> list[Path]:
        def refuse(error: OSError) -> None:
            raise InputError(f"Cannot list {error.filename}: {error.strerror}.") from error

        found, entered = [], set()
        for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
            if (real := Path(folder).resolve()) in entered:
                subfolders.clear()
                continue
            entered.add(real)
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
            found += [Path(folder, name).relative_to(root) for name in names]
        return sorted(found)

    def stamps(self, root: Path, names: Collection[str]) -> dict[str, Stamp]:
        def stamp(name: str) -> Stamp:
            try:
                return _stamp((root / name).stat())
            except OSError as error:
                raise InputError(f"{root / name} cannot be read: {error.strerror}.") from error

        listed = list(names)
        shares = [listed[first::_STATS_AT_ONCE] for first in range(min(_STATS_AT_ONCE, len(listed)))]
        with ThreadPoolExecutor(_STATS_AT_ONCE) as pool:  # a task for each file would cost more than its stat
            found = pool.map(lambda share: {name: stamp(name) for name in share}, shares)
            unordered = {name: value for share in found for name, value in share.items()}
        return {name: unordered[name] for name in listed}

    def open_file(self, path: Path) -> tuple["pa.NativeFile", Stamp]:
        import pyarrow as pa

        return (file := pa.OSFile(os.fsencode(path))), _stamp(os.fstat(file.fileno()))

    def orbax_path(self, folder: Path) -> Path:
        """A name that would be misread is hidden behind a link in the user's cache."""
        awkward = (path for path in (folder, *folder.parents) if _MISREAD.search(path.name))
        if (target := next(awkward, None)) is None:
            return folder
        link = cache_root() / "links" / hashlib.sha256(os.fsencode(target)).hexdigest()[:16]
        with _creating(link), contextlib.suppress(FileExistsError):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(target)
        return link / folder.relative_to(target)

    def tensorstore_spec(self, folder: Path) -> dict[str, str]:
        return {"driver": "file", "path": f"{self.orbax_path(folder)}/"}

    def local(self, path: Path, wanted: Callable[[str], bool]) -> Path:
        return path

    def scratch_folder(self, folder: Path) -> Path:
        return folder

    def check_writable(self, path: Path) -> None:
        with _creating(path):
            if path.is_dir():
                raise InputError(f"Cannot write {path}: it is a folder. Give a file name.")
            folder = _nearest_existing(path.absolute().parent)
        if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
            raise InputError(
                f"Cannot write {path}: {folder} is not a folder that you may write in. Choose another path."
            )

    def check_space(self, path: Path, needed_bytes: float, purpose: str) -> None:
        if (free := shutil.disk_usage(existing := _nearest_existing(path.absolute())).free) < needed_bytes:
            raise DiskFullError(
                f"{existing} has {free / 2**30:.1f} GiB free and needs {needed_bytes / 2**30:.1f} GiB for {purpose}. "
                "Free some space or choose another disk."
            )

    @contextlib.contextmanager
    def atomic_file(self, path: Path, exclusive: bool) -> Generator[Path]:
        self.check_writable(path)
        scratch = path.absolute().with_name(PARTIAL_FILES.replace("*", uuid.uuid4().hex))
        with _creating(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            mode = _touch(scratch)
        try:
            with reporting_full_disk(path):
                yield scratch
                _settle(scratch, mode)
                if exclusive:
                    path.touch(exist_ok=False)  # a hard link would do both steps in one, but not on every file system
                scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)

    def remove_partial_files(self, folder: Path, idle_seconds: float) -> None:
        for file in folder.glob(PARTIAL_FILES):
            with contextlib.suppress(FileNotFoundError, PermissionError):  # finished meanwhile, or another user's
                if not idle_seconds or time.time() - file.stat().st_mtime > idle_seconds:
                    file.unlink()

    @contextlib.contextmanager
    def staged_folder(self, output: Path, last: str | None, resume: bool) -> Generator[Path]:
        """A new folder is renamed into place. One that exists may be a mount point or in use, and so is filled."""
        with _creating(output):
            target = output.resolve()
            stage = target / UNFINISHED if (exists := target.exists()) else _stage_beside(target)
            if target.is_file() or (_entries(target) and not stage.exists()):
                raise not_empty(output)
        with contextlib.ExitStack() as held:
            try:
                with _creating(output):
                    held.enter_context(self.lock(stage / ".lock"))
            except LockedError:
                raise InputError(f"Another process is writing {output}. Wait for it, or give another folder.") from None
            staged = stage / "files"
            try:
                with _creating(output):
                    _take_back(stage, staged)
                    if _entries(target):
                        raise not_empty(output)
                    if not resume:
                        self.remove_tree(staged)
                    staged.mkdir(exist_ok=True)
                    mode = _touch(stage / _MOVING)
                with reporting_full_disk(output):
                    yield staged
                    for file in staged.rglob("*"):
                        if file.is_file():
                            _settle(file, mode)
                    if _entries(target):
                        raise not_empty(output)
                    if exists:
                        _move_entries(stage, staged, last)
                    else:
                        staged.replace(target)
                resume = False
            finally:
                held.close()
                if not resume:
                    _take_back(stage, staged)
                    self.remove_tree(stage)

    def remove_staged(self, folder: Path) -> None:
        self.remove_tree(retired := _stage_beside(folder))
        self.remove_tree(folder.rename(retired))

    def make_folder(self, path: Path) -> None:
        with _creating(path):
            path.mkdir(parents=True, exist_ok=True)

    def remove_tree(self, path: Path) -> None:
        shutil.rmtree(path, ignore_errors=True)

    @contextlib.contextmanager
    def lock(self, file: Path) -> Generator[threading.Event]:
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(file).acquire(blocking=False)
        except filelock.Timeout:
            raise LockedError(file) from None
        with held:
            yield threading.Event()  # the system keeps the lock for as long as the process lives


@contextlib.contextmanager
def _creating(path: Path) -> Generator[None]:
    try:
        with reporting_full_disk(path):
            yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error


def _stamp(status: os.stat_result) -> Stamp:
    return Stamp(status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}")


def _nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())


def _touch(file: Path) -> int:
    """Create a file, and return the permissions that the umask gave it."""
    file.touch()
    return stat.S_IMODE(file.stat().st_mode)


def _settle(file: Path, mode: int) -> None:
    """Make a finished file ready for its name. Some libraries, safetensors among them, make theirs private."""
    if stat.S_IMODE(file.stat().st_mode) != mode:
        file.chmod(mode)
    with file.open("r+b") as opened:
        os.fsync(opened.fileno())  # or a machine that loses power may keep the name without the contents


def _entries(folder: Path) -> list[str]:
    """Without what a file system or a staged folder puts in an empty one."""
    return [entry.name for entry in folder.glob("*") if entry.name not in ("lost+found", UNFINISHED)]


def _stage_beside(target: Path) -> Path:
    """Always the same for one target, so that a rerun finds it, and short, however long the target's name is."""
    return target.with_name(f".{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}{UNFINISHED}")


def _move_entries(stage: Path, staged: Path, last: str | None) -> None:
    names = sorted((entry.name for entry in staged.iterdir()), key=lambda name: name == last)
    (stage / _MOVING).write_text(json.dumps(names))
    for name in names:
        (staged / name).rename(stage.parent / name)
    (stage / _MOVING).unlink()


def _take_back(stage: Path, staged: Path) -> None:
    """Undo a `_move_entries` that was cut short."""
    with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):  # it had not begun
        for name in json.loads((stage / _MOVING).read_text()):
            if not (staged / name).exists() and (stage.parent / name).exists():
                (stage.parent / name).rename(staged / name)
        (stage / _MOVING).unlink()
