"""What the start-up summary, `jaxvideo doctor` and the benchmark say about this device's kernels."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxvideo.attention import checks
from jaxvideo.attention.backends import BACKENDS
from jaxvideo.attention.calls import Call, Tiles
from jaxvideo.attention.choice import choose, measured_seconds
from jaxvideo.attention.devices import current_target
from jaxvideo.attention.kernels import TILE_VOLUMES
from jaxvideo.attention.patterns import Pattern, dense_pattern
from jaxvideo.attention.trials import Trials


def training_flops(pairs: float, head_size: int) -> float:
    """Of both passes over this many (query, key) pairs: two matmuls forward, and five backward."""
    return 2 * (2 + 5) * head_size * pairs


def describe_backend(pattern: Pattern, head_dim: int, dtype: DTypeLike, *, rows: int = 1, heads: int = 1) -> str:
    """The kernel that `pattern` gets on the current mesh, with `rows` samples on each device."""
    call = pattern.call(rows, heads, head_dim, dtype)
    backend, reason = choose(pattern.backend, call)
    text = backend.name + (f" (no faster kernel: {reason})" if reason else "")
    if pattern.is_sparse and (sparse := measured_seconds(pattern.backend, call)):
        dense = measured_seconds("auto", dense_pattern(pattern.grid).call(rows, heads, head_dim, dtype))
        if dense and dense < sparse:
            text += f"; dense attention would be faster here, at {1e3 * dense:.1f} ms a layer for {1e3 * sparse:.1f}"
    return text


@dataclasses.dataclass(frozen=True)
class KernelCheck:
    """One backend against its reference. Errors are relative; `ok` is None where the backend does not apply."""

    name: str
    backend: str
    ok: bool | None
    detail: str
    output_error: float | None = None
    gradient_error: float | None = None

    def __str__(self) -> str:
        verdict = {True: "ok", False: "FAILED", None: "not used"}[self.ok]
        return f"{self.name} attention, {self.backend}: {verdict} ({self.detail})"


def check_kernels(head_size: int = 128, dtype: DTypeLike = "bfloat16") -> list[KernelCheck]:
    """Compare the XLA path with plain masked attention, and every other backend of the current device with it."""
    target, found = current_target(), []
    for kind, (*accelerated, reference) in BACKENDS.items():
        small, large = (calls(head_size, str(jnp.dtype(dtype)), kind) for calls in (_small_calls, _large_calls))
        trials = []
        for call in small:
            inputs = checks.random_inputs(call, ragged=True)
            ours, wanted = (
                checks.results(functools.partial(attention, call), call)(inputs)
                for attention in (reference.run, checks.masked_attention)
            )
            trials.append(checks.compare(ours, wanted, inputs.is_real))
        found.append(_worst(kind, reference.name, trials))
        for backend in accelerated:
            if (reason := backend.unsupported_reason(target, large[0])) or (device := target.attached) is None:
                found.append(KernelCheck(kind, backend.name, None, reason or "no device is attached"))
            else:
                trials = [Trials(device, call, remembered=False).of(backend) for call in large]
                found.append(_worst(kind, backend.name, trials))
    return found


def kernel_table(
    tokens: int, heads: int, head_size: int, dtype: DTypeLike, sparsity: float
) -> Iterator[dict[str, Any]]:
    """Check, then time, each kernel that this device supports: dense, and sparse with each size of tile.

    Every tile is full and the picks are random. Times are the least of several runs.
    """
    target = current_target()
    device = target.attached
    assert device is not None
    volumes = TILE_VOLUMES[: 1 if target.platform == "cpu" else None]
    for tiles in (None, *(Tiles(volume, math.ceil((1 - sparsity) * (tokens // volume))) for volume in volumes)):
        both = Call(1, tokens, tokens, heads, head_size, str(jnp.dtype(dtype)), tiles)
        passes = [Trials(device, call, remembered=False) for call in (both, both._replace(gradients=False))]
        flops = training_flops(heads * tokens * (math.prod(tiles) if tiles else tokens), head_size)
        for backend in (backend for backend in BACKENDS[both.kind] if not backend.unsupported_reason(target, both)):
            row = {"pattern": f"sparse, tiles of {tiles.volume}" if tiles else "dense", "backend": backend.name}
            trial = passes[0].of(backend)
            if failure := trial.failure or (forward := passes[1].of(backend)).failure:
                yield row | {"failed": failure}
                continue
            times = {
                "forward_seconds": forward.seconds,
                "seconds": trial.seconds,
                "tflops": flops / trial.seconds / 1e12,
            }
            yield row | times | {"check": trial.detail or "the reference"}


def _small_calls(head_size: int, dtype: str, kind: str) -> list[Call]:
    """With every form of masking that models use."""
    if kind == "sparse":
        return [Call(2, 13 * 64, 11 * 64, 2, head_size, dtype, Tiles(64, 9))]
    counted = Call(2, 203, 301, 2, head_size, dtype, has_key_counts=True)
    return [counted, counted._replace(keys=9, has_key_counts=False, last_key_repeats=120)]


def _large_calls(head_size: int, dtype: str, kind: str) -> list[Call]:
    """A 720p clip: enough blocks to share a GPU's multiprocessors, and more keys than a TPU's VMEM holds at once."""
    if kind == "sparse":
        return [Call(1, 1440 * 64, 1440 * 64, 2, head_size, dtype, Tiles(64, 144))]
    return [call._replace(queries=75_600) for call in _small_calls(head_size, dtype, kind)]


def _worst(kind: str, backend: str, trials: list[checks.Trial]) -> KernelCheck:
    worst = max(trials, key=lambda trial: math.inf if trial.failure else trial.gradient_error or 0)
    return KernelCheck(kind, backend, worst.failure is None, worst.detail, worst.output_error, worst.gradient_error)
