"""Writing H.264 videos, with AAC sound, and PNG images."""

import itertools
import math
import os
from collections.abc import Iterable
from fractions import Fraction

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter
from jaxtyping import UInt8
from PIL import Image, PngImagePlugin

from jaxvideo.errors import InputError
from jaxvideo.media.sound import Sound
from jaxvideo.media.stills import MAX_SIDE
from jaxvideo.storage import AnyPath, atomic_file, check_writable, local, locate

MAX_CLIP_PIXELS = 2**31

# Players guess the matrix of an untagged video from its size, so the tags state the one that we convert with.
_H264 = {"colorspace": "bt709", "color_primaries": "bt709", "color_trc": "bt709", "color_range": "tv"}
_H264 |= {"preset": "veryfast", "crf": "12"}  # nearly as faithful as the default preset at 14, in 40% of the time
_H264["x264-params"] = "cpu-independent=1"  # or the result depends on what was left in memory
_TAG = "jaxvideo"  # marks the files that we may replace
_LAYOUTS = {1: "mono", 2: "stereo"}
_SOUND_RATE, _SOUND_BITS = 48_000, 192_000


def check_video_path(path: str | os.PathLike[str]) -> AnyPath:
    """Refuse a path that `write_video` could not write, before the work of making the video."""
    return _check_path(path, ".mp4")


def check_video_size(num_frames: int, height: int, width: int) -> None:
    if max(height, width) > MAX_SIDE or num_frames * height * width > MAX_CLIP_PIXELS:
        raise InputError(
            f"{num_frames} frames of {width}x{height} are over the limit of {MAX_SIDE} pixels a side and "
            f"{MAX_CLIP_PIXELS:,} a clip. Give fewer or smaller frames."
        )


def check_image_path(path: str | os.PathLike[str]) -> AnyPath:
    return _check_path(path, ".png")


def write_video(
    path: str | os.PathLike[str],
    pieces: Iterable[UInt8[np.ndarray, "f h w 3"]],
    fps: float,
    sound: Sound | None = None,
    comment: str = "",
) -> None:
    """Write consecutive pieces of a clip, as they come, to an mp4 file that browsers play.

    `sound` is cut, or filled up with silence, to the length of the video. `video_comment` reads `comment` back.
    """
    path = check_video_path(path)
    if sound is not None:
        _check_sound(path, sound)
    if not (math.isfinite(fps) and fps >= 0.01):
        raise InputError(f"Cannot write {path} at {fps} frames a second. Give a rate of 0.01 or more.")
    pictures = (_to_frame(path, pixels) for piece in pieces for pixels in np.asarray(piece))
    if (first := next(pictures, None)) is None:
        raise InputError(f"Cannot write {path}: there are no frames.")
    if first.height % 2 or first.width % 2:
        raise InputError(f"Cannot write {path}: browsers need an even size, not {first.width}x{first.height}.")

    rate, converter = Fraction(fps).limit_denominator(1001), VideoReformatter()
    with atomic_file(path) as scratch, av.open(str(scratch), "w", "mp4", options={"movflags": "faststart"}) as file:
        file.metadata["comment"] = f"{_TAG} {comment}".strip()
        stream = file.add_stream("libx264", rate, _H264, width=first.width, height=first.height, pix_fmt="yuv420p")
        if sound is not None:
            file.add_stream("aac", _SOUND_RATE, layout=_LAYOUTS[len(sound.samples)], bit_rate=_SOUND_BITS)
        count = 0
        for picture in itertools.chain([first], pictures):
            if (picture.width, picture.height) != (first.width, first.height):
                raise InputError(f"Cannot write {path}: its frames differ in size.")
            frame = converter.reformat(
                picture,
                format="yuv420p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
                interpolation=Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INP,
            )
            file.mux(stream.encode(frame))
            count += 1
        file.mux(stream.encode())
        if sound is not None:
            track = file.streams.audio[0]
            file.mux([*track.encode(_to_sound_frame(sound, count / rate)), *track.encode()])


def write_image(path: str | os.PathLike[str], pixels: UInt8[np.ndarray, "h w 3"]) -> None:
    path = check_image_path(path)
    (text := PngImagePlugin.PngInfo()).add_text("Software", _TAG)
    image = _to_frame(path, np.asarray(pixels)).to_image()
    with atomic_file(path) as scratch:
        image.save(scratch, "png", pnginfo=text)


def video_comment(path: AnyPath) -> str | None:
    """What `write_video` was given; None for a file that it did not write, or that cannot be read."""
    try:
        with av.open(str(local(path).absolute()), "r", "mp4") as file:
            tag, _, comment = file.metadata.get("comment", "").partition(" ")
    except av.FFmpegError:
        return None
    return comment if tag == _TAG else None


def is_our_image(path: AnyPath) -> bool:
    """Whether `write_image` wrote it."""
    try:
        with Image.open(local(path), formats=["PNG"]) as image:
            return image.info.get("Software") == _TAG
    except (OSError, ValueError, Image.DecompressionBombError):
        return False


def _check_path(path: str | os.PathLike[str], suffix: str) -> AnyPath:
    path = locate(path)
    if path.suffix.lower() != suffix:
        raise InputError(f"Cannot write {path}: give a file name that ends in {suffix}.")
    check_writable(path)
    return path


def _check_sound(path: AnyPath, sound: Sound) -> None:
    samples = np.asarray(sound.samples)
    if samples.ndim != 2 or len(samples) not in _LAYOUTS or samples.dtype.kind != "f" or sound.rate < 1:
        found = f"{samples.dtype} {list(samples.shape)} at {sound.rate}"
        raise InputError(f"Cannot write {path}: sound must be float [1 or 2, samples] at a rate above 0, not {found}.")
    if not np.isfinite(samples).all():
        raise InputError(f"Cannot write {path}: its sound holds NaN or infinity. Check the model's weights.")


def _to_sound_frame(sound: Sound, seconds: Fraction) -> av.AudioFrame:
    samples = np.zeros((len(sound.samples), math.ceil(seconds * sound.rate)), np.float32)
    kept = np.clip(sound.samples[:, : samples.shape[1]], -1, 1)
    samples[:, : kept.shape[1]] = kept
    frame = av.AudioFrame.from_ndarray(samples, "fltp", _LAYOUTS[len(samples)])
    frame.sample_rate, frame.time_base, frame.pts = sound.rate, Fraction(1, sound.rate), 0
    return frame


def _to_frame(path: AnyPath, pixels: np.ndarray) -> av.VideoFrame:
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[-1] != 3 or not pixels.size:
        raise InputError(f"Cannot write {path}: a frame must be uint8 [H, W, 3], not {pixels.dtype} {pixels.shape}.")
    return av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
