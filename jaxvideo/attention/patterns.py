"""Which keys each query sees, and the token order that suits it."""

import abc
import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxvideo.attention.arrays import pad_to_multiple
from jaxvideo.attention.backends import require_known
from jaxvideo.attention.calls import Call, Tiles
from jaxvideo.attention.tiling import Box, Tiling
from jaxvideo.errors import InputError
from jaxvideo.sharding import axis_size

_RUNGS = 4


@dataclasses.dataclass(frozen=True)
class Pattern(abc.ABC):
    """Self-attention over a (T, H, W) token grid. A pytree: build it on the host and pass it to jitted functions."""

    grid: Box = dataclasses.field(metadata={"static": True})
    backend: str = dataclasses.field(metadata={"static": True})
    is_sparse: ClassVar[bool]

    @property
    def tokens(self) -> int:
        return math.prod(self.grid)

    @property
    def frame_positions(self) -> np.ndarray:
        """Where each frame of the grid lies in time."""
        return np.arange(self.grid[0])

    @property
    @abc.abstractmethod
    def keys_per_query(self) -> float:
        """Real keys that a query sees on average, for counting FLOPs outside `jit`."""

    def call(self, rows: int, heads: int, head_size: int, dtype: DTypeLike) -> Call:
        """The largest call that a device of the current mesh makes in training, with `rows` samples on it."""
        own_heads = math.ceil(heads / axis_size("sequence"))
        return Call(rows, self.tokens, self.tokens, own_heads, head_size, str(jnp.dtype(dtype)))

    def arrange(self, x: Array) -> Array:
        """[B, tokens, ...] from raster order to this pattern's, with zeros added to split evenly over `sequence`."""
        return pad_to_multiple(x, 1, axis_size("sequence"))

    def restore(self, x: Array) -> Array:
        """Undo `arrange`."""
        return x[:, : self.tokens]

    def per_token(self, values: Array) -> Array:
        """[B, frames, ...] to each token's own, in this pattern's order. One value for all frames stays as it is."""
        if values.shape[1] == 1:
            return values
        frame_of_token = jnp.arange(self.tokens) // (self.tokens // self.grid[0])
        return values[:, self.arrange(frame_of_token[None])[0]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DensePattern(Pattern):
    is_sparse: ClassVar[bool] = False

    @property
    def keys_per_query(self) -> float:
        return float(self.tokens)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SparsePattern(Pattern):
    """Each tile of queries sees `kept` tiles of keys. `kept` is traced, so only a new `capacity` compiles again."""

    tile: Box = dataclasses.field(metadata={"static": True})
    capacity: int = dataclasses.field(metadata={"static": True})
    kept: Any
    is_sparse: ClassVar[bool] = True

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.grid, self.tile)

    @property
    def keys_per_query(self) -> float:
        return int(self.kept) * self.tokens / self.tiling.count

    def call(self, rows: int, heads: int, head_size: int, dtype: DTypeLike) -> Call:
        slots, tiles = self.tiling.count * self.tiling.volume, Tiles(self.tiling.volume, self.capacity)
        return super().call(rows, heads, head_size, dtype)._replace(queries=slots, keys=slots, tiles=tiles)

    def arrange(self, x: Array) -> Array:
        return super().arrange(self.tiling.pack(x))

    def restore(self, x: Array) -> Array:
        return self.tiling.unpack(super().restore(x))


def dense_pattern(grid: Sequence[int], backend: str = "auto") -> DensePattern:
    """Every token sees every token."""
    require_known(backend, "dense")
    return DensePattern(_box("grid", grid), backend)


def sparse_pattern(
    grid: Sequence[int],
    tile: Sequence[int],
    sparsity: float,
    *,
    final_sparsity: float | None = None,
    backend: str = "auto",
) -> SparsePattern:
    """Video sparse attention. Give `final_sparsity` on a rising ramp, which then compiles at most four times."""
    require_known(backend, "sparse")
    tiling = Tiling(_box("grid", grid), _box("tile", tile))
    kept = capacity = _kept_tiles(sparsity, tiling.count)
    if final_sparsity is not None:
        ladder = np.geomspace(_kept_tiles(final_sparsity, tiling.count), tiling.count, _RUNGS)
        capacity = min(round(rung) for rung in ladder.tolist() if round(rung) >= kept)
    return SparsePattern(tiling.grid, backend, tiling.tile, capacity, np.int32(kept))


def _kept_tiles(sparsity: float, count: int) -> int:
    if not isinstance(sparsity, numbers.Real) or not 0 <= sparsity <= 1:
        raise InputError(f"sparsity must be a Python number from 0 to 1, such as 0.8, but is {sparsity!r}.")
    # No tolerance, as in FastVideo: 0.7 of 10 tiles keeps 4, and its checkpoints were trained that way.
    return max(1, math.ceil((1 - float(sparsity)) * count))


def _box(name: str, sides: Sequence[int]) -> Box:
    if np.shape(sides) != (3,) or not all(isinstance(side, numbers.Integral) and side > 0 for side in sides):
        raise InputError(f"{name} must be three positive integers (frames, height, width), but is {sides!r}.")
    frames, height, width = map(int, sides)
    return frames, height, width
