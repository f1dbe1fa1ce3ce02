"""Files that grow as a run goes on. A bucket cannot append, so there they grow on disk and are copied over."""

import contextlib
import shutil
import tempfile
import threading
from collections.abc import Generator
from pathlib import Path

from jaxvideo.storage import AnyPath, storage_of
from jaxvideo.storage.repeating import repeating

_SECONDS_BETWEEN_COPIES = 30.0


class Outbox:
    def __init__(self, folder: AnyPath) -> None:
        self._folder = folder
        self._in_place = storage_of(folder).can_append
        self.path = Path(folder) if self._in_place else Path(tempfile.mkdtemp(prefix="jaxvideo-run-"))
        """Where to write."""
        self._sent: dict[Path, tuple[int, int]] = {}
        self._sending = threading.Lock()

    @contextlib.contextmanager
    def sending(self) -> Generator[None]:
        """Flush on a timer, and clear the disk at the end."""
        with contextlib.ExitStack() as held:
            if not self._in_place:
                held.callback(shutil.rmtree, self.path, ignore_errors=True)
                held.enter_context(repeating(self.flush, _SECONDS_BETWEEN_COPIES))
            yield

    def flush(self, pattern: str = "**/*") -> None:
        """Copy the files that have changed."""
        if self._in_place:
            return
        with self._sending:
            for file in self.path.glob(pattern):
                if file.is_file() and not file.is_symlink() and not file.name.startswith("."):
                    status = file.stat()
                    if self._sent.get(file) != (stamp := (status.st_size, status.st_mtime_ns)):
                        (self._folder / file.relative_to(self.path)).write_bytes(file.read_bytes())
                        self._sent[file] = stamp
