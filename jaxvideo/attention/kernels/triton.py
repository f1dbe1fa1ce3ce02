"""Block-sparse attention in Pallas Triton, for any NVIDIA GPU from Ampere on and tiles of 64, 128 and 256 tokens.

A block owns 64 tokens of one head and walks the parts that its schedule lists. The backward pass is one kernel over
queries and one over keys, which need no atomics and so are reproducible. The logsumexp is in base 2.

JAX has deprecated Pallas Triton, so no other module imports it. Without it, this backend is just unsupported.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas.triton import CompilerParams

from jaxvideo.attention.kernels import NO_PEAK, Kernel, Selection, base_two_scale, matmul
from jaxvideo.attention.kernels.schedule import ROWS, Schedule, Visit, keys_of_queries, part_sizes, queries_of_keys

_WARPS = 4
_STAGES = 2  # a third would overflow the 99 KiB of shared memory that Ada and consumer cards have
_QUERY_PIECES = 2  # the key gradients take half a part of queries at a step, since a whole one spills registers

Slices = list[Array]
"""Some tokens of one head, cut into slices of 64 channels. Triton gives each warp whole rows only if no matmul
is wider than it is tall. Otherwise the softmax and its weights cross between warps, through shared memory."""


def sparse_kernel(interpret: bool = False) -> Kernel:
    # JAX never prunes an unused `pallas_call`, as the forward one is under remat, but it does prune an unused `jit`.
    return Kernel(jax.jit(functools.partial(_forward, interpret)), functools.partial(_backward, interpret))


class _Block:
    """Inside a kernel: this block's head, its own part of the tokens, and its list of visits."""

    def __init__(self, visits: Any, counts: Any) -> None:
        # Read here, because the interpreter knows a program's ids only outside loops.
        self.part, self.head, self.sample = (pl.program_id(axis) for axis in range(3))
        self._visits, self._counts = visits, counts
        self.slice_width = ROWS

    def per_token(self, ref: Any, part: Array | None = None, count: int = ROWS) -> Any:
        """A part, by default its own, of [B, heads, tokens]."""
        return ref.at[self.sample, self.head, self._rows(part, count)]

    def load(self, ref: Any, part: Array | None = None, count: int = ROWS) -> Slices:
        """Likewise of [B, tokens, heads, D]."""
        return [piece[...] for piece in self._slices(ref, part, count)]

    def store(self, ref: Any, values: Slices, scale: Array | float = 1.0) -> None:
        for piece, value in zip(self._slices(ref, None, ROWS), values, strict=True):
            piece[...] = (value * scale).astype(ref.dtype)

    def _rows(self, part: Array | None, count: int) -> Any:
        return pl.ds((self.part if part is None else part) * count, count)

    def _slices(self, ref: Any, part: Array | None, count: int) -> list[Any]:
        width, rows = min(ref.shape[-1], self.slice_width), self._rows(part, count)
        return [ref.at[self.sample, rows, self.head, pl.ds(start, width)] for start in range(0, ref.shape[-1], width)]

    def walk(self, step: Callable[[Visit, Any], Any], carry: Any, pieces: int = 1) -> Any:
        """Fold `step` over the visits. With `pieces`, each takes that many steps, on parts as many times smaller."""
        place = self.sample, self.head, self.part

        def one(number: Array, carry: Any) -> Any:
            visit = Visit.unpacked(self._visits[(*place, jax.lax.div(number, pieces))])
            return step(visit._replace(part=visit.part * pieces + jax.lax.rem(number, pieces)), carry)

        return jax.lax.fori_loop(0, self._counts[place] * pieces, one, carry)


def _launch(body: Callable, schedule: Schedule, inputs: Sequence[Array], outputs: Sequence, interpret: bool) -> Any:
    """Run `body(block, *inputs, *outputs)`, for results shaped like `outputs`."""
    call = pl.pallas_call(
        lambda visits, counts, *refs: body(_Block(visits, counts), *refs),
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs],
        grid=schedule.counts.shape[::-1],  # the first axis varies fastest, so concurrent blocks share a head in L2
        name=body.__name__.lstrip("_"),
        compiler_params=CompilerParams(num_warps=_WARPS, num_stages=_STAGES),
        interpret=interpret,
    )
    return tuple(call(*schedule, *inputs))


def _sparse_forward(block: _Block, q_ref: Any, k_ref: Any, v_ref: Any, out_ref: Any, logsumexp_ref: Any) -> None:
    q, scale = block.load(q_ref), base_two_scale(q_ref.shape[-1])

    def step(visit: Visit, carry: tuple[Slices, Array, Array]) -> tuple[Slices, Array, Array]:
        weighted, total, old_peak = carry
        k, v = (block.load(ref, visit.part) for ref in (k_ref, v_ref))
        logits = jnp.where(jnp.arange(ROWS) < visit.size, _dot_rows(q, k) * scale, -jnp.inf)
        peak = jnp.maximum(old_peak, logits.max(1))
        weights, decay = jnp.exp2(logits - peak[:, None]), jnp.exp2(old_peak - peak)
        weighted = _add_weighted([x * decay[:, None] for x in weighted], weights, v)
        return weighted, total * decay + weights.sum(1), peak

    ones = jnp.ones(ROWS, jnp.float32)  # the first keys decay this total to zero, and no keys give no NaN
    weighted, total, peak = block.walk(step, (_zeros_like(q), ones, ones * NO_PEAK))
    block.store(out_ref, weighted, (1 / total)[:, None])
    block.per_token(logsumexp_ref)[...] = peak + jnp.log(total) * math.log2(math.e)


def _sparse_query_gradient(block: _Block, k_ref: Any, v_ref: Any, q_ref: Any, d_out_ref: Any, *refs: Any) -> None:
    (*statistics, dq_ref), head_size = refs, q_ref.shape[-1]
    q, d_out = block.load(q_ref), block.load(d_out_ref)
    logsumexp, delta = (block.per_token(ref)[...][:, None] for ref in statistics)

    def step(visit: Visit, dq: Slices) -> Slices:
        k, v = (block.load(ref, visit.part) for ref in (k_ref, v_ref))
        weights = jnp.exp2(_dot_rows(q, k) * base_two_scale(head_size) - logsumexp)
        weights = jnp.where(jnp.arange(ROWS) < visit.size, weights, 0)
        return _add_weighted(dq, weights * (_dot_rows(d_out, v) - delta), k)

    block.store(dq_ref, block.walk(step, _zeros_like(q)), head_size**-0.5)


def _sparse_key_gradients(block: _Block, sizes: Any, k_ref: Any, v_ref: Any, *refs: Any) -> None:
    """Works on transposed pairs, keys down and queries across, so that no matmul transposes its left operand."""
    (q_ref, d_out_ref, *statistics, dk_ref, dv_ref), head_size = refs, k_ref.shape[-1]
    block.slice_width = head_size  # in narrower slices k and v stay in registers, and the two sums then spill
    k, v, count = block.load(k_ref), block.load(v_ref), ROWS // _QUERY_PIECES

    def step(visit: Visit, sums: tuple[Slices, Slices]) -> tuple[Slices, Slices]:
        q, d_out = (block.load(ref, visit.part, count) for ref in (q_ref, d_out_ref))
        logsumexp, delta = (block.per_token(ref, visit.part, count)[...][None] for ref in statistics)
        weights = jnp.exp2(_dot_rows(k, q) * base_two_scale(head_size) - logsumexp)
        d_logits = weights * (_dot_rows(v, d_out) - delta)
        return _add_weighted(sums[0], d_logits, q), _add_weighted(sums[1], weights, d_out)

    sums = block.walk(step, (_zeros_like(k), _zeros_like(v)), _QUERY_PIECES)
    # No key's row affects another's, so padding needs no mask until now.
    is_real = jnp.arange(ROWS)[:, None] < sizes[block.sample, block.part]
    dk, dv = jax.tree.map(lambda x: jnp.where(is_real, x, 0), sums)
    block.store(dk_ref, dk, head_size**-0.5)
    block.store(dv_ref, dv)


def _dot_rows(a: Slices, b: Slices) -> Array:
    return functools.reduce(jnp.add, (matmul(x, y, transpose_b=True) for x, y in zip(a, b, strict=True)))


def _add_weighted(totals: Slices, weights: Array, values: Slices) -> Slices:
    weights = weights.astype(values[0].dtype)
    return [total + matmul(weights, value) for total, value in zip(totals, values, strict=True)]


def _zeros_like(slices: Slices) -> Slices:
    return [jnp.zeros(x.shape, jnp.float32) for x in slices]


def _forward(interpret: bool, q: Array, k: Array, v: Array, selection: Selection) -> tuple[Array, Array]:
    batch, tokens, heads, _ = q.shape
    outputs = q, jax.ShapeDtypeStruct((batch, heads, tokens), jnp.float32)
    return _launch(_sparse_forward, keys_of_queries(selection, selection.volume(q)), (q, k, v), outputs, interpret)


def _backward(
    interpret: bool, q: Array, k: Array, v: Array, selection: Selection, logsumexp: Array, delta: Array, d_out: Array
) -> tuple[Array, Array, Array]:
    inputs, volume = (k, v, q, d_out, logsumexp, delta), selection.volume(q)
    (dq,) = _launch(_sparse_query_gradient, keys_of_queries(selection, volume), inputs, [q], interpret)
    sizes = part_sizes(selection.key_sizes, volume)
    dk, dv = _launch(_sparse_key_gradients, queries_of_keys(selection, volume), (sizes, *inputs), (k, v), interpret)
    return dq, dk, dv
