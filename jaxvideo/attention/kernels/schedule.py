"""Which partners each block of a GPU kernel visits, worked out in XLA beforehand.

Tiles are cut into parts, so that one kernel serves every tile size, and parts that hold only padding are left out. A
block has one member or, on Hopper, two warpgroups, each with a part of `ROWS` tokens. It visits what either picked.
"""

from typing import NamedTuple

import einops
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int32

from jaxvideo.attention.arrays import pad_to_multiple
from jaxvideo.attention.kernels import Selection

ROWS = 64
"""Of one member's matmul."""

_SIZE_SHIFT, _PART_SHIFT = 2, 10


class Schedule(NamedTuple):
    visits: Int32[Array, "batch heads blocks most"]
    counts: Int32[Array, "batch heads blocks"]


class Visit(NamedTuple):
    """Stored as one integer, so that a step waits for one load."""

    part: Array
    size: Array
    members: Array
    """A bit for each that picked this part."""

    def packed(self) -> Array:
        return self.part << _PART_SHIFT | self.size << _SIZE_SHIFT | self.members

    @classmethod
    def unpacked(cls, code: Array) -> "Visit":
        return cls(code >> _PART_SHIFT, (code & (2**_PART_SHIFT - 1)) >> _SIZE_SHIFT, code & (2**_SIZE_SHIFT - 1))


def keys_of_queries(selection: Selection, volume: int, members: int = 1, width: int = ROWS) -> Schedule:
    """For blocks of queries, the parts of `width` keys that they see."""
    indices, kept, key_sizes, query_sizes = selection
    if members == 1 and volume == ROWS:  # the selection is already such a list
        return Schedule(Visit(indices, jax.vmap(jnp.take)(key_sizes, indices), jnp.int32(1)).packed(), kept)
    most = indices.shape[-1] * (volume // width) * (members if volume == ROWS else 1)
    visits, counts = _listed(_picked(selection), query_sizes, key_sizes, volume, members, width)
    return Schedule(visits[..., :most], counts)


def queries_of_keys(selection: Selection, volume: int, members: int = 1) -> Schedule:
    """For blocks of keys, the parts of queries that see them."""
    return _listed(_picked(selection).mT, selection.key_sizes, selection.query_sizes, volume, members, ROWS)


def part_sizes(sizes: Array, volume: int, width: int = ROWS) -> Array:
    """From real tokens in each tile to those in each part, for every sample."""
    return jax.lax.collapse(jnp.clip(sizes[..., None] - jnp.arange(0, volume, width, dtype=jnp.int32), 0, width), 1)


def _picked(selection: Selection) -> Array:
    indices = selection.indices
    none = jnp.zeros((*indices.shape[:-1], selection.key_tiles), bool)
    return _placed(none, jnp.where(selection.is_kept, indices, -1), jnp.ones(indices.shape, bool))


def _listed(paired: Array, own_sizes: Array, partner_sizes: Array, volume: int, members: int, width: int) -> Schedule:
    """From a mask of [own tiles, partner tiles]. Lists ascend, so blocks that run together read the same parts."""
    own = part_sizes(own_sizes, volume)[:, None, :, None]
    partners = part_sizes(partner_sizes, volume, width)[:, None, None]
    paired = einops.repeat(paired, "b h i j -> b h (i own) (j partner)", own=volume // ROWS, partner=volume // width)
    paired = pad_to_multiple(paired & (own > 0) & (partners > 0), 2, members)
    bits = sum(paired[:, :, member::members].astype(jnp.int32) << member for member in range(members))
    visits = Visit(jnp.arange(partners.shape[-1], dtype=jnp.int32), partners, jnp.asarray(bits))
    ends = jnp.cumsum(visits.members > 0, axis=-1, dtype=jnp.int32)
    return Schedule(_placed(jnp.zeros_like(ends), jnp.where(bits, ends - 1, -1), visits.packed()), ends[..., -1])


@jax.vmap
@jax.vmap
@jax.vmap
def _placed(row: Array, places: Array, values: Array) -> Array:
    """A place of -1 drops its value."""
    return row.at[places].set(values, mode="drop", wrap_negative_indices=False)
