"""The backward pass: one kernel over keys and one over queries, which need no atomics and so are reproducible.

Fused, the first also adds its share to the queries' gradients in global memory.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxvideo.attention.kernels import Selection, base_two_scale
from jaxvideo.attention.kernels.hopper import registers
from jaxvideo.attention.kernels.hopper.registers import along, filled, transposed
from jaxvideo.attention.kernels.hopper.team import Stream, Team, buffer, buffers, launch, members_for, ring
from jaxvideo.attention.kernels.schedule import ROWS, Visit, keys_of_queries, part_sizes, queries_of_keys


def backward(
    q: Array,
    k: Array,
    v: Array,
    selection: Selection,
    logsumexp: Array,
    delta: Array,
    d_out: Array,
    *,
    shared: bool,
    fused: bool,
    interpret: Any,
) -> tuple[Array, Array, Array]:
    queries, volume = (q, d_out, logsumexp, delta), selection.volume(q)
    members = 1 if fused else members_for(volume, shared)  # a fused pair would spill registers
    stages = 2 * members  # as many as leave room for two warpgroups on a multiprocessor
    dq_sums = jax.new_ref(jnp.zeros(q.shape, jnp.float32)) if fused else None

    scratch: list[Any] = [buffers(members, k, v), ring(members, stages, *queries)]
    if dq_sums is not None:
        scratch.append(buffer(jax.ShapeDtypeStruct((*q.shape[:3], ROWS), q.dtype), 1))
    body, schedule = functools.partial(sparse_key_gradients, dq_sums), queries_of_keys(selection, volume, members)
    sizes = part_sizes(selection.key_sizes, volume)
    dk, dv = launch(body, schedule, members, [k, v], scratch, interpret)(k, v, sizes, *queries)
    if dq_sums is not None:
        return (jax.freeze(dq_sums) * q.shape[-1] ** -0.5).astype(q.dtype), dk, dv

    scratch = [buffers(members, *queries), ring(members, stages, k, v)]
    schedule = keys_of_queries(selection, volume, members, ROWS)
    return *launch(sparse_query_gradient, schedule, members, [q], scratch, interpret)(*queries, k, v), dk, dv


def sparse_query_gradient(team: Team, *refs: Any) -> None:
    *query_refs, k_ref, v_ref, dq_ref, query_scratch, key_scratch = refs
    keys, head_size = Stream(team, [k_ref, v_ref], key_scratch), k_ref.shape[-1]

    def work() -> None:
        q_buffer, d_out, *statistics = team.load_own(query_refs, query_scratch)
        # From registers, q leaves shared memory's bandwidth to the keys and values. With d_out too, they would spill.
        q = registers.load(q_buffer, registers.MATRIX)
        logsumexp, delta = (registers.load(ref, registers.PER_ROW) for ref in statistics)

        def step(number: Array, visit: Visit, dq: Array) -> Array:
            k, v = keys.wait(number)
            products, d_weights = registers.products((q, transposed(k)), (d_out, transposed(v)))
            products = registers.mask_empty_slots(products, 1, visit.size)
            weights = jnp.exp2(products * base_two_scale(head_size) - along(0, logsumexp, products))
            (dq,) = registers.add_products((dq, weights * (d_weights - along(0, delta, products)), k))
            keys.release(number)
            return dq

        team.store_own((team.walk([keys], step, filled(q.shape, 0)) * head_size**-0.5, q_buffer, dq_ref))

    team.run([keys], work)


def sparse_key_gradients(dq_sums: Any, team: Team, k_ref: Any, v_ref: Any, sizes: Any, *refs: Any) -> None:
    """Works on transposed pairs, keys down and queries across, so that no matmul needs a transposed register tile."""
    query_refs, (dk_ref, dv_ref, key_scratch, query_scratch, *staging) = refs[:4], refs[4:]
    queries, head_size = Stream(team, query_refs, query_scratch), k_ref.shape[-1]

    def work() -> None:
        k, v = team.load_own([k_ref, v_ref], key_scratch)
        size = sizes[team.sample, jnp.minimum(team.part, sizes.shape[1] - 1)]

        def step(number: Array, visit: Visit, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            q, d_out, *statistics = queries.wait(number)
            products, d_weights = registers.products((k, transposed(q)), (v, transposed(d_out)))
            products = registers.mask_empty_slots(products, 0, size)
            logsumexp, delta = (along(1, registers.load(ref, registers.PER_COLUMN), products) for ref in statistics)
            weights = jnp.exp2(products * base_two_scale(head_size) - logsumexp)
            d_logits = (weights * (d_weights - delta)).astype(q.dtype)
            if dq_sums is not None:
                staging[0][0] = d_logits
            dk, dv = registers.add_products((sums[0], d_logits, q), (sums[1], weights, d_out))
            plgpu.commit_smem()  # orders the reads of the statistics before the copy that overwrites them
            queries.release(number)
            if dq_sums is not None:
                (share,) = registers.products((transposed(staging[0].at[0]), k))
                plgpu.atomic_add(team.rows_of(dq_sums, visit.part * ROWS), share)
            return dk, dv

        dk, dv = team.walk([queries], step, (filled(k.shape, 0), filled(v.shape, 0)))
        team.store_own((dk * head_size**-0.5, k, dk_ref), (dv, v, dv_ref))

    team.run([queries], work)
