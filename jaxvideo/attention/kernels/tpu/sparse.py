"""Block-sparse attention on TPU, for tiles of 64, 128 and 256 tokens.

A pair of tiles does too little work to pay for a read from HBM, so a head's keys and values stay in VMEM while its
query tiles stream past, and each matmul joins several key tiles to fill the matrix unit. The backward pass keeps their
gradients there too: one pass, five matmuls, no inverted index. A head too long for VMEM is cut into segments of keys.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import einops
import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxvideo.attention.arrays import pad_to_multiple
from jaxvideo.attention.kernels import NO_PEAK, Kernel, Selection, matmul

_JOINED_KEYS = 512  # in one matmul
_WORKING_BYTES = 8 * 2**20  # the query blocks, one step's temporaries and the compiler's own scratch


class Memory(NamedTuple):
    """Bytes on one core."""

    vmem: int
    smem: int


def sparse_kernel(memory: Memory | None = None, interpret: Any = False) -> Kernel:
    """The kernel for cores with this much memory; by default, those of the current mesh."""
    if memory is None:
        chip = pltpu.get_tpu_info()
        memory = Memory(chip.vmem_capacity_bytes * 7 // 8, chip.smem_capacity_bytes // 2)
    # JAX never prunes an unused `pallas_call`, as the forward one is under remat, but it does prune an unused `jit`.
    forward = jax.jit(functools.partial(_forward, memory, interpret))
    return Kernel(forward, functools.partial(_backward, memory, interpret))


class _Plan:
    """A grid of (batch, head, segment of keys, query tile) whose resident arrays fit the core."""

    def __init__(self, memory: Memory, q: Array, selection: Selection, bytes_per_key_element: int) -> None:
        self.memory, self.selection = memory, selection
        self.batch, self.tokens, self.heads, self.head_size = q.shape
        self.tiles, capacity = selection.indices.shape[2:]
        self.volume = selection.volume(q)

        fitting = (memory.vmem - _WORKING_BYTES) // (self.volume * self.head_size * bytes_per_key_element)
        if fitting < 1:
            raise ValueError(f"not one tile of keys fits {memory.vmem} bytes of VMEM")
        self.segments = math.ceil(selection.key_tiles / fitting)
        self.segment_tiles = math.ceil(selection.key_tiles / self.segments)
        self.segment_shape = (self.segment_tiles * self.volume, self.head_size)
        scalar_bytes = 4 * (
            selection.key_sizes.size + 2 * (capacity + self.segments + 1)
        )  # the rows are double-buffered
        if scalar_bytes > memory.smem:
            raise ValueError(f"the tile tables need {scalar_bytes} bytes of SMEM, and there are {memory.smem}")

    def partial_result(self, width: int, dtype: Any) -> tuple[jax.ShapeDtypeStruct, pl.BlockSpec]:
        """An output with one row per query from each segment."""
        shape = jax.ShapeDtypeStruct((self.segments, self.batch, self.heads, self.tokens, width), dtype)
        return shape, pl.BlockSpec((None, None, None, self.volume, width), lambda b, h, s, i, _: (s, b, h, i, 0))

    def run(
        self,
        body: Callable,
        keys: Sequence[Array],
        queries: Sequence[Array],
        statistics: Sequence[Array],
        outputs: Sequence[tuple[jax.ShapeDtypeStruct, pl.BlockSpec]],
        scratch: Sequence[Any],
        interpret: Any,
    ) -> list[Array]:
        """Call `body(picks, *keys, *queries, *statistics, *outputs, *scratch)` at each point of the grid."""
        tables = self._tables()
        table_specs = [
            pl.BlockSpec(
                (None, None, None, 1, x.shape[-1]), lambda b, h, s, i, _: (b, h, i, 0, 0), memory_space=pltpu.SMEM
            )
            for x in tables
        ]
        resident = pl.BlockSpec(
            (None, *self.segment_shape), lambda b, h, s, i, _: (b, s, h), pipeline_mode=pl.Buffered(1)
        )
        streamed = pl.BlockSpec((None, self.volume, self.head_size), lambda b, h, s, i, _: (b, i, h))
        column = pl.BlockSpec((None, None, self.volume, 1), lambda b, h, s, i, _: (b, h, i, 0))

        def with_picks(sizes: Any, indices: Any, bounds: Any, *refs: Any) -> None:
            body(_Picks(self, sizes, indices, bounds), *refs)

        shapes, out_specs = zip(*outputs, strict=True)
        grid_spec = pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(self.batch, self.heads, self.segments, self.tiles),
            in_specs=table_specs + [resident] * len(keys) + [streamed] * len(queries) + [column] * len(statistics),
            out_specs=out_specs,
            scratch_shapes=scratch,
        )
        parameters = pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "parallel", "arbitrary"), vmem_limit_bytes=self.memory.vmem
        )
        call = pl.pallas_call(
            with_picks,
            shapes,
            name=f"sparse{body.__name__}",
            grid_spec=grid_spec,
            compiler_params=parameters,
            interpret=interpret,
        )
        keys = [pad_to_multiple(x, 1, self.segment_shape[0]) for x in keys]
        flat = (jax.lax.collapse(x, 2) for x in (*keys, *queries))
        return call(self.selection.key_sizes.ravel(), *tables, *flat, *(x[..., None] for x in statistics))

    def _tables(self) -> tuple[Array, Array]:
        """Each query tile's picks, grouped by segment, and where each segment's picks start."""
        indices = jnp.where(self.selection.is_kept, self.selection.indices, self.segments * self.segment_tiles)
        if self.segments > 1:
            indices = jnp.sort(indices, stable=False)
        first_tiles = jnp.arange(self.segments + 1) * self.segment_tiles
        bounds = (indices[..., None, :] < first_tiles[:, None]).sum(-1, dtype=jnp.int32)
        return indices[..., None, :], bounds[..., None, :]


class _Picks:
    """Inside a kernel: the key tiles that this query tile picked in this segment, several at a step."""

    def __init__(self, plan: _Plan, sizes: Any, indices: Any, bounds: Any) -> None:
        segment = pl.program_id(2)
        self.volume, self.joined = plan.volume, _JOINED_KEYS // plan.volume
        self.sizes, self.first_size = sizes, pl.program_id(0) * plan.selection.key_tiles
        self.indices, self.first_tile = indices, segment * plan.segment_tiles
        self.start, self.stop = bounds[0, segment], bounds[0, segment + 1]
        self.steps = jax.lax.div(self.stop - self.start + self.joined - 1, self.joined)

    def at(self, step: Array) -> tuple[list[Any], Array]:
        """The tiles' rows in the segment, and which of the joined keys are real. Spare places repeat the last tile."""
        column = jax.lax.broadcasted_iota(jnp.int32, (1, _JOINED_KEYS), 1)
        rows, end = [], jnp.zeros_like(column)
        for place in range(self.joined):
            position = self.start + step * self.joined + place
            tile = self.indices[0, jnp.minimum(position, self.stop - 1)]
            size = jnp.where(position < self.stop, self.sizes[self.first_size + tile], 0)
            end = jnp.where(column >= place * self.volume, place * self.volume + size, end)
            rows.append(self.rows_of(tile - self.first_tile))
        return rows, column < end

    def rows_of(self, tile: Array) -> Any:
        return pl.ds(pl.multiple_of(tile * self.volume, self.volume), self.volume)


def _join(ref: Any, rows: Sequence[Any]) -> Array:
    return jnp.concatenate([ref[tile, :] for tile in rows])


def _logits(q: Array, k: Array, is_real: Array) -> Array:
    return jnp.where(is_real, matmul(q, k, transpose_b=True) * q.shape[-1] ** -0.5, -jnp.inf)


def _forward_body(picks: _Picks, k_ref: Any, v_ref: Any, q_ref: Any, out_ref: Any, logsumexp_ref: Any) -> None:
    def step(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        weighted, total, old_peak = carry
        rows, is_real = picks.at(index)
        logits = _logits(q_ref[...], _join(k_ref, rows), is_real)
        peak = jnp.maximum(old_peak, logits.max(1, keepdims=True))
        weights, decay = jnp.exp(logits - peak), jnp.exp(old_peak - peak)
        weighted = weighted * decay + matmul(weights, _join(v_ref, rows))
        return weighted, total * decay + weights.sum(1, keepdims=True), peak

    ones = jnp.ones((picks.volume, 1), jnp.float32)  # the first step decays this total to zero
    weighted, total, peak = jax.lax.fori_loop(
        0, picks.steps, step, (jnp.zeros(q_ref.shape, jnp.float32), ones, ones * NO_PEAK)
    )
    out_ref[...] = (weighted * (1 / total)).astype(out_ref.dtype)
    logsumexp_ref[...] = peak + jnp.log(total)


def _backward_body(picks: _Picks, *refs: Any) -> None:
    k_ref, v_ref, q_ref, d_out_ref, logsumexp_ref, delta_ref, dq_ref, dk_hbm, dv_hbm, dk_ref, dv_ref = refs
    batch, head, segment, query_tile = (pl.program_id(axis) for axis in range(4))

    @pl.when(query_tile == 0)
    def _() -> None:
        @pl.loop(0, dk_ref.shape[0] // picks.volume)
        def _(tile: Array) -> None:
            for ref in (dk_ref, dv_ref):
                ref[picks.rows_of(tile), :] = jnp.zeros(q_ref.shape, jnp.float32)

    def step(index: Array, dq: Array) -> Array:
        rows, is_real = picks.at(index)
        q, k, d_out = q_ref[...], _join(k_ref, rows), d_out_ref[...]
        weights = jnp.exp(_logits(q, k, is_real) - logsumexp_ref[...])
        d_weights = matmul(d_out, _join(v_ref, rows), transpose_b=True)
        d_logits = weights * (d_weights - delta_ref[...]) * q.shape[-1] ** -0.5
        for ref, update in ((dk_ref, matmul(d_logits.T, q)), (dv_ref, matmul(weights.T, d_out))):
            for place, tile in enumerate(rows):
                ref[tile, :] += update[place * picks.volume : (place + 1) * picks.volume]
        return dq + matmul(d_logits, k)

    dq = jax.lax.fori_loop(0, picks.steps, step, jnp.zeros(q_ref.shape, jnp.float32))
    dq_ref[...] = dq.astype(dq_ref.dtype)

    @pl.when(query_tile == pl.num_programs(3) - 1)
    def _() -> None:
        pltpu.sync_copy((dk_ref, dv_ref), (dk_hbm.at[batch, head, segment], dv_hbm.at[batch, head, segment]))


def _forward(memory: Memory, interpret: Any, q: Array, k: Array, v: Array, selection: Selection) -> tuple[Array, Array]:
    plan = _Plan(memory, q, selection, bytes_per_key_element=2 * k.dtype.itemsize)
    outputs = [plan.partial_result(plan.head_size, q.dtype), plan.partial_result(1, jnp.float32)]
    out, logsumexp = plan.run(_forward_body, (k, v), (q,), (), outputs, (), interpret)
    if plan.segments > 1:
        out = (out * jax.nn.softmax(logsumexp, axis=0)).sum(0, keepdims=True).astype(q.dtype)
        logsumexp = jax.nn.logsumexp(logsumexp, axis=0, keepdims=True)
    return out[0].swapaxes(1, 2), logsumexp[0, ..., 0]


def _backward(
    memory: Memory,
    interpret: Any,
    q: Array,
    k: Array,
    v: Array,
    selection: Selection,
    logsumexp: Array,
    delta: Array,
    d_out: Array,
) -> tuple[Array, Array, Array]:
    plan = _Plan(memory, q, selection, bytes_per_key_element=2 * (k.dtype.itemsize + 4))
    sums = jax.ShapeDtypeStruct((plan.batch, plan.heads, plan.segments, *plan.segment_shape), jnp.float32)
    outputs = [plan.partial_result(plan.head_size, q.dtype), *[(sums, pl.BlockSpec(memory_space=pl.ANY))] * 2]
    scratch = [pltpu.VMEM(plan.segment_shape, jnp.float32)] * 2
    dq, *dk_dv = plan.run(_backward_body, (k, v), (q, d_out), (logsumexp, delta), outputs, scratch, interpret)
    dk, dv = (einops.rearrange(x, "b h s l d -> b (s l) h d")[:, : k.shape[1]].astype(k.dtype) for x in dk_dv)
    return dq.sum(0, dtype=jnp.float32).astype(q.dtype).swapaxes(1, 2), dk, dv
