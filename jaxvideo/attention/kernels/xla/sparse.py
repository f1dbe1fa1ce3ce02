"""Block-sparse attention: each chunk of query tiles gathers the key tiles that it selected."""

from typing import NamedTuple

import einops
import jax
import jax.numpy as jnp
from jax import Array

from jaxvideo.attention.kernels import Kernel, Selection
from jaxvideo.attention.kernels.xla import chunks


class _Picks(NamedTuple):
    """Each is [chunks, steps, group, width]."""

    rows: Array
    """Of the keys and values, laid out by tile."""
    sizes: Array
    """Real keys in those tiles; 0 for a pick that is not kept."""


class _Gather:
    """Lays all heads' tiles along one axis, and hands out the key tiles for a chunk of query tiles in steps."""

    def __init__(self, q: Array, k: Array, v: Array, selection: Selection) -> None:
        self.batch, self.heads, tiles, capacity = selection.indices.shape
        self.volume, self.rows, head_size = selection.volume(q), self.batch * self.heads * tiles, q.shape[-1]
        self.k, self.v = self.by_tile(k), self.by_tile(v)

        _, key_limit, element_limit = chunks.limits()
        width = chunks.even_chunk(capacity, key_limit // self.volume)
        self.steps = 1 if width == capacity else (selection.kept.max() + width - 1) // width
        self.group = chunks.even_chunk(self.rows, element_limit // (width * self.volume * max(self.volume, head_size)))

        first_row = selection.key_tiles * jnp.arange(self.batch * self.heads, dtype=jnp.int32)
        rows = selection.indices + first_row.reshape(self.batch, self.heads, 1, 1)
        sizes = jnp.where(selection.is_kept, jax.vmap(jnp.take)(selection.key_sizes, selection.indices), 0)
        self.picks = _Picks(
            *(chunks.split(chunks.split(x.reshape(-1, capacity), 1, width), 1, self.group) for x in (rows, sizes))
        )

    def by_tile(self, x: Array) -> Array:
        return einops.rearrange(x, "b (n slots) h ... -> (b h n) slots ...", slots=self.volume)

    def by_token(self, x: Array) -> Array:
        return einops.rearrange(x, "(b h n) slots ... -> b (n slots) h ...", b=self.batch, h=self.heads)

    def split(self, x: Array) -> Array:
        return chunks.split(self.by_tile(x), 0, self.group)

    def join(self, x: Array) -> Array:
        return self.by_token(chunks.join(x, 0, self.rows))

    def key_chunk(self, picks: _Picks, step: Array) -> chunks.KeyChunk:
        bias = jnp.where(jnp.arange(self.volume) < picks.sizes[step][..., None], 0, -jnp.inf)
        k, v = (x.at[picks.rows[step]].get(mode="promise_in_bounds") for x in (self.k, self.v))
        k, v, bias = (einops.rearrange(x, "g width slots ... -> g (width slots) ...") for x in (k, v, bias))
        return k, v, bias


def _forward(q: Array, k: Array, v: Array, selection: Selection) -> tuple[Array, Array]:
    gather = _Gather(q, k, v, selection)

    def some_tiles(q: Array, picks: _Picks) -> tuple[Array, Array]:
        return chunks.attend_to_chunks(q, gather.steps, lambda step: gather.key_chunk(picks, step))

    out, logsumexp = chunks.each(some_tiles, gather.split(q), gather.picks)
    return gather.join(out), gather.join(logsumexp).swapaxes(1, 2)


def _backward(
    q: Array, k: Array, v: Array, selection: Selection, logsumexp: Array, delta: Array, d_out: Array
) -> tuple[Array, Array, Array]:
    gather = _Gather(q, k, v, selection)

    def add_tiles(total: Array, rows: Array, update: Array) -> Array:
        return total.at[rows].add(update.reshape(*rows.shape, *total.shape[1:]), mode="promise_in_bounds")

    def some_tiles(sums: tuple[Array, Array], chunk: tuple) -> tuple[tuple[Array, Array], Array]:
        q, logsumexp, delta, d_out, picks = chunk

        def some_keys(step: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            dq, dk, dv = chunks.chunk_gradients(q, logsumexp, delta, d_out, gather.key_chunk(picks, step))
            return sums[0] + dq, add_tiles(sums[1], picks.rows[step], dk), add_tiles(sums[2], picks.rows[step], dv)

        dq, dk, dv = chunks.repeat(gather.steps, some_keys, (jnp.zeros(q.shape, jnp.float32), *sums))
        return (dk, dv), dq.astype(q.dtype)

    queries = [gather.split(x) for x in (q, logsumexp.swapaxes(1, 2), delta.swapaxes(1, 2), d_out)]
    zeros = jnp.zeros(gather.k.shape, jnp.float32)
    (dk, dv), dq = chunks.scan(some_tiles, (zeros, zeros), (*queries, gather.picks))
    return gather.join(dq), gather.by_token(dk.astype(k.dtype)), gather.by_token(dv.astype(v.dtype))


SPARSE = Kernel(_forward, _backward)
