"""The contract between attention and its kernels."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from jaxvideo.attention.remat import saved

TILE_VOLUMES = (64, 128, 256)
"""The tokens in a tile that the Pallas kernels cover."""
NO_PEAK = -1e30
"""Where an online softmax's running maximum starts. It is finite, so that a step with only padding gives no NaN."""


class Kernel(NamedTuple):
    """Both passes of an attention over [B, tokens, heads, D]; `keys` says which keys count.

    `forward(q, k, v, keys)` returns the output and a float32 logsumexp [B, heads, tokens], in any base it likes.
    `backward(q, k, v, keys, logsumexp, delta, d_out)` returns the gradients of q, k and v, where `delta` is the
    float32 [B, heads, tokens] dot product of the output and its cotangent.
    """

    forward: Callable[..., tuple[Array, Array]]
    backward: Callable[..., tuple[Array, Array, Array]]


class Selection(NamedTuple):
    """The `keys` of a sparse kernel: each query tile sees the first `kept` key tiles of its row, up to their sizes.

    There may be more query tiles than key tiles, or fewer. The slots past a tile's size are padding, and a tile may be
    all padding. A padding query may get any finite output, and its cotangent must be zero. A real one must see a key.
    """

    indices: Int32[Array, "batch heads query_tiles capacity"]
    kept: Int32[Array, "batch heads query_tiles"]
    key_sizes: Int32[Array, "batch key_tiles"]
    query_sizes: Int32[Array, "batch query_tiles"]

    @classmethod
    def of(cls, indices: Any, kept: Any, key_sizes: Any, query_sizes: Any = None) -> "Selection":
        """Broadcasts what all rows or samples share. By default the queries' tiles are the keys'."""
        indices, kept = jnp.asarray(indices, jnp.int32), jnp.asarray(kept, jnp.int32)
        sizes = (jnp.asarray(x, jnp.int32) for x in (key_sizes, key_sizes if query_sizes is None else query_sizes))
        per_sample = (jnp.broadcast_to(x, (len(indices), x.shape[-1])) for x in sizes)
        return cls(indices, jnp.broadcast_to(kept, indices.shape[:-1]), *per_sample)

    @property
    def key_tiles(self) -> int:
        return self.key_sizes.shape[-1]

    @property
    def is_kept(self) -> Bool[Array, "batch heads query_tiles capacity"]:
        return jnp.arange(self.indices.shape[-1]) < self.kept[..., None]

    def volume(self, q: Array) -> int:
        """Slots in a tile."""
        return q.shape[1] // self.indices.shape[2]


def matmul(a: Array, b: Array, transpose_b: bool = False) -> Array:
    """Inside a Pallas kernel: a product in the dtype of `b`, summed in float32."""
    dimensions = (((1,), (int(transpose_b),)), ((), ()))
    return jax.lax.dot_general(a.astype(b.dtype), b, dimensions, preferred_element_type=jnp.float32)


def base_two_scale(head_size: int) -> float:
    """Turns q.k into a logit for `exp2`."""
    return math.log2(math.e) / math.sqrt(head_size)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend(kernel: Kernel, q: Array, k: Array, v: Array, keys: Any) -> Array:
    """Run a kernel differentiably. The backward pass rebuilds the weights from the logsumexp."""
    return kernel.forward(q, k, v, keys)[0]


def _attend_forward(kernel: Kernel, q: Array, k: Array, v: Array, keys: Any) -> tuple[Array, tuple]:
    # Without the barrier, XLA copies the kernel into the fusion that stacks a scan's residuals, and it runs twice.
    out, logsumexp = saved(jax.lax.optimization_barrier(kernel.forward(q, k, v, keys)))
    return out, (q, k, v, keys, logsumexp, out)


def _attend_backward(kernel: Kernel, residuals: tuple, d_out: Array) -> tuple:
    *inputs, out = residuals
    delta = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1).swapaxes(1, 2)
    return *kernel.backward(*inputs, delta, d_out), None


attend.defvjp(_attend_forward, _attend_backward)
