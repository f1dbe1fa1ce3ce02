"""Self-attention alone: correctness, time and memory."""

import functools
import itertools
import math
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.activations import Kind, activations, in_tiles
from benchmarks.sizes import SPARSITY, TILE, Size
from benchmarks.timing import measure
from jaxvideo.attention import (
    Pattern,
    check_kernels,
    checks,
    dense_pattern,
    kernel_table,
    self_attention,
    sparse_pattern,
)
from jaxvideo.attention.backends import BACKENDS, Backend
from jaxvideo.attention.calls import Call
from jaxvideo.attention.choice import choose
from jaxvideo.attention.kernels import Selection
from jaxvideo.attention.reports import training_flops
from jaxvideo.attention.tiling import Box
from jaxvideo.hardware import compute_dtype

Rows = Iterator[dict[str, Any]]

_REFERENCE = BACKENDS["sparse"][-1]


def pattern_for(grid: Box, sparse: bool) -> Pattern:
    return sparse_pattern(grid, TILE, SPARSITY) if sparse else dense_pattern(grid)


def backend_of(pattern: Pattern, heads: int, head_size: int, rows: int = 1, gradients: bool = True) -> str:
    """The backend that its self-attention runs on."""
    call = pattern.call(rows, heads, head_size, compute_dtype())._replace(gradients=gradients)
    return choose(pattern.backend, call).backend.name


def kernels(size: Size) -> Rows:
    yield {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "dtype": str(compute_dtype())}
    for check in check_kernels():
        yield {"kernel": f"{check.name}, {check.backend}", "ok": check.ok, "detail": check.detail}


def layer(size: Size, sparse: bool) -> Rows:
    """The sparse figures include pooling, selection and the gate, and tokens come in the order that a model keeps."""
    pattern, dtype = pattern_for(size.attention_grid, sparse), compute_dtype()
    backend = backend_of(pattern, size.attention_heads, size.model.attention_head_dim)
    for kind in typing.get_args(Kind)[: 1 + sparse]:
        inputs = [pattern.arrange(jnp.asarray(x, dtype)) for x in _activations(kind, size)[: 3 + sparse]]
        timing = _both_passes(functools.partial(self_attention, pattern), inputs, pattern, size)
        yield {"inputs": kind, **timing, "backend": backend}


def table(size: Size) -> Rows:
    """Every kernel and size of tile, as `jaxvideo doctor --benchmark` gives them."""
    shape = math.prod(size.attention_grid), size.attention_heads, size.model.attention_head_dim
    yield from kernel_table(*shape, compute_dtype(), SPARSITY)


def sparse_kernels(size: Size) -> Rows:
    """The fine branch alone, with the tiles already picked. On these very inputs it must first match the XLA path."""
    pattern, dtype = sparse_pattern(size.attention_grid, TILE, SPARSITY), compute_dtype()
    call = pattern.call(1, size.attention_heads, size.model.attention_head_dim, dtype)
    backend = choose("auto", call).backend
    for kind in typing.get_args(Kind):
        arrays, picks = in_tiles(_activations(kind, size)[:3], pattern.tiling, pattern.capacity)
        q, k, v = (jnp.asarray(x, dtype) for x in arrays)
        selection = Selection.of(picks, pattern.kept, pattern.tiling.sizes)
        inputs = checks.Inputs(q, k, v, selection, v, v.any((2, 3), keepdims=True))
        found, wanted = (checks.results(functools.partial(b.run, call), call)(inputs) for b in (backend, _REFERENCE))
        row = {"inputs": kind, "backend": backend.name, "shared_picks": _shared_picks(picks)}
        if (trial := checks.compare(found, wanted, inputs.is_real)).failure:
            yield row | {"failed": trial.failure}
        else:
            attend = functools.partial(_attend, backend, call)
            yield row | _both_passes(attend, [q, k, v], pattern, size, selection) | {"check": trial.detail}


def crossover(size: Size) -> Rows:
    """A forward and backward pass of the whole layer, as the clip grows."""
    for grid in size.crossover_grids:
        row: dict[str, Any] = {"tokens": dense_pattern(grid).tokens}
        for sparse in (False, True):
            pattern, dtype = pattern_for(grid, sparse), compute_dtype()
            inputs = [jnp.asarray(x, dtype) for x in _activations("random", size, grid)[: 3 + sparse]]
            step = jax.jit(functools.partial(_with_gradients, functools.partial(self_attention, pattern)))
            name, timing = (
                "sparse" if sparse else "dense",
                measure(functools.partial(_wait, step, inputs), size.repeats),
            )
            row |= {name: timing["seconds"], f"{name}_backend": backend_of(pattern, *inputs[0].shape[2:])}
        yield row


def memory(size: Size) -> Rows:
    """The compiler's temporaries for a forward and backward pass, as the clip gets longer."""
    frames, height, width = size.attention_grid
    for sparse, factor in itertools.product((False, True), (1, 2, 4)):
        pattern = pattern_for((factor * frames, height, width), sparse)
        shape = (1, pattern.tokens, size.attention_heads, size.model.attention_head_dim)
        step = jax.jit(functools.partial(_with_gradients, functools.partial(self_attention, pattern)))
        used = step.lower([jax.ShapeDtypeStruct(shape, compute_dtype())] * (3 + sparse)).compile().memory_analysis()
        assert used is not None
        yield {
            "sparse": sparse,
            "backend": backend_of(pattern, *shape[2:]),
            "tokens": pattern.tokens,
            "kib_per_token": used.temp_size_in_bytes / 1024 / pattern.tokens,
        }


def _activations(kind: Kind, size: Size, grid: Box | None = None) -> np.ndarray:
    return activations(kind, grid or size.attention_grid, size.attention_heads, size.model.attention_head_dim)


def _shared_picks(picks: np.ndarray) -> float:
    """The share of a tile's picks that the next tile has too."""
    return float((picks[:, :, :-1, :, None] == picks[:, :, 1:, None]).any(-1).mean())


def _attend(backend: Backend, call: Call, selection: Selection, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return backend.run(call, q, k, v, selection)


def _both_passes(function: Callable, inputs: list, pattern: Pattern, size: Size, *constants: Any) -> dict[str, float]:
    def training(inputs: list, *constants: Any) -> Any:
        return _with_gradients(functools.partial(function, *constants), inputs)

    forward = measure(functools.partial(_wait, jax.jit(function), *constants, *inputs), size.repeats)
    both = measure(functools.partial(_wait, jax.jit(training), inputs, *constants), size.repeats)
    pairs = pattern.tokens * pattern.keys_per_query * size.attention_heads
    flops = training_flops(pairs, size.model.attention_head_dim)
    return both | {"forward_seconds": forward["seconds"], "tflops": flops / both["seconds"] / 1e12}


def _with_gradients(function: Callable, inputs: Sequence[jax.Array]) -> Any:
    """The values serve as the cotangent, since they are zero wherever a slot is empty."""
    output, backward = jax.vjp(function, *inputs)
    return output, backward(inputs[2])


def _wait(function: Callable[..., Any], *arguments: Any) -> None:
    jax.block_until_ready(function(*arguments))
