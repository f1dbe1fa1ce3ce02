"""Dense attention on TPU, through JAX's splash attention."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from jaxvideo.attention.arrays import pad_to_multiple, repeat_last_token
from jaxvideo.attention.remat import RESIDUAL

_LANES = 128
_LARGEST_BLOCK = 1024
_LARGEST_COMPUTE_BLOCK = 512


def dense_attention(
    q: Array, k: Array, v: Array, last_key_repeats: int = 1, key_counts: Array | None = None, *, interpret: bool = False
) -> Array:
    k, v = (repeat_last_token(x, last_key_repeats) for x in (k, v))  # splash takes no bias
    (_, queries, heads, head_size), keys = q.shape, k.shape[1]
    query_block, key_block = _block(queries), _block(keys)
    q = (q.astype(jnp.float32) * head_size**-0.5).astype(q.dtype)  # nor a scale
    q = pad_to_multiple(q, 1, query_block).swapaxes(1, 2)
    k, v = (pad_to_multiple(x, 1, key_block).swapaxes(1, 2) for x in (k, v))

    segments = None
    if keys % key_block or key_counts is not None:
        is_padding = jnp.arange(k.shape[2]) >= (jnp.full(len(q), keys) if key_counts is None else key_counts)[:, None]
        segments = splash.SegmentIds(jnp.zeros((len(q), q.shape[2]), jnp.int32), is_padding.astype(jnp.int32))
    compute_block = min(key_block, _LARGEST_COMPUTE_BLOCK)
    # The fused backward pass is left off: it keeps a copy of q's gradient for every block of keys.
    blocks = splash.BlockSizes(
        block_q=query_block,
        block_kv=key_block,
        block_kv_compute=compute_block,
        block_q_dkv=query_block,
        block_kv_dkv=key_block,
        block_kv_dkv_compute=compute_block,
        block_q_dq=query_block,
        block_kv_dq=compute_block,
    )
    mask = splash.MultiHeadMask([splash.FullMask((q.shape[2], k.shape[2]))] * heads)
    kernel = splash.make_splash_mha_single_device(
        mask, block_sizes=blocks, residual_checkpoint_name=RESIDUAL, interpret=interpret
    )
    out = jax.vmap(lambda *sample: jnp.asarray(kernel(*sample)))(q, k, v, segments)
    return out.swapaxes(1, 2)[:, :queries]


def _block(length: int) -> int:
    return min(max(2 ** math.ceil(math.log2(length)), _LANES), _LARGEST_BLOCK)
