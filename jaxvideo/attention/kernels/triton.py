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


def sparse_kernel(interpret: bool = False) -> Kernel:
    # JAX never prunes an unused `pallas_call`, as the forward one is under remat, but it does prune an unused `jit`.
    return Kernel(jax.jit(functools.partial(_forward, interpret)), functools.partial(_backward, interpret))


class _Block:
    """Inside a kernel: this block's head, its own part of the tokens, and its list of visits."""

    def __init__(self, visits: Any, counts: Any) -> None:
        # Read here, because the interpreter knows a program's ids only outside loops.
        self.part, self.head, self.sample = (pl.program_id(axis) for axis in range(3))
        self._visits, self._counts = visits, counts

    def rows(self, ref: Any, part: Array | None = None, count: int = ROWS) -> Any:
        """A part, by default its own, of [B, tokens, heads, D] or of [B, heads, tokens]."""
        rows = pl.ds((self.part if part is None else part) * count, count)
        return ref.at[self.sample, rows, self.head] if len(ref.shape) == 4 else ref.at[self.sample, self.head, rows]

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
    q = block.rows(q_ref)[...]

    def step(visit: Visit, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        weighted, total, old_peak = carry
        k, v = (block.rows(ref, visit.part)[...] for ref in (k_ref, v_ref))
        logits = jnp.where(jnp.arange(ROWS) < visit.size, _logits(q, k), -jnp.inf)
        peak = jnp.maximum(old_peak, logits.max(1))
        weights, decay = jnp.exp2(logits - peak[:, None]), jnp.exp2(old_peak - peak)
        return weighted * decay[:, None] + matmul(weights, v), total * decay + weights.sum(1), peak

    ones = jnp.ones(ROWS, jnp.float32)  # the first keys decay this total to zero, and no keys give no NaN
    weighted, total, peak = block.walk(step, (jnp.zeros(q.shape, jnp.float32), ones, ones * NO_PEAK))
    block.rows(out_ref)[...] = (weighted * (1 / total)[:, None]).astype(q.dtype)
    block.rows(logsumexp_ref)[...] = peak + jnp.log(total) * math.log2(math.e)


def _sparse_query_gradient(block: _Block, k_ref: Any, v_ref: Any, *refs: Any) -> None:
    *query_refs, dq_ref = refs
    q, d_out, logsumexp, delta = (block.rows(ref)[...] for ref in query_refs)

    def step(visit: Visit, dq: Array) -> Array:
        k, v = (block.rows(ref, visit.part)[...] for ref in (k_ref, v_ref))
        weights = jnp.where(jnp.arange(ROWS) < visit.size, jnp.exp2(_logits(q, k) - logsumexp[:, None]), 0)
        return dq + matmul(weights * (matmul(d_out, v, transpose_b=True) - delta[:, None]), k)

    dq = block.walk(step, jnp.zeros(q.shape, jnp.float32))
    block.rows(dq_ref)[...] = (dq * q.shape[1] ** -0.5).astype(q.dtype)


def _sparse_key_gradients(block: _Block, sizes: Any, k_ref: Any, v_ref: Any, *refs: Any) -> None:
    """Works on transposed pairs, keys down and queries across, so that no matmul transposes its left operand."""
    *query_refs, dk_ref, dv_ref = refs
    k, v = (block.rows(ref)[...] for ref in (k_ref, v_ref))
    is_real = jnp.arange(ROWS)[:, None] < sizes[block.sample, block.part]

    def step(visit: Visit, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        q, d_out, logsumexp, delta = (block.rows(ref, visit.part, ROWS // _QUERY_PIECES)[...] for ref in query_refs)
        weights = jnp.where(is_real, jnp.exp2(_logits(k, q) - logsumexp[None]), 0)
        d_logits = weights * (matmul(v, d_out, transpose_b=True) - delta[None])
        return sums[0] + matmul(d_logits, q), sums[1] + matmul(weights, d_out)

    zeros = jnp.zeros(k.shape, jnp.float32)
    dk, dv = block.walk(step, (zeros, zeros), _QUERY_PIECES)
    block.rows(dk_ref)[...] = (dk * k.shape[1] ** -0.5).astype(k.dtype)
    block.rows(dv_ref)[...] = dv.astype(v.dtype)


def _logits(rows: Array, columns: Array) -> Array:
    return matmul(rows, columns, transpose_b=True) * base_two_scale(rows.shape[1])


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
