"""The static description of one device's attention call, by which kernels are checked, timed and chosen."""

from typing import NamedTuple

from jax import Array

from jaxvideo.attention.kernels import Selection

Keys = Selection | Array | None
"""Which keys count: a sparse call's selection, each sample's number of leading keys, or all of them."""


class Tiles(NamedTuple):
    volume: int
    """Slots in each."""
    capacity: int
    """The most key tiles that a query tile sees."""


class Call(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int
    head_size: int
    dtype: str
    tiles: Tiles | None = None
    """None for dense attention."""
    last_key_repeats: int = 1
    has_key_counts: bool = False
    gradients: bool = True

    @classmethod
    def of(cls, q: Array, k: Array, keys: Keys, last_key_repeats: int, gradients: bool) -> "Call":
        batch, queries, heads, head_size = q.shape
        tiles = Tiles(keys.volume(q), keys.indices.shape[-1]) if isinstance(keys, Selection) else None
        counted = keys is not None and tiles is None
        return cls(
            batch, queries, k.shape[1], heads, head_size, str(q.dtype), tiles, last_key_repeats, counted, gradients
        )

    @property
    def kind(self) -> str:
        return "sparse" if self.tiles else "dense"

    def __str__(self) -> str:
        """Checkpoints record their kernels under this text."""
        parts = [f"{self.kind} {self.dtype} {self.batch} x {self.queries} x {self.heads} x {self.head_size}"]
        parts.append(f"{'up to ' if self.has_key_counts else ''}{self.keys} keys")
        if self.tiles:
            parts.append(f"{self.tiles.capacity} tiles of {self.tiles.volume}")
        if self.last_key_repeats > 1:
            parts.append(f"the last {self.last_key_repeats} times")
        return ", ".join([*parts, "both passes" if self.gradients else "forward"])
