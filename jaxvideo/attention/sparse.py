"""The two branches of video sparse attention, on one device and in packed token order."""

import einops
import jax
import jax.numpy as jnp
from jax import Array

from jaxvideo.attention.arrays import contract
from jaxvideo.attention.choice import attention
from jaxvideo.attention.kernels import Selection
from jaxvideo.attention.remat import saved
from jaxvideo.attention.tiling import Tiling


def sparse_branches(
    backend: str, tiling: Tiling, capacity: int, kept: Array, q: Array, k: Array, v: Array
) -> tuple[Array, Array]:
    """The fine output [B, tokens, heads, D] and the coarse output [B, tiles, heads, D]."""
    q, k, v = (tiling.to_slots(x) for x in (q, k, v))
    q_mean, k_mean, v_mean = (_tile_means(x, tiling) for x in (q, k, v))
    scores = contract("bhid,bhjd->bhij", q_mean, k_mean) * q.shape[-1] ** -0.5
    coarse = contract("bhij,bhjd->bihd", jax.nn.softmax(scores).astype(v.dtype), v_mean)

    _, best = jax.lax.top_k(jax.lax.stop_gradient(scores), capacity)
    fine = attention(backend, q, k, v, Selection.of(saved(best), kept, tiling.sizes))
    return tiling.from_slots(fine), coarse.astype(v.dtype)


def _tile_means(x: Array, tiling: Tiling) -> Array:
    sums = einops.reduce(x.astype(jnp.float32), "b (tiles slots) h d -> b h tiles d", "sum", tiles=tiling.count)
    return (sums / jnp.asarray(tiling.sizes)[:, None]).astype(x.dtype)
