"""Listing folders, and writing files that appear whole or not at all."""

import os
import tempfile
import uuid
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

from jaxvideo.errors import InputError
from jaxvideo.storage import AnyPath, BucketPath, on_disk

PARTIAL_FILES = ".partial-*"
"""What `atomic_file` leaves behind when its process is killed."""


def list_files(root: AnyPath) -> list[Path]:
    """Files at any depth, relative to `root` and sorted. Linked folders are entered once, hidden ones never."""
    if isinstance(root, BucketPath):
        return sorted(Path(name) for name in root.files() if "/." not in f"/{name}".rpartition("/")[0])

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


def check_writable(path: AnyPath) -> None:
    """Refuse a place on disk where no file can be made. Creates nothing."""
    if isinstance(path, BucketPath):
        return
    on_disk(path, "This output")  # a URL that was taken for a path would make a folder called gs:
    try:
        if path.is_dir():
            raise InputError(f"Cannot write {path}: it is a folder. Give a file name.")
        folder = next(parent for parent in path.absolute().parents if parent.exists())
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write {path}: {folder} is not a folder that you may write in. Choose another path.")


def write_atomically(path: AnyPath, text: str) -> None:
    with atomic_file(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


@contextmanager
def atomic_file(path: AnyPath) -> Generator[Path]:
    """A scratch path on disk that replaces `path` if the block ends well, and is removed otherwise."""
    if isinstance(path, BucketPath):
        with tempfile.TemporaryDirectory(prefix="jaxvideo-") as folder:
            yield (scratch := Path(folder, "upload"))
            path.upload(scratch)
        return
    check_writable(path)
    scratch = path.absolute().with_name(PARTIAL_FILES.replace("*", uuid.uuid4().hex))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch.touch()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error
    try:
        yield scratch
        with scratch.open("r+b") as file:
            os.fsync(file.fileno())  # or a machine that loses power may keep the name without the contents
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
