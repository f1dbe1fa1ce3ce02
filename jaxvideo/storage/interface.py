"""What a kind of storage must do, and the errors that all kinds share. `files.py` describes each operation."""

import contextlib
import errno
import os
import threading
from collections.abc import Callable, Collection, Generator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from jaxvideo.errors import DiskFullError, InputError

if TYPE_CHECKING:
    import pyarrow as pa

UNFINISHED = ".unfinished"
"""Marks a folder that is not whole yet."""
PARTIAL_FILES = ".partial-*"
"""What `atomic_file` leaves behind when its process is killed."""

_FULL = tuple(os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))

OwnPath = TypeVar("OwnPath", contravariant=True)


class Stamp(NamedTuple):
    """Changes whenever a file is written."""

    size: int
    version: str


class LockedError(Exception):
    """Another live process holds the lock."""


class Storage(Protocol[OwnPath]):
    can_append: bool
    """Whether a file can grow in place."""

    def list_files(self, root: OwnPath, /) -> list[Path]: ...

    def stamps(self, root: OwnPath, names: Collection[str], /) -> dict[str, Stamp]: ...

    def open_file(self, path: OwnPath, /) -> tuple["pa.NativeFile", Stamp]: ...

    def orbax_path(self, folder: OwnPath, /) -> os.PathLike[str]:
        """An absolute folder, under a name that orbax can save to. Raises `InputError` if there is none."""
        ...

    def tensorstore_spec(self, folder: OwnPath, /) -> dict[str, str]:
        """An absolute folder as a key-value store."""
        ...

    def local(self, path: OwnPath, wanted: Callable[[str], bool], /) -> Path: ...

    def scratch_folder(self, folder: OwnPath, /) -> Path: ...

    def check_writable(self, path: OwnPath, /) -> None: ...

    def check_space(self, path: OwnPath, needed_bytes: float, purpose: str, /) -> None: ...

    def atomic_file(self, path: OwnPath, exclusive: bool, /) -> AbstractContextManager[Path]: ...

    def remove_partial_files(self, folder: OwnPath, idle_seconds: float, /) -> None: ...

    def staged_folder(self, output: OwnPath, last: str | None, resume: bool, /) -> AbstractContextManager[Path]: ...

    def remove_staged(self, folder: OwnPath, /) -> None:
        """Remove a folder that `staged_folder` made. After a kill it is whole or gone, as `is_whole` sees it."""
        ...

    def make_folder(self, path: OwnPath, /) -> None: ...

    def remove_tree(self, path: OwnPath, /) -> None: ...

    def lock(self, file: OwnPath, /) -> AbstractContextManager[threading.Event]: ...


@contextlib.contextmanager
def reporting_full_disk(path: object) -> Generator[None]:
    """Turn a full disk, a quota or a limit on file size into one `DiskFullError`, whichever library hits it."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        # safetensors, tensorstore and shutil pass on the system's message and drop its number.
        if not (cause := next((message for message in _FULL if message in str(error)), None)):
            raise
        raise DiskFullError(
            f"Cannot write {path}: {cause}. Free some space or choose another disk, and run the command again."
        ) from error


def not_empty(output: object) -> InputError:
    return InputError(f"{output} is not empty, and is never overwritten. Give a new folder.")
