"""Trials of kernels on this machine's device. Each is made once, and kept for that device, JAX and kernel source."""

import contextlib
import functools
import hashlib
import json
import logging
import os
import tempfile
from pathlib import Path

import jax
from jax import Array

from jaxvideo.attention import checks, crashes
from jaxvideo.attention.backends import BACKENDS, Backend
from jaxvideo.attention.calls import Call
from jaxvideo.attention.checks import Trial
from jaxvideo.attention.devices import Target
from jaxvideo.errors import InputError
from jaxvideo.process import cache_root
from jaxvideo.storage import write_atomically

logger = logging.getLogger(__name__)


class Trials:
    """Of one call. It holds the reference's results on the device, so let it go once the choice is made."""

    def __init__(self, device: jax.Device, call: Call, *, remembered: bool = True) -> None:
        """Without `remembered`, every kernel is measured again, unless it has crashed."""
        self._device, self._call, self._remembered = device, call, remembered
        self._target, self._reference = Target(device.platform, device.device_kind), BACKENDS[call.kind][-1]

    def of(self, backend: Backend) -> Trial:
        """The reference itself is only timed."""
        folder, call = _folder(cache_root(), self._device), self._call
        if log := crashes.crash_log(folder, backend.name):
            return Trial(f"it aborted or hung when it was last tried. Delete {log} to try it again")
        file = folder / f"{backend.name}.{_digest(str(call))}.json"
        if self._remembered:
            with contextlib.suppress(OSError, ValueError, TypeError):
                return Trial(**json.loads(file.read_bytes()))
        logger.info("Trying the attention kernel %s on %s.", backend.name, call)
        # A step that is still running would take the memory, and count against the time limit.
        crashes.start_outside_trace(self._device, crashes.wait_for_device).result()
        wanted = None if backend is self._reference else self._wanted
        attention, reproducible = functools.partial(backend.run, call), backend.is_reproducible(self._target, call)
        measure = functools.partial(checks.measure, attention, call, wanted, reproducible=reproducible)
        try:
            trial = crashes.guarded(folder, backend.name, self._device, measure)
        except Exception as error:  # a compiler can raise anything. It is not kept, as a lack of memory may pass
            first_line = str(error).strip().partition("\n")[0]
            return Trial(f"it raised {type(error).__name__}: {first_line[:200]}")
        with contextlib.suppress(OSError, InputError):  # a full disk only costs another trial
            write_atomically(file, json.dumps(trial._asdict()))
        return trial

    @functools.cached_property
    def _wanted(self) -> tuple[Array, ...]:
        def compute() -> tuple[Array, ...]:
            run = checks.results(functools.partial(self._reference.run, self._call), self._call)
            return jax.block_until_ready(run(checks.random_inputs(self._call, ragged=True)))

        return crashes.start_outside_trace(self._device, compute).result()


@functools.cache
def _folder(root: Path, device: jax.Device) -> Path:
    sources = [file.read_text() for file in sorted(Path(__file__).parent.rglob("*.py"))]
    versions = _digest(device.device_kind, device.client.platform_version, jax.__version__, *sources)
    folder = root / "kernels" / versions
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        return folder
    logger.warning("Cannot write in %s, so kernels are tried at every start. XDG_CACHE_HOME moves it.", root)
    return Path(tempfile.mkdtemp(prefix="jaxvideo-kernels-"))


def _digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]
