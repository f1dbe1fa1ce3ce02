"""Reading clips and stills as a player shows them, at a chosen rate and size."""

import io
import math
import os
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import VideoReformatter
from jaxtyping import UInt8
from PIL import Image

from jaxvideo.errors import InputError
from jaxvideo.media.picture import TimedFrame, View, deinterlaced
from jaxvideo.media.stills import MAX_SIDE, fit_image, open_still, shown_pixels

_CLOCK_SLACK = 1.1e-3  # seconds; Matroska rounds a frame's start and its duration, each by up to half a millisecond
_EBML, _SEGMENT = bytes.fromhex("1a45dfa3"), bytes.fromhex("18538067")


@dataclass(frozen=True)
class HeldClip:
    """A file's bytes, or a run of PNG or JPEG pictures that are shown at `fps`."""

    name: str
    data: bytes
    fps: float | None = None

    def __str__(self) -> str:
        return self.name


Media = str | os.PathLike[str] | HeldClip


@dataclass(frozen=True)
class ClipInfo:
    """A file as it is shown: upright, with square pixels."""

    height: int
    width: int
    frames: int
    """Counted in the file, since headers lie."""
    fps: float | None
    """The average rate; None for a still."""
    has_sound: bool = False


@dataclass(frozen=True)
class Clip:
    frames: UInt8[np.ndarray, "f h w 3"]
    crop: tuple[int, int, int, int]
    """(left, top, width, height) of the part that was kept, in the pixels of `ClipInfo`."""


def probe_clip(path: Media, *, legacy: bool = False) -> ClipInfo:
    """Describe a file, decoding only its first frame. `legacy` is as for `View`."""
    if (still := _read_still(path, legacy)) is not None:
        return ClipInfo(still.shape[0], still.shape[1], 1, None)
    with open_video(path, legacy) as (container, stream):
        first, count, cut_short = None, 0, False
        for packet in container.demux(stream):
            if packet.size:
                count, cut_short = count + (not packet.is_discard), packet.is_corrupt
            if first is None:
                first = next(iter(packet.decode()), None)
        if cut_short or _promised_size(path, stream) > (container.size or math.inf):
            raise InputError(f"{path} is cut short. Copy or download it again.")
        if first is None:
            raise InputError(f"{path} has no frame that decodes.")
        view, rate = View.of(path, stream, first, legacy), stream.average_rate or stream.guessed_rate
        fps = float(rate) if rate and count > 1 else None
        return ClipInfo(view.height, view.width, count, fps, sound_stream(container) is not None)


def read_image(source: Media | Image.Image) -> UInt8[np.ndarray, "h w 3"]:
    """A PIL image, a still or a clip's first frame, as it is shown: upright, in sRGB and opaque."""
    if isinstance(source, Image.Image):
        return shown_pixels(source, "The image")
    if (still := _read_still(source, legacy=False)) is not None:
        return still
    info = probe_clip(source)
    return read_clip(source, height=info.height, width=info.width, fps=1, max_frames=1).frames[0]


def read_clip(path: Media, *, height: int, width: int, fps: float, max_frames: int) -> Clip:
    """The frames on screen at 0, 1/fps, 2/fps, ... seconds, cropped about the centre and resized.

    A short clip gives fewer than `max_frames`, and a still gives one. Decoding stops at the last frame needed.
    """
    with closing(read_windows(path, height=height, width=width, fps=fps, max_frames=max_frames)) as windows:
        return next(windows)


def read_windows(
    path: Media, *, height: int, width: int, fps: float, max_frames: int, legacy: bool = False
) -> Generator[Clip]:
    """`read_clip`, and then the next `max_frames` each time, decoded when they are asked for. The last may be short."""
    if (still := _read_still(path, legacy)) is not None:
        crop = View(still.shape[0], still.shape[1]).crop(height, width)
        yield Clip(fit_image(still, height=height, width=width)[None], crop)
        return
    with open_video(path, legacy) as (container, stream):
        window: list[np.ndarray] = []
        view, size, converter, taken = None, None, VideoReformatter(), 0
        frames = _frames_with_end_times(container, stream)
        for frame, until in frames if legacy else deinterlaced(frames):
            if frame.is_corrupt:
                raise InputError(f"{path} is damaged or cut short, {until:.2f} s in.")
            if view is None or (size != (frame.width, frame.height) and not legacy):  # a recording may change size
                view, size = View.of(path, stream, frame, legacy), (frame.width, frame.height)
            if (due := max(1, math.ceil((until - _CLOCK_SLACK) * fps))) <= taken:
                continue
            picture = view.render(frame, converter, height, width)
            for _ in range(due - taken):
                window.append(picture)
                if len(window) == max_frames:
                    clip, window = Clip(np.stack(window), view.crop(height, width)), []
                    yield clip
            taken = due
        if view is None:
            raise InputError(f"{path} has no frame that decodes.")
        if window:
            yield Clip(np.stack(window), view.crop(height, width))


@contextmanager
def open_video(path: Media, legacy: bool = False) -> Generator[tuple[InputContainer, av.VideoStream]]:
    """The container, and the track that a player would choose, or with `legacy` the first."""
    # A name is only a name: neither a URL nor a pattern for numbered images.
    options = {"protocol_whitelist": "file"}
    if isinstance(path, HeldClip):
        source = io.BytesIO(path.data)
        options |= {"framerate": str(path.fps)} if path.fps else {}
    else:
        source = str(Path(path).absolute())
        if "%" in source and Path(source).suffix.lower() in Image.registered_extensions():
            options["pattern_type"] = "none"
    try:
        with av.open(source, "r", container_options=options) as container:
            streams = [one for one in container.streams.video if Disposition.attached_pic not in one.disposition]
            streams.sort(key=lambda one: not legacy and Disposition.default not in one.disposition)
            if not streams or streams[0].codec_context is None:
                raise InputError(f"{path} has no video that can be decoded.")
            codec = streams[0].codec_context
            if max(codec.width, codec.height) > MAX_SIDE:
                raise InputError(f"{path} is {codec.width}x{codec.height}. The limit is {MAX_SIDE} pixels a side.")
            yield container, streams[0]
    except av.FFmpegError as error:
        raise InputError(f"{path} cannot be read as a clip or still ({error.strerror}).") from error


def sound_stream(container: InputContainer) -> av.AudioStream | None:
    """The track that a player would choose."""
    streams = [stream for stream in container.streams.audio if stream.codec_context is not None]
    return min(streams, key=lambda stream: Disposition.default not in stream.disposition, default=None)


def _frames_with_end_times(container: InputContainer, stream: av.VideoStream) -> Iterator[TimedFrame]:
    """Each frame, and the seconds from the start of the clip at which it leaves the screen."""
    tick = float(stream.time_base or 0)
    usual_duration = 1 / float(stream.guessed_rate or 25)
    decode_order_only = container.format.name == "avi"  # it stores no presentation times
    shown, origin, now, duration = None, None, 0.0, 0.0
    for frame in container.decode(stream):
        stamp = frame.dts if decode_order_only else frame.pts
        if stamp is not None and origin is None:
            origin = stamp * tick - now - duration
        stamped = -1.0 if stamp is None or origin is None else stamp * tick - origin
        now = stamped if stamped > now else now + duration
        if shown is not None:
            yield shown, now
        shown, duration = frame, frame.duration * tick or usual_duration
    if shown is not None:
        yield shown, now + duration if now else 0.0  # a lone frame is a still, however long it is held


def _read_still(path: Media, legacy: bool) -> np.ndarray | None:
    """None leaves the file to FFmpeg. Version 1 datasets did that for stills too, which made some TIFFs black."""
    if isinstance(path, HeldClip) and path.fps:
        return None
    with open_still(io.BytesIO(path.data) if isinstance(path, HeldClip) else path, path) as image:
        if image is None:
            return None
        pixels = shown_pixels(image, path)  # under either rule, since FFmpeg passes half a JPEG
        return None if legacy and image.format != "TIFF" else pixels


def _promised_size(path: Media, stream: av.VideoStream) -> int:
    """The least size in bytes that the file's headers imply. FFmpeg takes a cut between two frames for the end."""
    with io.BytesIO(path.data) if isinstance(path, HeldClip) else Path(path).open("rb") as file:
        magic = file.read(4)
        if magic == b"RIFF":
            size = int.from_bytes(file.read(4), "little")
            return 0 if size == 2**32 - 1 else 8 + size  # a writer that cannot seek leaves all ones
        if magic == _EBML:
            file.seek(_ebml_size(file), os.SEEK_CUR)
            return _ebml_size(file) + file.tell() if file.read(4) == _SEGMENT else 0
    return max((entry.pos + entry.size for entry in stream.index_entries[-1:]), default=0)


def _ebml_size(file: IO[bytes]) -> int:
    """A Matroska element's size, whose leading zero bits count its further bytes. 0 if it is left open."""
    first = file.read(1)
    further = 8 - int.from_bytes(first).bit_length()
    unknown = 2 ** (7 * (further + 1)) - 1
    size = int.from_bytes(first + file.read(further)) & unknown
    return 0 if size == unknown else size
