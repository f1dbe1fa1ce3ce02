"""Taking an output folder: one command at a time, and the same folder on every host."""

import contextlib
import secrets
import threading
import time
from collections.abc import Generator

from jaxvideo import cluster
from jaxvideo.errors import InputError
from jaxvideo.storage import AnyPath, LockedError, lock, remove_partial_files, reporting_full_disk, write_atomically

LOCK, TOKEN = ".lock", ".shared-"
_SECONDS_FOR_A_FILE_TO_SHOW = 5  # network file systems cache what is missing


@contextlib.contextmanager
def claimed(folder: AnyPath, activity: str, setting: str) -> Generator[threading.Event]:
    """Create the folder and keep other commands out. `activity`, such as "training in", and `setting` name it.

    On the leader, the event is set if another command has taken the folder over, as it may in a bucket.
    """
    cluster.wait_for_all()  # each has looked at the folder as it was
    with contextlib.ExitStack() as held:
        lost = threading.Event()
        try:
            if cluster.is_leader():
                with reporting_full_disk(folder):
                    lost = held.enter_context(lock(folder / LOCK))
                remove_partial_files(folder)
        except LockedError:
            raise InputError(f"Another process is {activity} {folder}. Stop it or use another folder.") from None
        except OSError as error:
            raise InputError(f"Cannot write {setting} {folder}: {error.strerror}.") from error
        if len(tokens := cluster.from_each_host(secrets.randbits(31))) > 1:
            _check_shared(folder / f"{TOKEN}{tokens[0]}", setting)
        yield lost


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
