"""Block-causal attention, over a whole clip at once or a block at a time against a cache. Neither uses a mask."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxvideo.attention import parallel
from jaxvideo.attention.arrays import pad_to_multiple
from jaxvideo.attention.calls import Call
from jaxvideo.attention.choice import attention
from jaxvideo.attention.patterns import Pattern
from jaxvideo.sharding import BATCH_AXES, axis_size, constrain

_CACHE = PartitionSpec(None, BATCH_AXES, None, None, "sequence")


class View(NamedTuple):
    """What one block reads from a cache and writes to it. Every block of one size has the same shapes."""

    slots: Any
    """Of the earlier frames that it sees, then padding."""
    count: Any
    """How many of those are real."""
    offsets: Any
    """Their rotary positions, counted from the block's first frame."""
    own_slots: Any


@dataclasses.dataclass(frozen=True)
class Visibility:
    """The one rule of what a frame sees, in latent frames: its own block, the first `sinks`, and the latest others."""

    block: int
    window: int
    """All that a frame sees, its own block and the sinks included."""
    sinks: int = 0
    renumbered: bool = False
    """Whether the visible frames count as neighbours, whatever has dropped out between them."""

    def earlier(self, frames: range) -> list[int]:
        """The frames before a block that it sees."""
        sinks = min(self.sinks, frames.start)
        return [*range(sinks), *range(max(sinks, frames.stop - self.window + self.sinks), frames.start)]

    def blocks(self, frames: int, first: int | None = None) -> list[range]:
        """A clip in blocks. The last may be short."""
        starts = [0, *range(first or self.block, frames, self.block), frames]
        return list(itertools.starmap(range, itertools.pairwise(starts)))

    def rollout_blocks(self, frames: int) -> list[range]:
        """The same with any remainder joined to the first block."""
        return self.blocks(frames, first=self.block + frames % self.block)

    def views(self, blocks: Sequence[range], slots: int) -> Iterator[View]:
        """For a cache of `slots` frames: the window's, or the whole clip's. The oldest are written over."""
        most = min(self.window, blocks[-1].stop) - min(map(len, blocks))

        def slots_of(frames: Sequence[int]) -> np.ndarray:
            ring = max(1, slots - self.sinks)
            return np.array([f if f < self.sinks else self.sinks + (f - self.sinks) % ring for f in frames], np.int32)

        for frames in blocks:
            seen = self.earlier(frames)
            offsets = np.arange(-len(seen), 0) if self.renumbered else np.array(seen) - frames.start
            padded = (np.pad(values, (0, most - len(seen))).astype(np.int32) for values in (slots_of(seen), offsets))
            yield View(next(padded), np.int32(len(seen)), next(padded), slots_of(frames))


class Cache(NamedTuple):
    """Self-attention's keys, not yet rotated, and its values. Devices along `sequence` each hold some heads."""

    keys: Float[Array, "*layers batch frames tokens heads size"]
    values: Float[Array, "*layers batch frames tokens heads size"]

    @classmethod
    def empty(cls, shape: Sequence[int], dtype: DTypeLike) -> "Cache":
        zeros = pad_to_multiple(jnp.zeros(shape, dtype), 4, axis_size("sequence"))
        return constrain(cls(zeros, zeros), _CACHE)

    def committed(self, block: "Cache", view: View) -> "Cache":
        return constrain(jax.tree.map(lambda all, new: all.at[:, :, view.own_slots].set(new), self, block), _CACHE)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CausalPattern(Pattern):
    """With `beside_clean`, the grid is a clean clip and then its noisy copy, whose blocks see earlier clean ones."""

    visibility: Visibility = dataclasses.field(metadata={"static": True})
    beside_clean: bool = dataclasses.field(default=False, metadata={"static": True})
    is_sparse: ClassVar[bool] = False

    @property
    def frame_positions(self) -> np.ndarray:
        return np.arange(self.grid[0]) % self._frames

    @property
    def keys_per_query(self) -> float:
        return sum(len(own) * len(seen) for own, seen in self._sights()) * self.tokens / self.grid[0] ** 2

    def call(self, rows: int, heads: int, head_size: int, dtype: DTypeLike) -> Call:
        own, seen = max(self._sights(), key=lambda sight: len(sight[0]) * len(sight[1]))
        size = self.tokens // self.grid[0]
        return super().call(rows, heads, head_size, dtype)._replace(queries=len(own) * size, keys=len(seen) * size)

    def with_clean_clip(self) -> "CausalPattern":
        return dataclasses.replace(self, grid=(2 * self.grid[0], *self.grid[1:]), beside_clean=True)

    def attend(self, q: Array, k: Array, v: Array) -> Array:
        """On one device. Each block is one dense call on just the keys that it sees."""

        def take(x: Array, frames: Sequence[int]) -> Array:
            size = self.tokens // self.grid[0]
            runs = np.split(np.array(frames), np.flatnonzero(np.diff(frames) != 1) + 1)
            return jnp.concatenate([x[:, run[0] * size : (run[-1] + 1) * size] for run in runs], axis=1)

        calls = [(take(q, own), take(k, seen), take(v, seen)) for own, seen in self._sights()]
        return jnp.concatenate([attention(self.backend, *call) for call in calls], axis=1)

    @property
    def _frames(self) -> int:
        return self.grid[0] // (1 + self.beside_clean)

    def _sights(self) -> Iterator[tuple[list[int], list[int]]]:
        """The frames of each block, and all the frames that it sees."""
        for half in range(0, self.grid[0], self._frames):
            for frames in self.visibility.blocks(self._frames):
                own = [half + frame for frame in frames]
                yield own, self.visibility.earlier(frames) + own


def block_attention(
    q: Array, k: Array, v: Array, past: Cache, view: View, rotate: Callable[[Array, int], Array]
) -> tuple[Array, Cache]:
    """One layer's output for a block, and what a commit would add to its cache.

    `rotate` takes tokens and the place of their first, among the block's own followed by those of `view.slots`.
    """
    (batch, _, heads, _), frames, size = q.shape, len(view.own_slots), past.keys.shape[2]
    q, k, v = (parallel.by_heads(x[:, : frames * size]) for x in (q, k, v))
    past_keys, past_values = (jax.lax.collapse(kept[:, view.slots], 1, 3) for kept in past)
    keys = jnp.concatenate([rotate(k, 0), rotate(past_keys, frames * size)], axis=1)
    values = jnp.concatenate([v, past_values], axis=1)

    def local(q: Array, k: Array, v: Array, key_count: Array) -> Array:
        return attention("auto", q, k, v, jnp.full(len(q), key_count, jnp.int32))

    attend = parallel.per_device(local, batch, ["heads", "heads", "heads", "whole"], result="heads")
    attended = attend(rotate(q, 0), keys, values, (frames + view.count) * size)
    fresh = Cache(*(x.reshape(batch, frames, size, *x.shape[2:]) for x in (k, v)))
    return pad_to_multiple(attended[:, :, :heads], 1, axis_size("sequence")), fresh
