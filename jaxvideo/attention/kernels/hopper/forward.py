"""The forward pass: each query's online softmax over the keys that its tile picked."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxvideo.attention.kernels import NO_PEAK, Selection, base_two_scale
from jaxvideo.attention.kernels.hopper import registers
from jaxvideo.attention.kernels.hopper.registers import along, filled, transposed
from jaxvideo.attention.kernels.hopper.team import Stream, Team, buffer, buffers, launch, members_for, ring
from jaxvideo.attention.kernels.schedule import ROWS, Visit, keys_of_queries

_WIDEST_STEP = 128


def forward(
    q: Array, k: Array, v: Array, selection: Selection, *, shared: bool, overlap: bool, interpret: Any
) -> tuple[Array, Array]:
    (batch, tokens, heads, _), volume = q.shape, selection.volume(q)
    members, width = members_for(volume, shared and not overlap), ROWS if overlap else min(volume, _WIDEST_STEP)
    # A lone member's softmax hides the copy of the values, and one stage of them lets three blocks share a
    # multiprocessor. A pair has it to itself, and a deep ring lets one member run on while the other skips.
    key_stages, value_stages = (2, 1 + overlap) if members == 1 else (5 * ROWS // width,) * 2
    logsumexp = jax.ShapeDtypeStruct((batch, heads, tokens), jnp.float32)
    rings = ring(members, key_stages, k, rows=width), ring(members, value_stages, v, rows=width)
    scratch = buffers(members, q), *rings, buffer(logsumexp, members)
    body, schedule = functools.partial(sparse_forward, overlap), keys_of_queries(selection, volume, members, width)
    return launch(body, schedule, members, (q, logsumexp), scratch, interpret)(q, k, v)


def sparse_forward(overlap: bool, team: Team, *refs: Any) -> None:
    q_ref, k_ref, v_ref, out_ref, logsumexp_ref, q_scratch, k_scratch, v_scratch, logsumexp_buffers = refs
    keys, values = Stream(team, [k_ref], k_scratch), Stream(team, [v_ref], v_scratch)

    def work() -> None:
        (q_buffer,) = team.load_own([q_ref], q_scratch)
        # From registers, q leaves shared memory's bandwidth to the keys, where there are registers to spare.
        q = registers.load(q_buffer, registers.MATRIX) if team.members > 1 and not overlap else q_buffer
        start = filled(q.shape, 0), _Softmax(filled((ROWS,), 1), filled((ROWS,), NO_PEAK))
        weighted, (total, peak) = (_overlapped if overlap else _in_turn)(team, q, keys, values, start)
        out, logsumexp = weighted * along(0, 1 / total, weighted), peak + jnp.log(total) * math.log2(math.e)
        team.store_own((out, q_buffer, out_ref), (logsumexp, logsumexp_buffers.at[team.member], logsumexp_ref))

    team.run([keys, values], work)


class _Softmax(NamedTuple):
    """Over the keys so far. The total starts at 1, which the first keys decay to 0, so that no keys give no NaN."""

    total: Array
    peak: Array

    def extended(self, products: Array, size: Array, head_size: int) -> tuple["_Softmax", Array, Array]:
        """With more keys; their weights; and the factor by which the earlier weights shrink."""
        products, scale = registers.mask_empty_slots(products, 1, size), base_two_scale(head_size)
        peak = jnp.maximum(self.peak, products.max(1) * scale)
        weights, decay = jnp.exp2(products * scale - along(0, peak, products)), jnp.exp2(self.peak - peak)
        return _Softmax(self.total * decay + weights.sum(1), peak), weights, decay


_Sums = tuple[Array, _Softmax]


def _in_turn(team: Team, q: Any, keys: Stream, values: Stream, start: _Sums) -> _Sums:
    def step(number: Array, visit: Visit, sums: _Sums) -> _Sums:
        (products,) = registers.products((q, transposed(keys.wait(number)[0])))
        keys.release(number)
        softmax, weights, decay = sums[1].extended(products, visit.size, q.shape[1])
        (weighted,) = registers.add_products((sums[0] * along(0, decay, q), weights, values.wait(number)[0]))
        values.release(number)
        return weighted, softmax

    return team.walk([keys, values], step, start)


def _overlapped(team: Team, q: Any, keys: Stream, values: Stream, start: _Sums) -> _Sums:
    """Each step weighs the values of the step before, while it takes the softmax of its own keys."""

    def step(number: Array, carry: tuple[Array, _Softmax, Array]) -> tuple[Array, _Softmax, Array]:
        weighted, softmax, earlier = carry
        size, k, v = team.visit(number).size, keys.wait(number)[0], values.wait(number - 1)[0]

        def issue(products_ref: Any, added_ref: Any) -> tuple[Array, _Softmax, Array]:
            plgpu.wgmma(products_ref, q, transposed(k))
            plgpu.wgmma(added_ref, earlier, v)
            products = plgpu.wgmma_accumulator_load(products_ref, wait_n=1)
            extended, weights, decay = softmax.extended(products, size, q.shape[1])
            weights = weights.astype(q.dtype)
            return (weighted + added_ref[...]) * along(0, decay, q), extended, weights

        carry = pl.run_scoped(issue, plgpu.ACC((ROWS, ROWS), jnp.float32), plgpu.ACC(q.shape, jnp.float32))
        keys.release(number)
        values.release(number - 1)
        return carry

    def walk(sums: _Sums) -> _Sums:
        (products,) = registers.products((q, transposed(keys.wait(0)[0])))
        keys.release(0)
        softmax, weights, _ = sums[1].extended(products, team.visit(0).size, q.shape[1])
        weighted, softmax, weights = jax.lax.fori_loop(1, team.count, step, (sums[0], softmax, weights.astype(q.dtype)))
        return *registers.add_products((weighted, weights, values.wait(team.count - 1)[0])), softmax

    return jax.lax.cond(team.count > 0, walk, lambda sums: sums, start)
