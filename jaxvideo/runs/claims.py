"""Taking an output folder: one command at a time, and the same folder on every host."""

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import filelock

from jaxvideo import cluster
from jaxvideo.errors import InputError
from jaxvideo.storage import AnyPath, BucketPath
from jaxvideo.storage.files import write_atomically

logger = logging.getLogger(__name__)

LOCK, TOKEN = ".lock", ".shared-"
_SECONDS_FOR_A_FILE_TO_SHOW = 5  # network file systems cache what is missing
_SECONDS_BETWEEN_RENEWALS, _RENEWALS_MISSED = 5.0, 4


@contextlib.contextmanager
def claimed(folder: AnyPath, activity: str, setting: str) -> Generator[None]:
    """Create the folder and keep other commands out. `activity`, such as "training in", and `setting` name it."""
    cluster.wait_for_all()  # each has looked at the folder as it was
    with contextlib.ExitStack() as held:
        try:
            if cluster.is_leader():
                held.enter_context(_lock(folder / LOCK) if isinstance(folder, Path) else _lease(folder / LOCK))
        except filelock.Timeout:
            raise InputError(f"Another process is {activity} {folder}. Stop it or use another folder.") from None
        except OSError as error:
            raise InputError(f"Cannot write {setting} {folder}: {error.strerror}.") from error
        if len(tokens := cluster.from_each_host(secrets.randbits(31))) > 1:
            _check_shared(folder / f"{TOKEN}{tokens[0]}", setting)
        yield


@contextlib.contextmanager
def repeating(task: Callable[[], None], seconds: float) -> Generator[None]:
    """Do `task` in the background every so often. A bucket that fails once may answer the next time."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(seconds):
            try:
                task()
            except (InputError, OSError) as error:
                logger.warning("%s Trying again in %.0f s.", error, seconds)

    (thread := threading.Thread(target=repeat, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _lock(file: Path) -> contextlib.AbstractContextManager[Any]:
    file.parent.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(file).acquire(blocking=False)


@contextlib.contextmanager
def _lease(file: BucketPath) -> Generator[None]:
    """A bucket has no locks, so the holder keeps rewriting a file. One that stays the same was a killed process's."""
    with contextlib.suppress(FileNotFoundError):
        found = file.stored()
        logger.info("Checking whether the process that left %s is still running.", file)
        for _ in range(_RENEWALS_MISSED):
            time.sleep(_SECONDS_BETWEEN_RENEWALS)
            if file.stored() != found:
                raise filelock.Timeout(str(file))
        file.unlink()
    try:
        file.write_bytes(b"", exclusive=True)
    except FileExistsError:
        raise filelock.Timeout(str(file)) from None
    try:
        with repeating(lambda: file.write_bytes(b""), _SECONDS_BETWEEN_RENEWALS):
            yield
    finally:
        with contextlib.suppress(InputError):  # it runs out by itself
            file.unlink()


def _check_shared(token: AnyPath, setting: str) -> None:
    if cluster.is_leader():
        write_atomically(token, "")
    cluster.wait_for_all()
    deadline = time.monotonic() + _SECONDS_FOR_A_FILE_TO_SHOW
    while not token.exists() and time.monotonic() < deadline:
        time.sleep(0.5)
    blind = [str(host) for host, sees in enumerate(cluster.from_each_host(token.exists())) if not sees]
    if cluster.is_leader():
        token.unlink()
    if blind:
        raise InputError(
            f"Host {', '.join(blind)} does not see the files that host 0 writes to {token.parent}. "
            f"Set {setting} to a gs:// folder or a disk that all hosts share."
        )
