"""Reading stills as a viewer shows them."""

import io
import os
from collections.abc import Generator
from contextlib import contextmanager
from typing import IO

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from jaxvideo.errors import InputError

MAX_SIDE = 16384
MAX_ASPECT = 32
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF")
_MOVING_FORMATS = ("PNG", "WEBP", "GIF")  # the further frames of a TIFF or a JPEG are pages and previews
_UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)


@contextmanager
def open_still(file: str | os.PathLike[str] | IO[bytes], name: object) -> Generator[Image.Image | None]:
    """None if the file is not a still, whatever its suffix says."""
    with _naming(name):
        try:
            image = Image.open(file, formats=_FORMATS)
        except UnidentifiedImageError:
            image = None
        moves = image is not None and image.format in _MOVING_FORMATS and getattr(image, "is_animated", False)
    try:
        yield None if moves else image
    finally:
        if image is not None:
            image.close()


def shown_pixels(image: Image.Image, name: object) -> UInt8[np.ndarray, "h w 3"]:
    """Upright, in sRGB, and on white where it is transparent."""
    check_frame_size(name, *image.size)
    with _naming(name):
        image = ImageOps.exif_transpose(image)
        profile = image.info.get("icc_profile")
        if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these at 255
            white = 1 if image.mode == "F" else 2**16 - 1
            image = Image.fromarray(np.round(np.clip(np.asarray(image) / white, 0, 1) * 255).astype(np.uint8))
        alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
        image = _in_srgb(image, profile)
        if alpha is not None:
            image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
        return np.asarray(image)


def fit_image(pixels: UInt8[np.ndarray, "h w 3"], *, height: int, width: int) -> UInt8[np.ndarray, "height width 3"]:
    """Cropped about the centre and resized with antialiasing."""
    return np.asarray(ImageOps.fit(Image.fromarray(pixels), (width, height), Image.Resampling.BICUBIC))


def check_frame_size(name: object, width: int, height: int) -> None:
    if max(width, height) > MAX_SIDE:
        raise InputError(f"{name} is {width}x{height}. The limit is {MAX_SIDE} pixels a side.")
    if not 0 < max(height, width) <= MAX_ASPECT * min(height, width):
        raise InputError(f"{name} is {width}x{height}. One side may be at most {MAX_ASPECT} times the other.")


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.mode not in ("L", "RGB", "CMYK", "LAB"):
        image = image.convert("L") if image.mode in ("1", "LA") else image.convert("RGBA").convert("RGB")
    if profile:
        try:
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
        except ImageCms.PyCMSError:  # viewers ignore a profile that is damaged or is for other channels
            pass
    return image.convert("RGB")


@contextmanager
def _naming(name: object) -> Generator[None]:
    try:
        yield
    except _UNREADABLE as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{name} cannot be read as a clip or still ({cause}). Copy or save it again.") from error
