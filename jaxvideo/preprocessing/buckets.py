"""The few frame sizes and lengths that clips are fitted to. Training compiles once for each pair in use."""

import math
from dataclasses import dataclass

from jaxvideo.models.geometry import LatentGeometry

_ASPECTS = (16 / 9, 4 / 3, 1, 3 / 4, 9 / 16)
_LENGTH_FRACTIONS = (1, 3 / 4, 1 / 2, 1 / 4, 1 / 8)
_SAME_ASPECT = math.log(1.1)


@dataclass(frozen=True)
class Buckets:
    sizes: tuple[tuple[int, int], ...]
    """(height, width) pairs."""
    lengths: tuple[int, ...]
    legacy: bool
    """Whether clips are read and cut by the rules of a version 1 dataset."""

    @classmethod
    def around(
        cls, geometry: LatentGeometry, num_frames: int, height: int, width: int, *, one_size: bool, legacy: bool = False
    ) -> "Buckets":
        """This size and, unless `one_size`, other aspects of about its area; this length and some shorter ones."""
        sizes, step = [(height, width)], geometry.size_multiple
        for aspect in () if one_size else (height / width, *_ASPECTS):
            sides = math.sqrt(height * width / aspect), math.sqrt(height * width * aspect)
            rows, columns = (max(1, round(side / step)) * step for side in sides)
            if all(_aspect_gap(size, rows, columns) > _SAME_ASPECT for size in sizes):
                sizes.append((rows, columns))
        strides = (num_frames - 1) // geometry.frame_stride
        # One stride is always there, so that a clip that can move is never cut to a still.
        counts = {0, min(1, strides), *(int(strides * fraction) for fraction in _LENGTH_FRACTIONS)}
        if not legacy:  # a clip of whole seconds is one frame short of the longest length
            counts.add(max(0, strides - 1))
        return cls(tuple(sizes), tuple(1 + count * geometry.frame_stride for count in sorted(counts)), legacy)

    def nearest_size(self, height: int, width: int) -> tuple[int, int]:
        return min(self.sizes, key=lambda size: _aspect_gap(size, height, width))

    def longest_within(self, frames: int) -> int:
        return max(length for length in self.lengths if length <= frames)


def _aspect_gap(size: tuple[int, int], height: int, width: int) -> float:
    return abs(math.log(size[1] * height / (size[0] * width)))
