"""The attention calls that models make. Arrays are [batch, tokens, heads, head size] throughout."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxvideo.attention import parallel
from jaxvideo.attention.arrays import pad_to_multiple
from jaxvideo.attention.causal import CausalPattern
from jaxvideo.attention.choice import attention
from jaxvideo.attention.patterns import Pattern, SparsePattern, sparse_pattern
from jaxvideo.attention.sparse import sparse_branches
from jaxvideo.errors import InputError
from jaxvideo.sharding import axis_size

Queries = Float[Array, "batch tokens heads size"]
Keys = Float[Array, "batch keys heads size"]


def self_attention(pattern: Pattern, q: Queries, k: Queries, v: Queries, gate: Queries | None = None) -> Queries:
    """Attention over the current mesh, in the order of `pattern.arrange`. Without a gate there is no coarse branch."""
    batch, _, heads, _ = q.shape

    def dense(*qkv: Array) -> Array:
        q, k, v = (parallel.split_heads(x, pattern.tokens) for x in qkv)
        is_causal = isinstance(pattern, CausalPattern)
        return parallel.split_tokens(
            pattern.attend(q, k, v) if is_causal else dense_attention(q, k, v, pattern.backend), heads
        )

    if not isinstance(pattern, SparsePattern):
        return parallel.per_device(dense, batch, ["tokens"] * 3)(q, k, v)
    tiling, capacity = pattern.tiling, pattern.capacity

    def sparse(kept: Array, qkv: Sequence[Array], gate: Array | None) -> Array:
        q, k, v = (parallel.split_heads(x, tiling.tokens) for x in qkv)
        fine, coarse = sparse_branches(pattern.backend, tiling, capacity, kept, q, k, v)
        fine = parallel.split_tokens(fine, heads)
        if gate is None:
            return fine
        # The coarse output has one row per tile, so it travels to the gate rather than the gate to it.
        coarse = tiling.spread(parallel.gather_heads(coarse, heads), *parallel.token_shard())
        return fine + gate.astype(fine.dtype) * coarse

    return parallel.per_device(sparse, batch, ["whole", "tokens", "tokens"])(pattern.kept, (q, k, v), gate)


def cross_attention(q: Queries, k: Keys, v: Keys, *, last_key_repeats: int = 1) -> Queries:
    """Attention from sharded tokens to a short context, whose last key stands for `last_key_repeats` equal ones."""

    def local(q: Array, k: Array, v: Array) -> Array:
        return attention("auto", q, k, v, last_key_repeats=last_key_repeats)

    padded = pad_to_multiple(q, 1, axis_size("sequence"))
    return parallel.per_device(local, len(q), ["tokens", "batch", "batch"])(padded, k, v)[:, : q.shape[1]]


def dense_attention(q: Queries, k: Keys, v: Keys, backend: str = "auto") -> Queries:
    """Softmax attention on one device, for any head size and dtype."""
    return attention(backend, q, k, v)


def video_sparse_attention(
    q: Queries,
    k: Queries,
    v: Queries,
    gate: Queries | None = None,
    *,
    grid: Sequence[int],
    sparsity: float,
    tile: Sequence[int] = (4, 4, 4),
    backend: str = "auto",
) -> Queries:
    """Video sparse attention (VSA) over a (T, H, W) grid, in raster order in and out.

    Each tile of queries attends to the `1 - sparsity` of the key tiles whose means match its own best. `gate` scales
    a second, coarse attention between the tile means; None leaves that out.
    """
    pattern = sparse_pattern(grid, tile, sparsity, backend=backend)
    if q.ndim != 4 or q.shape[1] != pattern.tokens or q.size == 0:
        raise InputError(
            f"q has shape {q.shape}, but grid {pattern.grid} needs [batch, {pattern.tokens}, heads, head size]."
        )
    if not jnp.issubdtype(q.dtype, jnp.floating):
        raise InputError(f"q has dtype {q.dtype}. Cast q, k and v to bfloat16 or float32.")
    for name, x in {"k": k, "v": v, "gate": gate}.items():
        if x is not None and (x.shape, x.dtype) != (q.shape, q.dtype):
            raise InputError(f"{name} is {x.dtype}{list(x.shape)}, but must match q, {q.dtype}{list(q.shape)}.")
    return _in_raster_order(pattern, q, k, v, gate)


@jax.jit
def _in_raster_order(pattern: Pattern, *arrays: Array | None) -> Array:
    return pattern.restore(self_attention(pattern, *jax.tree.map(pattern.arrange, arrays)))
