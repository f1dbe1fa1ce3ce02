"""Dense attention, a chunk of heads, queries and keys at a time."""

import math

import einops
import jax.numpy as jnp
from jax import Array

from jaxvideo.attention.kernels import Kernel, attend
from jaxvideo.attention.kernels.xla import chunks


def dense_attention(q: Array, k: Array, v: Array, last_key_repeats: int = 1, key_counts: Array | None = None) -> Array:
    """Either the last key stands for several equal ones, or each sample's keys end at its count."""
    bias = None if key_counts is None else jnp.where(jnp.arange(k.shape[1]) < key_counts[:, None], 0.0, -math.inf)
    if last_key_repeats > 1:
        bias = jnp.zeros(k.shape[:2], jnp.float32).at[:, -1].set(math.log(last_key_repeats))
    return attend(Kernel(_forward, _backward), q, k, v, bias)


class _Chunking:
    """Cuts [B, tokens, heads, ...] into [head chunks, token chunks, heads, tokens, ...] and back."""

    def __init__(self, q: Array, k: Array) -> None:
        self.batch, self.queries, self.heads, _ = q.shape
        self.keys = k.shape[1]
        query_limit, key_limit, logit_limit = chunks.limits()
        self.key_size = chunks.even_chunk(self.keys, key_limit)
        self.query_size = chunks.even_chunk(self.queries, query_limit * key_limit // self.key_size)
        self.group = chunks.even_chunk(self.batch * self.heads, logit_limit // (self.query_size * self.key_size))

    def split(self, x: Array, size: int, padding: float = 0) -> Array:
        x = chunks.split(einops.rearrange(x, "b l h ... -> (b h) l ..."), 1, size, padding)
        return chunks.split(x, 1, self.group)

    def join(self, x: Array, length: int) -> Array:
        x = chunks.join(chunks.join(x, 1, self.batch * self.heads), 1, length)
        return einops.rearrange(x, "(b h) l ... -> b l h ...", b=self.batch)

    def split_bias(self, bias: Array | None) -> Array | None:
        """The [B, keys] bias, cut as the keys are, with the padding masked."""
        if bias is None and self.keys % self.key_size == 0:
            return None
        per_head = jnp.broadcast_to(0.0 if bias is None else bias[..., None], (self.batch, self.keys, self.heads))
        return self.split(per_head, self.key_size, -math.inf)


def _forward(q: Array, k: Array, v: Array, bias: Array | None) -> tuple[Array, Array]:
    cut = _Chunking(q, k)
    bias = cut.split_bias(bias)

    def some_heads(q: Array, k: Array, v: Array, bias: Array | None) -> tuple[Array, Array]:
        def key_chunk(index: Array) -> chunks.KeyChunk:
            return k[index], v[index], None if bias is None else bias[index]

        return chunks.each(lambda q: chunks.attend_to_chunks(q, len(k), key_chunk), q)

    q, k, v = cut.split(q, cut.query_size), cut.split(k, cut.key_size), cut.split(v, cut.key_size)
    out, logsumexp = chunks.each(some_heads, q, k, v, bias)
    return cut.join(out, cut.queries), cut.join(logsumexp, cut.queries).swapaxes(1, 2)


def _backward(
    q: Array, k: Array, v: Array, bias: Array | None, logsumexp: Array, delta: Array, d_out: Array
) -> tuple[Array, Array, Array]:
    cut = _Chunking(q, k)
    bias = cut.split_bias(bias)

    def some_heads(queries: list[Array], k: Array, v: Array, bias: Array | None) -> list[Array]:
        def some_keys(dq: Array, keys: chunks.KeyChunk) -> tuple[Array, tuple[Array, Array]]:
            def some_queries(sums: tuple[Array, Array], chunk: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
                q, logsumexp, delta, d_out, dq_sum = chunk
                dq, dk, dv = chunks.chunk_gradients(q, logsumexp, delta, d_out, keys)
                return (sums[0] + dk, sums[1] + dv), dq_sum + dq

            zeros = jnp.zeros(keys[0].shape, jnp.float32)
            dk_dv, dq = chunks.scan(some_queries, (zeros, zeros), (*queries, dq))
            return dq, dk_dv

        dq, (dk, dv) = chunks.scan(some_keys, jnp.zeros(queries[0].shape, jnp.float32), (k, v, bias))
        return [gradient.astype(q.dtype) for gradient in (dq, dk, dv)]

    queries = [cut.split(x, cut.query_size) for x in (q, logsumexp.swapaxes(1, 2), delta.swapaxes(1, 2), d_out)]
    dq, dk, dv = chunks.each(some_heads, queries, cut.split(k, cut.key_size), cut.split(v, cut.key_size), bias)
    return cut.join(dq, cut.queries), cut.join(dk, cut.keys), cut.join(dv, cut.keys)
