"""Values in a warpgroup's registers: their layouts, and the matmuls that make them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

MATRIX = plgpu.Layout.WGMMA
PER_ROW = MATRIX.reduce(1)
PER_COLUMN = MATRIX.reduce(0)


def load(ref: Any, layout: Any) -> Array:
    return plgpu.load(ref, layout=layout)  # pyrefly: ignore[missing-argument]  # JAX 0.10 had another signature


def filled(shape: tuple[int, ...], value: float) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), MATRIX if len(shape) == 2 else PER_ROW)


def along(axis: int, vector: Array, like: Any) -> Array:
    """Broadcast a value per row (axis 0) or per column (axis 1)."""
    return jax.lax.broadcast_in_dim(vector, like.shape, [axis])


def transposed(ref: Any) -> Any:
    return ref.transpose((1, 0))


def products(*operands: tuple[Any, Any]) -> list[Array]:
    """`a @ b` for each (a, b), all issued before any is awaited."""

    def issue(*accumulators: Any) -> list[Array]:
        for accumulator, (a, b) in zip(accumulators, operands, strict=True):
            plgpu.wgmma(accumulator, a, b)
        return [accumulator[...] for accumulator in accumulators]

    return pl.run_scoped(issue, *[plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32) for a, b in operands])


def add_products(*operands: tuple[Array, Array, Any]) -> Any:
    """`total + a @ b` for each (total, a, b), issued together and finished on return."""
    factors = [(a.astype(b.dtype), b) for _, a, b in operands]

    def issue(accumulators: Sequence) -> None:
        for accumulator, (a, b) in zip(accumulators, factors, strict=True):
            plgpu.wgmma(accumulator, a, b)

    return pl.run_state(issue)([plgpu.ACC.init(total) for total, _, _ in operands])


def mask_empty_slots(logits: Array, key_axis: int, size: Array) -> Array:
    """Hide a ragged part's padding. Full ones skip the work."""

    def mask(logits: Array) -> Array:
        slot = plgpu.broadcasted_iota(jnp.int32, logits.shape, key_axis, layout=MATRIX)
        return jnp.where(slot < size, logits, -jnp.inf)

    return jax.lax.cond(size < logits.shape[key_axis], mask, lambda logits: logits, logits)
