"""Attention within one chunk of [group, rows, D] arrays, and the loops that join chunks."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxvideo.attention.arrays import contract, pad_to_multiple
from jaxvideo.attention.devices import current_target
from jaxvideo.attention.kernels import NO_PEAK

KeyChunk = tuple[Array, Array, Array | None]
"""Keys, values, and a bias on each key's logit."""


class Limits(NamedTuple):
    """The most queries and keys of one head in a chunk, and the most elements in any of its temporaries."""

    queries: int
    keys: int
    elements: int


def limits() -> Limits:
    """A CPU wants chunks that stay in its cache. An accelerator wants few launches."""
    return Limits(512, 512, 2**21) if current_target().platform == "cpu" else Limits(2048, 4096, 2**26)


def even_chunk(length: int, limit: int) -> int:
    """The chunk size up to `limit` that covers `length` in the fewest chunks, with the least padding."""
    return math.ceil(length / math.ceil(length / max(limit, 1)))


def split(x: Array, axis: int, size: int, value: float = 0) -> Array:
    """Cut `axis` into chunks of `size`, stacked on a new leading axis."""
    x = pad_to_multiple(x, axis, size, value)
    return jnp.moveaxis(x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :]), axis, 0)


def join(x: Array, axis: int, length: int) -> Array:
    """Undo `split`."""
    x = jnp.moveaxis(x, 0, axis)
    return jax.lax.slice_in_dim(jax.lax.collapse(x, axis, axis + 2), 0, length, axis=axis)


def scan(step: Callable, carry: Any, chunks: Any) -> Any:
    """`jax.lax.scan`, with no loop around a single chunk."""
    if len(jax.tree.leaves(chunks)[0]) > 1:
        return jax.lax.scan(step, carry, chunks)
    carry, result = step(carry, jax.tree.map(lambda x: x[0], chunks))
    return carry, jax.tree.map(lambda x: x[None], result)


def each(function: Callable, *chunks: Any) -> Any:
    return scan(lambda _, chunk: (None, function(*chunk)), None, chunks)[1]


def repeat(count: Array | int, step: Callable, carry: Any) -> Any:
    """`jax.lax.fori_loop` from zero, with no loop around a single step."""
    return step(0, carry) if isinstance(count, int) and count == 1 else jax.lax.fori_loop(0, count, step, carry)


def attend_to_chunks(q: Array, count: Array | int, key_chunk: Callable[[Array], KeyChunk]) -> tuple[Array, Array]:
    """The output and logsumexp of `q` over `count` chunks of keys, by online softmax."""

    def step(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        weighted, total, old_peak = carry
        k, v, bias = key_chunk(index)
        logits = _logits(q, k, bias)
        peak = jnp.maximum(old_peak, logits.max(-1))
        weights, decay = jnp.exp(logits - peak[..., None]), jnp.exp(old_peak - peak)
        weighted = weighted * decay[..., None] + contract("gqk,gkd->gqd", weights.astype(v.dtype), v)
        return weighted, total * decay + weights.sum(-1), peak

    ones = jnp.ones(q.shape[:-1], jnp.float32)  # the first keys decay this total to zero, and no keys give no NaN
    weighted, total, peak = repeat(count, step, (jnp.zeros(q.shape, jnp.float32), ones, ones * NO_PEAK))
    return (weighted / total[..., None]).astype(q.dtype), peak + jnp.log(total)


def chunk_gradients(
    q: Array, logsumexp: Array, delta: Array, d_out: Array, keys: KeyChunk
) -> tuple[Array, Array, Array]:
    """What one chunk of queries and one of keys add to the float32 gradients of q, k and v."""
    k, v, bias = keys
    weights = jnp.exp(_logits(q, k, bias) - logsumexp[..., None])
    d_weights = contract("gqd,gkd->gqk", d_out, v)
    d_logits = (weights * (d_weights - delta[..., None]) * q.shape[-1] ** -0.5).astype(q.dtype)
    return (
        contract("gqk,gkd->gqd", d_logits, k),
        contract("gqk,gqd->gkd", d_logits, q),
        contract("gqk,gqd->gkd", weights.astype(v.dtype), d_out),
    )


def _logits(q: Array, k: Array, bias: Array | None) -> Array:
    logits = contract("gqd,gkd->gqk", q, k) * q.shape[-1] ** -0.5
    return logits if bias is None else logits + bias[..., None, :]
