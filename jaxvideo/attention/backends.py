"""Which kernel runs an attention call. An accelerator's kernel must prove itself before its first use."""

import concurrent.futures
import dataclasses
import functools
import importlib
import logging
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxvideo.attention import checks
from jaxvideo.attention.devices import Target, current_target
from jaxvideo.attention.kernels import TILE_VOLUMES, Selection, attend, cudnn, xla
from jaxvideo.errors import InputError

Result = TypeVar("Result")

logger = logging.getLogger(__name__)


class Job(NamedTuple):
    """What decides whether a kernel applies. `tile_volume` is None for dense attention."""

    head_size: int
    dtype: Any
    tile_volume: int | None = None


class Backend(NamedTuple):
    """`load` gives a `Kernel` if sparse, else a function of (q, k, v, last_key_repeats, key_count)."""

    name: str
    load: Callable[[], Any]
    platform: str | None = None
    head_sizes: range | None = None


def _pallas(name: str) -> ModuleType:
    # Late, because Pallas is slow to import and the Hopper kernel needs a newer JAX than the rest.
    return importlib.import_module(f"jaxvideo.attention.kernels.{name}")


def _hopper(*options: str) -> Backend:
    def load() -> Any:
        return _pallas("hopper").sparse_kernel(**dict.fromkeys(options, True))

    return Backend("-".join(["hopper", *options]), load, "gpu", range(64, 129, 64))


DENSE_BACKENDS = (
    Backend("xla", lambda: xla.dense_attention),
    Backend("cudnn", lambda: cudnn.dense_attention, "gpu", range(8, 129, 8)),
    Backend("splash", lambda: _pallas("tpu").dense_attention, "tpu", range(64, 129, 64)),
)
SPARSE_BACKENDS = (
    Backend("xla", lambda: xla.SPARSE),
    _hopper(),
    Backend("tpu", lambda: _pallas("tpu").sparse_kernel(), "tpu", range(128, 257, 128)),
)
HOPPER_VARIANTS = tuple(map(_hopper, ("shared", "overlap", "fused")))
"""Taken only by name. The benchmark ranks them."""


def check_kernel_name(name: str, *, has_sparse: bool = True) -> str:
    if name not in {"auto", *(backend.name for backend in DENSE_BACKENDS)}:
        require_known(name, has_sparse)
    return name


def chosen_kernels() -> dict[str, str]:
    return {}


def require_known(name: str, sparse: bool) -> None:
    names = ["auto", *(backend.name for backend in _backends(sparse))]
    if name not in names:
        raise InputError(f"There is no {_label(sparse)} attention backend {name!r}. Use one of: {', '.join(names)}.")


def choose(name: str, job: Job, arguments: tuple = ()) -> tuple[Backend, str | None]:
    """The backend for `job`, and why if `auto` passed over this device's own kernel.

    `arguments` are the shapes of the real call, which the kernel must also compile for.
    """
    sparse, target = job.tile_volume is not None, current_target()
    require_known(name, sparse)
    fallback, *accelerated = _backends(sparse)
    backend = next((b for b in accelerated if b.name == name or (name, b.platform) == ("auto", target.platform)), None)
    if backend is None:
        return fallback, None

    reason = _objection(backend, target, job)
    level = logging.WARNING if sparse or reason is None else logging.INFO  # float32 dense attention is routine
    if reason is None and (device := target.attached):
        reason = _failure(backend, device, job, arguments)
    if reason is None:
        return backend, None
    if name != "auto":
        raise InputError(f"The attention backend {name!r} cannot run here: {reason}. Use backend 'auto' or 'xla'.")
    _log_once(level, f"Using the slower XLA path for {_label(sparse)} attention, not {backend.name}: {reason}.")
    return fallback, reason


def kernel_for(name: str, tile_volume: int | None, *arguments: Any) -> Any:
    """The kernel for a call with (q, k, v), and a `Selection` if sparse."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
    return choose(name, Job(shapes[0].shape[-1], shapes[0].dtype, tile_volume), shapes)[0].load()


@dataclasses.dataclass(frozen=True)
class KernelCheck:
    """One backend against the reference. Errors are relative; `ok` is None where the backend does not apply."""

    name: str
    backend: str
    ok: bool | None
    output_error: float | None = None
    gradient_error: float | None = None
    reason: str | None = None

    def __str__(self) -> str:
        verdict = {True: "ok", False: "FAILED", None: "not used"}[self.ok]
        return f"{self.name} attention, {self.backend}: {verdict} ({self.detail})"

    @property
    def detail(self) -> str:
        return self.reason or f"output error {self.output_error:.1e}, gradient error {self.gradient_error:.1e}"


def check_kernels(head_size: int = 128, dtype: DTypeLike = "bfloat16") -> list[KernelCheck]:
    """Compare every backend's values and gradients with plain masked attention, on the current device."""
    target, results = current_target(), []
    for job in (Job(head_size, jnp.dtype(dtype)), Job(head_size, jnp.dtype(dtype), TILE_VOLUMES[0])):
        sparse = job.tile_volume is not None
        for backend in SPARSE_BACKENDS if sparse else DENSE_BACKENDS:
            reason = _objection(backend, target, job)
            if reason is None and (device := target.attached):
                results.append(_check(backend, device, job))
            else:
                results.append(
                    KernelCheck(_label(sparse), backend.name, None, reason=reason or "no device is attached")
                )
    return results


def _objection(backend: Backend, target: Target, job: Job) -> str | None:
    """Why `backend` does not cover this job, known without running it."""
    if backend.platform is None:
        return None
    if backend.platform != target.platform:
        return f"it needs a {backend.platform.upper()}, and the device is {target.kind}"
    if backend.name.startswith("hopper") and not target.is_hopper:
        return f"it needs a Hopper GPU such as the H100, and the device is {target.kind}"
    if backend.name.startswith("hopper") and jax.__version_info__ < (0, 11, 2):
        return f"it needs JAX 0.11.2 or later, on Python 3.12 or later, and this is JAX {jax.__version__}"
    if job.dtype != jnp.bfloat16:
        return f"it needs bfloat16, and the inputs are {job.dtype}"
    if backend.head_sizes and job.head_size not in backend.head_sizes:
        return f"it does not cover heads of {job.head_size} channels"
    if job.tile_volume not in (None, *TILE_VOLUMES):
        return f"it needs tiles of {' or '.join(map(str, TILE_VOLUMES))} tokens, and these have {job.tile_volume}"
    return None


@functools.cache
def _check(backend: Backend, device: jax.Device, job: Job) -> KernelCheck:
    record = functools.partial(KernelCheck, _label(job.tile_volume is not None), backend.name)
    try:
        errors = _outside_trace(device, lambda: checks.relative_errors(backend.load(), *job))
    except Exception as error:  # a compiler can raise anything
        return record(False, reason=_summary(error))
    return record(all(error <= checks.tolerance(job.dtype) for error in errors), *errors)


@functools.cache
def _failure(backend: Backend, device: jax.Device, job: Job, arguments: tuple) -> str | None:
    """Why the kernel cannot be trusted: wrong numbers on the small case, or no program for the real one."""
    if not (check := _check(backend, device, job)).ok:
        return f"it failed its self-check ({check.detail})"

    def total(q: jax.Array, k: jax.Array, v: jax.Array, selection: Selection | None = None) -> jax.Array:
        kernel = backend.load()
        return (kernel(q, k, v) if selection is None else attend(kernel, q, k, v, selection)).sum()

    try:
        if arguments:
            _outside_trace(device, lambda: jax.jit(jax.grad(total, (0, 1, 2))).lower(*arguments).compile())
    except Exception as error:
        return f"it does not compile for shape {arguments[0].shape} ({_summary(error)})"
    return None


def _outside_trace(device: jax.Device, function: Callable[[], Result]) -> Result:
    """Traces and meshes belong to a thread, so a fresh one runs for real even while its caller is inside `jit`."""

    def run() -> Result:
        with jax.default_device(device):
            return function()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


@functools.cache
def _log_once(level: int, message: str) -> None:
    logger.log(level, message)


def _backends(sparse: bool) -> tuple[Backend, ...]:
    return SPARSE_BACKENDS + HOPPER_VARIANTS if sparse else DENSE_BACKENDS


def _label(sparse: bool) -> str:
    return "sparse" if sparse else "dense"
