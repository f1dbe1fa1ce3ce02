"""How a video's stored pixels become the picture on screen."""

import functools
import itertools
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import av
import av.filter
import numpy as np
from av.video.reformatter import ColorPrimaries, Colorspace, ColorTrc, Interpolation, VideoReformatter

from jaxvideo.media.stills import check_frame_size

TimedFrame = tuple[av.VideoFrame, float]

_RESIZE = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_HDR = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)  # PQ and HLG
_WIDE_GAMUTS = (ColorPrimaries.BT2020, ColorPrimaries.SMPTE431, ColorPrimaries.SMPTE432)
_CLIPPED_TO_SDR: dict[str, Any] = {"dst_color_trc": ColorTrc.BT709, "dst_color_primaries": ColorPrimaries.BT709}
_UNTAGGED_MATRIX = 2
_ANIMATED_IMAGES = ("gif", "apng", "webp", "webp_anim")


@dataclass(frozen=True)
class View:
    """The picture on screen, which is `height` by `width`."""

    height: int
    width: int
    transposed: bool = False
    row_step: int = 1
    column_step: int = 1
    margins: tuple[int, ...] = (0, 0, 0, 0)
    """Stored pixels that the container hides: top, bottom, left, right."""
    background: int = 0
    """The grey level behind transparent pixels."""
    legacy: bool = False
    """Render as for a version 1 dataset: HDR clipped, untagged video as BT.601, and no margins, gamut or alpha."""

    @classmethod
    def of(cls, name: object, stream: av.VideoStream, frame: av.VideoFrame, legacy: bool) -> "View":
        cropping = None if legacy else stream.codec_context.coded_side_data.get("frame_cropping")
        top, bottom, left, right = margins = tuple(np.frombuffer(cropping or bytes(16), "<u4").tolist())
        height = frame.height - top - bottom
        width = round((frame.width - left - right) * (stream.sample_aspect_ratio or 1))
        check_frame_size(name, width, height)
        rest = margins, 255 * (stream.codec_context.name in _ANIMATED_IMAGES), legacy
        # The display matrix takes (x, y) to (ax + cy, bx + dy). It holds mirroring as well as rotation.
        matrix: Any = frame.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(matrix, np.int32)[:5].tolist()
        if abs(b) > abs(a):
            return cls(width, height, True, -1 if b < 0 else 1, -1 if c < 0 else 1, *rest)
        return cls(height, width, False, -1 if d < 0 else 1, -1 if a < 0 else 1, *rest)

    def crop(self, height: int, width: int) -> tuple[int, int, int, int]:
        scale = min(self.height / height, self.width / width)
        kept_height, kept_width = round(height * scale), round(width * scale)
        return (self.width - kept_width) // 2, (self.height - kept_height) // 2, kept_width, kept_height

    def render(self, frame: av.VideoFrame, converter: VideoReformatter, height: int, width: int) -> np.ndarray:
        """Scaling first, to just cover the target, converts colour and size in one pass over the large picture."""
        scale = max(height / self.height, width / self.width)
        rows, columns = round(self.height * scale), round(self.width * scale)
        pixels = self._rgb(frame, converter, *((rows, columns) if self.transposed else (columns, rows)))
        upright = (pixels.swapaxes(0, 1) if self.transposed else pixels)[:: self.row_step, :: self.column_step]
        top, left = (rows - height) // 2, (columns - width) // 2
        return upright[top : top + height, left : left + width]

    def _rgb(self, frame: av.VideoFrame, converter: VideoReformatter, width: int, height: int) -> np.ndarray:
        resize = functools.partial(converter.reformat, width=width, height=height, interpolation=_RESIZE, threads=1)
        if self.legacy:
            return resize(frame, format="rgb24", **(_CLIPPED_TO_SDR if frame.color_trc in _HDR else {})).to_ndarray()
        # Players take untagged video for BT.709 if it is larger than standard definition.
        if frame.colorspace == _UNTAGGED_MATRIX and (frame.width >= 1280 or frame.height > 576):
            frame.colorspace = Colorspace.ITU709
        if any(self.margins):
            top, bottom, left, right = self.margins
            frame = _filtered(frame, f"crop=iw-{left + right}:ih-{top + bottom}:{left}:{top}:exact=1")
        has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
        pixel_format = "rgba" if has_alpha else "rgb24"
        if frame.color_trc in _HDR or frame.color_trc == ColorTrc.LINEAR or frame.color_primaries in _WIDE_GAMUTS:
            intent = "perceptual" if frame.color_trc in _HDR else "relative_colorimetric"
            to_sdr = f"intent={intent}:out_transfer=bt709:out_primaries=bt709"
            scale = f"scale={width}:{height}:flags=bicubic+accurate_rnd+full_chroma_int:{to_sdr}"
            pixels = _filtered(frame, scale, f"format={pixel_format}").to_ndarray()
        else:
            pixels = resize(frame, format=pixel_format).to_ndarray()
        if has_alpha:
            opacity = pixels[..., 3:] / np.float32(255)
            return np.round(pixels[..., :3] * opacity + self.background * (1 - opacity)).astype(np.uint8)
        return pixels


def deinterlaced(frames: Iterable[TimedFrame]) -> Iterator[TimedFrame]:
    """A whole frame in place of each that is marked as two fields."""
    runs = itertools.groupby(frames, lambda one: (one[0].interlaced_frame, _layout(one[0])))
    for (is_interlaced, layout), run in runs:
        if not is_interlaced:
            yield from run
            continue
        graph, times = _graph(*layout, "bwdif=mode=send_frame"), deque()
        for frame, time in itertools.chain(run, [(None, 0.0)]):  # the filter holds one frame back until it gets None
            graph.vpush(frame)
            times.append(time)
            try:
                while True:
                    yield graph.vpull(), times.popleft()
            except (av.BlockingIOError, av.EOFError):
                pass


def _layout(frame: av.VideoFrame) -> tuple[int, int, str, int, int]:
    return frame.width, frame.height, frame.format.name, frame.colorspace, frame.color_range


def _filtered(frame: av.VideoFrame, *filters: str) -> av.VideoFrame:
    """Through filters that answer each frame at once."""
    graph = _graph_of_thread(threading.get_ident(), *_layout(frame), *filters)
    graph.vpush(frame)
    return graph.vpull()


@functools.lru_cache(maxsize=32)
def _graph_of_thread(thread: int, *description: Any) -> av.filter.Graph:
    """Kept from clip to clip, because the table for tone mapping takes seconds to build."""
    return _graph(*description)


def _graph(width: int, height: int, pixel_format: str, matrix: int, levels: int, *filters: str) -> av.filter.Graph:
    graph = av.filter.Graph()
    graph.threads = 1
    source = f"video_size={width}x{height}:pix_fmt={pixel_format}:colorspace={matrix}:range={levels}"
    nodes = [graph.add("buffer", f"{source}:time_base=1/1000")]
    nodes += [graph.add(*description.split("=", 1)) for description in filters]
    graph.link_nodes(*nodes, graph.add("buffersink")).configure()
    return graph
