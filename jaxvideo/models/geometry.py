"""How pixels map to latents and latents to tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxvideo.errors import InputError

_MOST_FRAMES, _LONGEST_SIDE = 2**20, 2**13


def check_limits(num_frames: int | None, height: int | None, width: int | None) -> None:
    if (num_frames or 0) > _MOST_FRAMES:
        raise InputError(f"num_frames {num_frames} is over the limit of {_MOST_FRAMES:,}. Use fewer.")
    for name, side in (("height", height), ("width", width)):
        if (side or 0) > _LONGEST_SIDE:
            raise InputError(f"{name} {side} is over the limit. Use {_LONGEST_SIDE} or less.")


@dataclass(frozen=True)
class LatentGeometry:
    channels: int
    frame_stride: int
    """Pixel frames per latent frame. The first pixel frame has a latent frame to itself."""
    pixel_stride: int
    patch: tuple[int, int, int]

    @property
    def size_multiple(self) -> int:
        """Heights and widths must be multiples of this."""
        return self.pixel_stride * max(self.patch[1:])

    def check(self, num_frames: int | None, height: int | None, width: int | None) -> None:
        """Refuse a size that the model cannot take, naming the nearest that it can."""
        check_limits(num_frames, height, width)
        for name, value, stride, smallest in (
            ("num_frames", num_frames, self.frame_stride, 1),
            ("height", height, self.size_multiple, self.size_multiple),
            ("width", width, self.size_multiple, self.size_multiple),
        ):
            if value is not None and (value < smallest or (value - smallest) % stride):
                below = value - (value - smallest) % stride
                nearest = f"{below} or {below + stride}" if value > smallest else f"{smallest} or more"
                raise InputError(f"{name} {value} does not fit this model. Use {nearest}.")

    def latent_shape(self, num_frames: int, height: int, width: int) -> tuple[int, int, int, int]:
        """[C, T, H, W] for a clip of this size."""
        self.check(num_frames, height, width)
        frames = (num_frames - 1) // self.frame_stride + 1
        return self.channels, frames, height // self.pixel_stride, width // self.pixel_stride

    def clip_size(self, latent_shape: Sequence[int]) -> tuple[int, int, int]:
        """(frames, height, width) of the clip behind latents of shape [..., T, H, W]."""
        frames, height, width = latent_shape[-3:]
        return (frames - 1) * self.frame_stride + 1, height * self.pixel_stride, width * self.pixel_stride

    def token_grid(self, latent_shape: Sequence[int]) -> tuple[int, int, int]:
        frames, height, width = latent_shape[-3:]
        return frames // self.patch[0], height // self.patch[1], width // self.patch[2]
