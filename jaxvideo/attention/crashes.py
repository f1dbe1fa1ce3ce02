"""Tries a kernel so that, if it aborts or hangs the process, the next start knows.

Only evidence counts: the traceback of a fatal signal, or our own note of a hang. A preemption, a kill or Ctrl-C writes
neither, and so condemns no kernel.
"""

import concurrent.futures
import contextlib
import faulthandler
import logging
import os
import subprocess
import threading
import time
import uuid
from collections.abc import Callable, Generator
from pathlib import Path
from typing import IO, NoReturn, TypeVar

import jax
import jax.numpy as jnp

Result = TypeVar("Result")

logger = logging.getLogger(__name__)

TIME_LIMIT = 300
"""Seconds for one kernel to compile and run a few times."""

_FATAL = "Fatal "  # how faulthandler's report begins, and ours
_LOST_HOST = "JAX distributed service"  # in the message with which JAX aborts when another host has gone


def crash_log(folder: Path, name: str) -> Path | None:
    """The log of a process that died as it tried this kernel, if there is one."""
    for log in sorted(folder.glob(f"{name}.*.log")):
        with contextlib.suppress(FileNotFoundError):  # another process has just finished its own try
            text = log.read_text(errors="replace")
            if _FATAL in text and _LOST_HOST not in text:
                return log
    return None


def guarded(folder: Path, name: str, device: jax.Device, function: Callable[[], Result]) -> Result:
    """Run `function`, which tries the kernel `name`. End the process if the kernel leaves the device unusable."""

    def attempt() -> Result:
        try:
            return function()
        except Exception as error:
            try:
                wait_for_device()
            except Exception:  # after a bad memory access, every later call on a GPU fails too
                give_up(f"broke the device ({str(error).strip()[:200]})")
            raise

    def give_up(what: str) -> NoReturn:
        print(f"{_FATAL}error: the kernel {what}.", file=log, flush=True)
        logger.error("The attention kernel %s %s. Start the command again, and it will avoid that kernel.", name, what)
        time.sleep(1)  # for a notebook to show the message
        os._exit(1)  # a normal exit would wait for the device

    with _crash_log(folder / f"{name}.{uuid.uuid4().hex[:8]}.log") as log:
        outcome = start_outside_trace(device, attempt)
        # Counted in short waits, so that time spent suspended is not taken for a hang.
        if not any(concurrent.futures.wait([outcome], 1).done for _ in range(TIME_LIMIT)):
            give_up(f"hung for {TIME_LIMIT} s")
    return outcome.result()


def start_outside_trace(device: jax.Device, function: Callable[[], Result]) -> concurrent.futures.Future[Result]:
    """Traces and meshes belong to a thread, so a fresh one runs for real even while its caller is inside `jit`."""
    outcome: concurrent.futures.Future[Result] = concurrent.futures.Future()

    def run() -> None:
        try:
            with jax.default_device(device):
                outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # a pool's thread would hold up an exit after Ctrl-C
    return outcome


def wait_for_device() -> None:
    """Returns once the default device has done all that it was given."""
    jax.block_until_ready(jnp.ones(()) + 1)


@contextlib.contextmanager
def _crash_log(path: Path) -> Generator[IO[str]]:
    """A file that outlasts the block only if the process does not."""
    with contextlib.ExitStack() as undo:
        log = undo.enter_context(path.open("a"))
        undo.callback(path.unlink, missing_ok=True)
        if jax.distributed.is_initialized():  # only JAX's own words tell the loss of a host from a kernel's abort
            terminal = os.dup(2)
            undo.callback(os.close, terminal)
            tee = subprocess.Popen(["tee", "-a", path], stdin=subprocess.PIPE, stdout=terminal, start_new_session=True)
            assert tee.stdin is not None
            undo.enter_context(contextlib.suppress(subprocess.TimeoutExpired))
            undo.callback(tee.wait, 1)  # it lives on if a process that began meanwhile has inherited the pipe
            undo.callback(tee.stdin.close)
            os.dup2(tee.stdin.fileno(), 2)
            undo.callback(os.dup2, terminal, 2)
        undo.callback((lambda: faulthandler.enable(2)) if faulthandler.is_enabled() else faulthandler.disable)
        faulthandler.enable(log)
        yield log
