"""Endless batches, each of one latent shape."""

import logging
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple

import grain
import numpy as np
import pyarrow as pa
from jaxtyping import Float32
from numpy.typing import ArrayLike

from jaxvideo.data.order import BatchOrder
from jaxvideo.data.provenance import OTHER_MODEL, check_latents, check_text
from jaxvideo.data.schema import AUDIO, AUDIO_TEXT, FIRST_FRAME, LATENT, TEXT, Shape
from jaxvideo.data.source import IndexedSource, Rows, ScannedSource
from jaxvideo.errors import InputError

_TEXT_MULTIPLE = 16

logger = logging.getLogger(__name__)


class Batch(NamedTuple):
    ids: list[str]
    latents: Float32[np.ndarray, "b c t h w"] | None
    """Stored values; None for a text-only dataset."""
    text: Float32[np.ndarray, "b s d"]
    """Zero after each row's last token. With `audio`, the audio's text follows the video's in each token."""
    first_frames: Float32[np.ndarray, "b c t h w"] | None = None
    """Stored values, which are already normalised; None unless they were asked for."""
    audio: Float32[np.ndarray, "b c t bins"] | None = None
    """Likewise."""
    fps: Float32[np.ndarray, " b"] | None = None
    """The loader always gives it."""


class Loader:
    """Batch n depends on the rows, the seed, the batch size and n alone, so one integer resumes it anywhere."""

    def __init__(
        self,
        source: IndexedSource | Rows,
        *,
        batch_size: int,
        seed: int,
        max_text_length: int,
        latent_frames: int | None = None,
        first_frames: bool = False,
        text_only: bool = False,
        audio_length: Callable[[int, float], int] | None = None,
        default_fps: float = 24.0,
        threads: int = 2,
    ) -> None:
        """`first_frames` reads the image-to-video condition too. `text_only` reads no latents of any kind.

        `audio_length` reads the sound too: it says how many audio latents go with so many latent frames at a rate.
        `default_fps` is for rows that state none.
        """
        sizes = {"batch_size": batch_size, "max_text_length": max_text_length, "latent_frames": latent_frames}
        for name, value in (sizes | {"threads": threads}).items():
            if value is not None and value < 1:
                raise InputError(f"{name} is {value}. Give 1 or more.")
        self.source = source if isinstance(source, IndexedSource) else ScannedSource(source)
        self._latent_frames, self._default_fps, self._threads = latent_frames, default_fps, threads
        self._audio_length = None if text_only else audio_length
        self._shapes = dict(self.source.shapes)
        if text_only:
            self._shapes[LATENT] = [()] * len(self._shapes[TEXT])
        if not self._shapes[TEXT]:
            raise InputError("The dataset has no rows.")
        self._batch_size, self._seed = batch_size, seed

        self._buckets = self._find_buckets()
        self.latent_shapes: dict[Shape, int] = {}
        """Rows of each [C, T, H, W] that a batch can have; empty for a text-only dataset."""
        for (shape, _), rows in self._buckets.items():
            self.latent_shapes |= {shape: self.latent_shapes.get(shape, 0) + len(rows)} if shape else {}
        self.audio_shapes = {(shape, audio) for shape, audio in self._buckets if audio}
        """Each latent shape with each audio shape that goes with it, which depends on the frame rate."""
        self._video_tensors = [LATENT] if self.latent_shapes else []
        if first_frames and not text_only:
            self._check_first_frames()
            self._video_tensors.append(FIRST_FRAME)
        self._first_row_of_width = self._find_text_widths()
        longest = max(length for length, _ in self._shapes[TEXT])
        padded = min(longest + -longest % _TEXT_MULTIPLE, max_text_length)
        self._text_widths = {
            name: self._shapes[name][0][1] for name in (TEXT, AUDIO_TEXT)[: 1 + bool(self.audio_shapes)]
        }
        self.text_shape = (padded, sum(self._text_widths.values()))
        """[S, D], the same in every batch."""

        self._order = self._find_order()
        small = [(shape, len(rows)) for (shape, _), rows in self._buckets.items() if len(rows) < batch_size]
        if small:
            counts = ", ".join(f"{count} of {list(shape) or 'text'}" for shape, count in small)
            logger.warning("Rows repeat within a batch of %d, as some shapes have fewer: %s.", batch_size, counts)

    def check(
        self,
        channels: int,
        text_width: int,
        patch: Sequence[int],
        *,
        model: str | None = None,
        latents_mean: ArrayLike | None = None,
        latents_std: ArrayLike | None = None,
        audio: tuple[int, int, int] | None = None,
    ) -> None:
        """Refuse rows that a model of these sizes cannot take, or that were not encoded as it would encode them.

        `latents_mean` and `latents_std` are what training normalises each channel by. `audio` is the channels and the
        bins of its audio latents, and the width of their text.
        """
        for width, row in self._first_row_of_width.items():
            if width != text_width:
                raise self._error(row, f"{TEXT} is {width} wide, but the model takes {text_width}. {OTHER_MODEL}")
        for (shape, sound), (row, *_) in self._buckets.items():
            if shape and shape[0] != channels:
                raise self._error(
                    row, f"{LATENT} has {shape[0]} channels, but the model takes {channels}. {OTHER_MODEL}"
                )
            if shape and any(size % step for size, step in zip(shape[1:], patch, strict=True)):
                problem = f"{LATENT} is {list(shape)}, which the model's patch of {list(patch)} does not divide."
                raise self._error(row, f"{problem} {OTHER_MODEL}")
            if sound and audio and (sound[0], sound[2], self._text_widths[AUDIO_TEXT]) != tuple(audio):
                found = f"{AUDIO} is {list(sound)} and {AUDIO_TEXT} is {self._text_widths[AUDIO_TEXT]} wide"
                raise self._error(
                    row, f"{found}, but the model takes [{audio[0]}, T, {audio[1]}] and {audio[2]}. {OTHER_MODEL}"
                )
        for part in self.source.parts:
            same_vae = False
            if self.latent_shapes and latents_mean is not None and latents_std is not None:
                check_latents(self.source, part, np.ravel(latents_mean), np.ravel(latents_std))
                same_vae = part.provenance.statistics is not None
            if model is not None:
                check_text(self.source, part, model, same_vae)

    @property
    def fingerprint(self) -> str:
        """What a checkpoint stores for `continues`."""
        return self.source.fingerprint

    @property
    def clip_settings(self) -> dict[str, Any]:
        """The `height`, `width`, `num_frames` and `fps` that `preprocess` used; empty if it did not make the rows."""
        return self.source.clip_settings()

    def continues(self, fingerprint: str) -> bool:
        """Whether these are the rows that had this fingerprint. If so, the batches are from now on those of then."""
        before, matches = self.fingerprint, self.source.continues(fingerprint)
        if self.fingerprint != before:
            self._order = self._find_order()
        return matches

    def ids(self, number: int) -> list[str]:
        """Those of batch `number`, without reading its tensors."""
        return [_id_of(row, self.source.read(row, ())) for row in self._order(number)]

    def batches(self, start: int = 0, rows: Sequence[int] | None = None) -> Generator[Batch, None, None]:
        """Batches `start`, `start + 1`, ... without end. Each thread reads one batch ahead, until `close()`.

        `rows` are the positions in each batch to read, for a host that holds only those.
        """
        options = grain.ReadOptions(num_threads=self._threads, prefetch_buffer_size=self._threads)
        numbers = grain.MapDataset.range(start, sys.maxsize)
        batches = iter(numbers.map(lambda number: self._load(number, rows)).to_iter_dataset(options))
        try:
            yield from batches
        finally:
            batches.close()

    def _find_buckets(self) -> dict[tuple[Shape, Shape], list[int]]:
        buckets, cropped = defaultdict(list), {}
        for row, shape in enumerate(self._shapes[LATENT]):
            if shape not in cropped:
                if shape and (len(shape) != 4 or 0 in shape):
                    raise self._error(row, f"{LATENT} is {list(shape)}. It must be [channels, frames, height, width].")
                cropped[shape] = self._cropped(shape)
            buckets[cropped[shape], self._audio_shape(row) if self._audio_length else ()].append(row)
        if ((), ()) in buckets and len(buckets) > 1:
            raise self._error(
                buckets[(), ()][0], f"there is no {LATENT}, but other rows have one. Keep text-only data apart."
            )
        return dict(sorted(buckets.items()))

    def _find_order(self) -> BatchOrder:
        places, buckets = np.argsort(self.source.order()), map(np.array, self._buckets.values())
        return BatchOrder([rows[np.argsort(places[rows])] for rows in buckets], self._batch_size, self._seed)

    def _audio_shape(self, row: int) -> Shape:
        """The part of a row's sound that goes with the frames that are kept; () if none is read."""
        latent, audio, text, audio_text = (self._shapes[name][row] for name in (LATENT, AUDIO, TEXT, AUDIO_TEXT))
        if self._audio_length is None or not latent:
            return ()
        if not audio:
            name = _id_of(row, self.source.read(row, ()))
            raise self._error(
                row, f"'{name}' has no sound. Preprocess only clips that have some, or train without audio."
            )
        length = self._audio_length(self._cropped(latent)[1], self._fps(row))
        if len(audio) != 3 or audio[1] < length:
            raise self._error(row, f"{AUDIO} is {list(audio)}, not [channels, {length} or more, bins]. {OTHER_MODEL}")
        if len(audio_text) != 2 or audio_text[:1] != text[:1]:
            problem = f"{AUDIO_TEXT} is {list(audio_text) or 'missing'}. Training audio needs a row for each of {TEXT}."
            raise self._error(row, f"{problem} {OTHER_MODEL}")
        return audio[0], length, audio[2]

    def _fps(self, row: int) -> float:
        return (self.source.fps[row] if self.source.fps else None) or self._default_fps

    def _find_text_widths(self) -> dict[int, int]:
        first_rows = {}
        for row, shape in enumerate(self._shapes[TEXT]):
            if len(shape) != 2 or 0 in shape:
                raise self._error(row, f"{TEXT} is {list(shape) or 'missing'}. It must be [tokens, width].")
            first_rows.setdefault(shape[1], row)
        return first_rows

    def _check_first_frames(self) -> None:
        for row, (shape, latent) in enumerate(zip(self._shapes[FIRST_FRAME], self._shapes[LATENT], strict=True)):
            if not shape or self._cropped(shape) != self._cropped(latent):
                problem = f"{FIRST_FRAME} is {list(shape) or 'missing'}, and {LATENT} is {list(latent) or 'missing'}."
                raise self._error(row, f"{problem} Image-to-video needs both in one shape. {OTHER_MODEL}")

    def _cropped(self, shape: Shape) -> Shape:
        return (shape[0], min(shape[1], self._latent_frames), *shape[2:]) if shape and self._latent_frames else shape

    def _load(self, number: int, positions: Sequence[int] | None) -> Batch:
        rows = self._order(number)
        shapes = dict.fromkeys(self._video_tensors, self._cropped(self._shapes[LATENT][rows[0]]))
        shapes |= {AUDIO: self._audio_shape(rows[0])} if self.audio_shapes else {}
        rows = rows if positions is None else [rows[position] for position in positions]
        text = _uninitialised(len(rows), *self.text_shape)
        texts = dict(zip(self._text_widths, np.split(text, [self._text_widths[TEXT]], axis=2), strict=False))
        latents = {name: _uninitialised(len(rows), *shape) for name, shape in shapes.items()}
        ids = {}
        for slot, row in enumerate(rows):
            if (twin := rows.index(row)) != slot:
                for batch in (text, *latents.values()):
                    batch[slot] = batch[twin]
                continue
            for name, first_width in self._text_widths.items():
                if (width := self._shapes[name][row][1]) != first_width:
                    raise self._error(row, f"{name} is {width} wide, unlike the first row's. {OTHER_MODEL}")
            length = self._shapes[TEXT][row][0]
            text[slot, length:] = 0
            places = {name: batch[slot, :length] for name, batch in texts.items()}
            places |= {name: batch[slot] for name, batch in latents.items()}
            values = self.source.read_near(row, places)
            ids[row] = _id_of(row, values)
            for name, place in places.items():
                # NumPy skips the copy if the tensor was read into its place.
                place[...] = self._tensor(row, values, name)[tuple(map(slice, place.shape))]
        names, fps = [ids[row] for row in rows], np.array([self._fps(row) for row in rows], np.float32)
        return Batch(names, latents.get(LATENT), text, latents.get(FIRST_FRAME), latents.get(AUDIO), fps)

    def _tensor(self, row: int, values: Mapping[str, Any], name: str) -> np.ndarray:
        if (found := np.shape(values.get(name, 0))) != (shape := self._shapes[name][row]):
            raise self._error(row, f"{name} is {list(found)}, but was {list(shape)} when the dataset was opened.")
        tensor = np.asarray(values[name], np.float32)
        if not np.isfinite(tensor).all():
            raise self._error(row, f"{name} of '{values.get('id')}' holds NaN or infinity. Remove the row or its file.")
        return tensor

    def _error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.source.locate(row)}: {problem}")


def _uninitialised(*shape: int) -> np.ndarray:
    """Arrow's pool keeps the pages that earlier batches have freed. Fresh ones cost more than reading the rows does."""
    return np.frombuffer(pa.allocate_buffer(4 * math.prod(shape)), np.float32).reshape(shape)


def _id_of(row: int, values: Mapping[str, Any]) -> str:
    return str(row if values.get("id") is None else values["id"])
