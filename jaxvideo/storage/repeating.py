"""Background work on a timer, for what a bucket cannot do by itself."""

import contextlib
import logging
import threading
from collections.abc import Callable, Generator

from jaxvideo.errors import InputError, ResourceError

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def repeating(task: Callable[[], None], seconds: float) -> Generator[None]:
    """Do `task` in the background every so often. A bucket that fails once may answer the next time."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(seconds):
            try:
                task()
            except (InputError, ResourceError, OSError) as error:
                logger.warning("%s Trying again in %.0f s.", error, seconds)

    (thread := threading.Thread(target=repeat, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
