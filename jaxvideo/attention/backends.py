"""The attention backends, each with what it supports."""

import dataclasses
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
from jax import Array

from jaxvideo.attention.calls import Call, Keys
from jaxvideo.attention.devices import Target
from jaxvideo.attention.kernels import TILE_VOLUMES, attend, cudnn, xla
from jaxvideo.errors import InputError

Requirement = Callable[[Target, Call], str | None]
"""Gives what the backend needs, if the device or the call lacks it."""


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str
    load: Callable[[], Any]
    """Gives a `Kernel` if sparse, else a function of (q, k, v, last_key_repeats, key_counts)."""
    platform: str | None = None
    """None for the XLA path, which runs anywhere."""
    requirements: tuple[Requirement, ...] = ()
    atomic_gradients: bool = False
    """Whether, on a GPU, its backward pass adds in no fixed order."""

    def unsupported_reason(self, target: Target, call: Call) -> str | None:
        """Why it does not cover this call, known without running it."""
        if self.platform is not None and self.platform != target.platform:
            return f"it needs a {self.platform.upper()}, and the device is {target.kind}"
        return next((f"it needs {need}" for meets in self.requirements if (need := meets(target, call))), None)

    def is_reproducible(self, target: Target, call: Call) -> bool:
        return not (self.atomic_gradients and call.gradients and target.platform == "gpu")

    def run(self, call: Call, q: Array, k: Array, v: Array, keys: Keys) -> Array:
        kernel = self.load()
        return attend(kernel, q, k, v, keys) if call.tiles else kernel(q, k, v, call.last_key_repeats, keys)


def _bfloat16(target: Target, call: Call) -> str | None:
    return None if call.dtype == "bfloat16" else f"bfloat16, and the inputs are {call.dtype}"


def _head_sizes(sizes: Sequence[int]) -> Requirement:
    listed = " or ".join(map(str, sizes)) if len(sizes) < 4 else f"{sizes[0]}, {sizes[1]} ... {sizes[-1]}"
    return lambda _, call: None if call.head_size in sizes else f"heads of {listed}, and these have {call.head_size}"


def _tile_volumes(target: Target, call: Call) -> str | None:
    if call.tiles and call.tiles.volume not in TILE_VOLUMES:
        return f"tiles of {' or '.join(map(str, TILE_VOLUMES))} tokens, and these have {call.tiles.volume}"
    return None


def _ampere_or_later(target: Target, call: Call) -> str | None:
    return None if target.compute_capability >= 8 else f"an Ampere GPU or a later one, and the device is {target.kind}"


def _hopper_with_new_jax(target: Target, call: Call) -> str | None:
    if target.compute_capability != 9:  # Blackwell has other matrix instructions
        return f"a Hopper GPU such as the H100, and the device is {target.kind}"
    if jax.__version_info__ < (0, 11, 2):
        return f"JAX 0.11.2 or later, on Python 3.12 or later, and this is JAX {jax.__version__}"
    return None


def _pallas_triton(target: Target, call: Call) -> str | None:
    try:
        _pallas("triton")
    except ImportError:
        return f"Pallas Triton, which JAX {jax.__version__} lacks"
    return None


def _pallas(name: str) -> ModuleType:
    # Late, because Pallas is slow to import and some kernels import only on some versions of JAX.
    return importlib.import_module(f"jaxvideo.attention.kernels.{name}")


def _hopper(*options: str) -> Backend:
    def load() -> Any:
        return _pallas("hopper").sparse_kernel(**dict.fromkeys(options, True))

    requirements = _hopper_with_new_jax, _bfloat16, _head_sizes((64, 128)), _tile_volumes
    return Backend("-".join(["hopper", *options]), load, "gpu", requirements, atomic_gradients="fused" in options)


# In order of preference. The last of each kind is the reference that the others must match.
BACKENDS = {
    "dense": [
        Backend(
            "cudnn",
            lambda: cudnn.dense_attention,
            "gpu",
            (_ampere_or_later, _bfloat16, _head_sizes(range(8, 129, 8))),
            atomic_gradients=True,
        ),
        Backend("splash", lambda: _pallas("tpu").dense_attention, "tpu", (_bfloat16, _head_sizes((64, 128)))),
        Backend("xla", lambda: xla.dense_attention),
    ],
    "sparse": [
        _hopper(),
        *map(_hopper, ("shared", "overlap", "fused")),
        Backend(
            "triton",
            lambda: _pallas("triton").sparse_kernel(),
            "gpu",
            (_ampere_or_later, _bfloat16, _head_sizes((32, 64, 128)), _tile_volumes, _pallas_triton),
        ),
        Backend(
            "tpu", lambda: _pallas("tpu").sparse_kernel(), "tpu", (_bfloat16, _head_sizes((128, 256)), _tile_volumes)
        ),
        Backend("xla", lambda: xla.SPARSE, atomic_gradients=True),
    ],
}


def backend_named(name: str, kind: str) -> Backend | None:
    return next((backend for backend in BACKENDS[kind] if backend.name == name), None)


def require_known(name: str, *kinds: str) -> None:
    names = dict.fromkeys(["auto", *(backend.name for kind in kinds for backend in BACKENDS[kind])])
    if name not in names:
        raise InputError(
            f"There is no {' or '.join(kinds)} attention backend {name!r}. Use one of: {', '.join(names)}."
        )


def check_kernel_name(name: str, *, has_sparse: bool = True) -> str:
    """Refuse a name that none of a model's calls would take. Every model has dense ones, to its text."""
    require_known(name, *BACKENDS)
    if not has_sparse and name != "auto" and backend_named(name, "dense") is None:
        raise InputError(f"The attention kernel {name!r} is for sparse attention, and this model is dense. Use 'auto'.")
    return name
