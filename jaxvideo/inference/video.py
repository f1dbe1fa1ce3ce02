"""A generated clip."""

import base64
import functools
import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from jaxvideo.inference.outputs import COMMENT, VideoFile
from jaxvideo.media import Sound, write_video
from jaxvideo.models.audio import AudioCodec
from jaxvideo.models.family import Autoencoder, Family
from jaxvideo.storage import AnyPath


@dataclass(frozen=True, eq=False)
class Video:
    frames: np.ndarray = field(repr=False)
    """uint8 [frames, height, width, 3]."""
    fps: float
    sound: Sound | None = field(default=None, repr=False)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> AnyPath:
        """Write an H.264 mp4 file. Without `overwrite`, only a video that jaxvideo generated is replaced."""
        return Stream(iter([self.frames]), self.fps, self.sound).save(path, overwrite=overwrite)

    def _repr_html_(self) -> str:
        """Play inline in a notebook."""
        with tempfile.TemporaryDirectory() as folder:
            data = base64.b64encode(self.save(Path(folder) / "video.mp4").read_bytes()).decode()
        width = max(self.frames.shape[2], 192)
        return f'<video controls autoplay loop muted width="{width}" src="data:video/mp4;base64,{data}"></video>'


@dataclass(frozen=True, eq=False)
class Stream(Iterator[np.ndarray]):
    """A clip that is still being made, as consecutive uint8 [frames, height, width, 3] pieces. It is read once."""

    pieces: Iterator[np.ndarray] = field(repr=False)
    fps: float
    sound: Sound | None = field(default=None, repr=False)

    def __next__(self) -> np.ndarray:
        return next(self.pieces)

    def collect(self) -> Video:
        return Video(np.concatenate(list(self)), self.fps, self.sound)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> AnyPath:
        """As `Video.save`, but as the pieces come, without keeping them."""
        return VideoFile(path, overwrite).save(self.write)

    def write(self, path: AnyPath) -> None:
        write_video(path, self, self.fps, self.sound, COMMENT)


class Decoder:
    """From latents to pictures and sound. Its weights load on first use."""

    def __init__(self, family: Family, dtype: np.dtype) -> None:
        self._family, self._dtype = family, dtype

    def stream(self, blocks: Iterable[np.ndarray], audio: np.ndarray | None, fps: float) -> Stream:
        """`blocks` are the stored-form latents of consecutive parts of the video."""
        return Stream(
            self._autoencoder.decode_stream(blocks), fps, None if audio is None else self._codec.decode(audio)
        )

    @functools.cached_property
    def _autoencoder(self) -> Autoencoder:
        return self._family.load_autoencoder(self._dtype)

    @functools.cached_property
    def _codec(self) -> AudioCodec:
        return self._family.load_audio_codec()
