"""Dense attention on NVIDIA GPUs, through cuDNN's fused kernels."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxvideo.attention.arrays import pad_to_multiple, repeat_last_token


def dense_attention(q: Array, k: Array, v: Array, last_key_repeats: int = 1, key_counts: Array | None = None) -> Array:
    # cuDNN's bias needs a query axis and would round log(repeats) to 16 bits. Copies of the key are exact.
    k, v = (repeat_last_token(x, last_key_repeats) for x in (k, v))
    queries, keys = q.shape[1], k.shape[1]
    if key_counts is not None:  # cuDNN does not promise zeros as the gradients of padding
        k, v = (jnp.where(jnp.arange(keys)[:, None, None] < key_counts[:, None, None, None], x, 0) for x in (k, v))
    elif keys % 2:
        key_counts = jnp.full(len(q), keys, jnp.int32)
    q, k, v = (pad_to_multiple(x, 1, 2) for x in (q, k, v))  # the backward pass refuses odd lengths
    return jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=key_counts, implementation="cudnn")[:, :queries]
