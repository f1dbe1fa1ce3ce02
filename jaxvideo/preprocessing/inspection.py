"""What a dataset holds, found by reading all of it."""

import functools
import os
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import grain
import numpy as np
from tqdm.auto import tqdm

from jaxvideo.data import Loader, open_dataset
from jaxvideo.data.dataset import ParquetDataset
from jaxvideo.data.paths import DataPath
from jaxvideo.data.provenance import Moments, spread
from jaxvideo.data.schema import AUDIO, LATENT, TEXT
from jaxvideo.data.source import IndexedSource
from jaxvideo.errors import InputError
from jaxvideo.media import check_image_path, is_our_image, write_image
from jaxvideo.models.encoder_records import check_encoders
from jaxvideo.models.family import Family, latent_statistics
from jaxvideo.runs import open_model
from jaxvideo.storage import AnyPath, locate

_SHEET_ROWS, _SHEET_COLUMNS, _TILE_HEIGHT, _GAP = 8, 5, 240, 2
_PROBLEMS_SHOWN = 50


@dataclass
class Inspection:
    dataset: IndexedSource
    problems: list[str]
    """Broken files and rows, and why the model cannot train on the rest."""
    moments: dict[int, Moments] = field(default_factory=dict)
    """Of the latents, for each number of channels."""
    expected: np.ndarray | None = None
    """The model's own mean and deviation."""
    sheet: AnyPath | None = None
    sheet_rows: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        dataset = self.dataset
        lines = [f"Rows       {len(dataset)}"]
        if isinstance(dataset, ParquetDataset):
            sizes = {file.path: file.size for file in dataset.files}
            lines.append(f"Files      {len(sizes)}, {sum(sizes.values()) / 1e6:,.1f} MB")
        for part in dataset.parts:
            origin = (
                f"{part.provenance.model}, {part.provenance.normalisation}" if part.provenance.model else "not recorded"
            )
            lines.append(f"Source     {len(part.rows)} rows of {part.name}; model {origin}")
        for shape, rows in sorted(Counter(dataset.shapes[LATENT]).items()):
            lines.append(f"Bucket     {rows} rows of {list(shape) or 'text only'}")
        if rates := Counter(filter(None, dataset.fps)):
            lines.append(f"Rate       {', '.join(f'{rows} rows at {fps:g} fps' for fps, rows in rates.most_common(5))}")
        if sounds := [shape for shape in dataset.shapes[AUDIO] if shape]:
            mute = len(dataset) - len(sounds)
            lines.append(
                f"Sound      {len(sounds)} rows of {list(min(sounds))} to {list(max(sounds))}; {mute} have none"
            )
        if texts := {shape for shape in dataset.shapes[TEXT] if shape}:
            lines.append(f"Text       {list(min(texts))} to {list(max(texts))}")
        for moments in self.moments.values():
            lines += [f"Mean       {_numbers(moments.mean)}", f"Deviation  {_numbers(moments.std)}"]
        if self.expected is not None:
            lines += [f"VAE's mean {_numbers(self.expected[0])}", f"VAE's dev. {_numbers(self.expected[1])}"]
        if self.sheet:
            lines += [f"Sheet      {self.sheet}, from the top:", *(f"  {row}" for row in self.sheet_rows)]
        lines += [f"Problems   {len(self.problems)}", *(f"  {problem}" for problem in self.problems[:_PROBLEMS_SHOWN])]
        return "\n".join(lines)


def inspect(
    path: DataPath,
    model: str | os.PathLike[str] | None = None,
    sheet: str | os.PathLike[str] = "contact-sheet.png",
    overwrite: bool = False,
) -> Inspection:
    """With a `model`, also check the rows against it, and decode a few of them into the picture `sheet`."""
    family = None if model is None else open_model(model)[0]
    if family:
        sheet = check_image_path(sheet)
        if sheet.exists() and not overwrite and not is_our_image(sheet):
            raise InputError(f"{sheet} is not a picture that jaxvideo wrote. Give another --sheet, or --overwrite.")
    problems: list[str] = []
    try:
        found = Inspection(open_dataset(path, skip=problems.append), problems)
    except InputError as error:
        raise InputError("\n".join([str(error), *sorted(problems)[:5]])) from error
    problems.sort()
    sound = _read_every_row(found)
    if family:
        found.expected = latent_statistics(family)
    _check_as_training_does(found, family)
    if family and (rows := _rows_to_show(found.dataset, sound, family.geometry.channels)):
        found.sheet = locate(sheet)
        write_image(found.sheet, _contact_sheet(found, family, rows))
    return found


def _read_every_row(found: Inspection) -> list[int]:
    """Returns the rows that are sound."""
    dataset, sound = found.dataset, []

    def examine(index: int) -> tuple[int, Any]:
        try:
            row = dataset[index]
        except InputError as error:
            return index, error
        for name, value in row.items():
            if isinstance(value, np.ndarray) and value.dtype.kind not in "OSU" and not np.isfinite(value).all():
                return index, InputError(f"{dataset.locate(index)}: {name} of '{row.get('id')}' holds NaN or infinity.")
        return index, Moments.of(row[LATENT]) if LATENT in row and row[LATENT].size else None

    rows = sorted(row for part in dataset.parts for row in part.rows)
    with closing(iter(grain.MapDataset.source(rows).map(examine).to_iter_dataset(grain.ReadOptions(4, 4)))) as results:
        for index, result in tqdm(results, "Reading rows", len(rows), leave=False, disable=None):
            if isinstance(result, InputError):
                found.problems.append(str(result))
                continue
            sound.append(index)
            if result:
                channels = len(result.mean)
                found.moments[channels] = found.moments[channels] + result if channels in found.moments else result
    return sound


def _check_as_training_does(found: Inspection, family: Family | None) -> None:
    try:
        open_loader = functools.partial(Loader, found.dataset, batch_size=1, seed=0, max_text_length=1)
        loader = open_loader()
        if family is None:
            return
        geometry, audio, (mean, std) = family.geometry, family.audio, latent_statistics(family)
        width = family.text_width + (0 if loader.latent_shapes else family.audio_text_width)  # prompts hold both
        sizes = geometry.channels, width, geometry.patch
        loader.check(*sizes, model=family.folder.name, latents_mean=mean, latents_std=std)
        for part in found.dataset.parts:
            check_encoders(found.dataset.encoders(part), family, part.name)
        if audio and all(found.dataset.shapes[AUDIO]):
            with_sound = open_loader(
                audio_length=lambda frames, fps: audio.length(geometry.clip_size((frames, 1, 1))[0], fps)
            )
            with_sound.check(*sizes, audio=(audio.channels, audio.bins, family.audio_text_width))
    except InputError as error:
        if str(error) not in found.problems:
            found.problems.append(str(error))


def _rows_to_show(dataset: IndexedSource, rows: list[int], channels: int) -> list[int]:
    """One of each of the largest buckets, and then others from all over."""
    shapes = dataset.shapes[LATENT]
    rows = [row for row in rows if len(shapes[row]) == 4 and shapes[row][0] == channels and all(shapes[row])]
    first = {shapes[row]: row for row in reversed(rows)}
    largest = [first[shape] for shape, _ in Counter(shapes[row] for row in rows).most_common(_SHEET_ROWS)]
    return sorted(list(dict.fromkeys([*largest, *spread(rows, _SHEET_ROWS)]))[:_SHEET_ROWS])


def _contact_sheet(found: Inspection, family: Family, rows: list[int]) -> np.ndarray:
    """A strip for each row, from its first frame to its last."""
    vae, strips = family.load_autoencoder(np.float32), []
    for index in rows:
        row = found.dataset[index]
        found.sheet_rows.append(f"{row.get('id')!r}: {row.get('caption')!r:.100}")
        frames = np.concatenate(list(vae.decode(np.asarray(row[LATENT], np.float32))))
        step = -(-frames.shape[1] // _TILE_HEIGHT)
        tiles = frames[spread(range(len(frames)), _SHEET_COLUMNS), ::step, ::step]
        strips.append(np.hstack(list(np.pad(tiles, ((0, 0), (0, _GAP), (0, _GAP), (0, 0))))))
    width = max(strip.shape[1] for strip in strips)
    return np.vstack([np.pad(strip, ((0, 0), (0, width - strip.shape[1]), (0, 0))) for strip in strips])


def _numbers(values: np.ndarray) -> str:
    return " ".join(f"{value:6.2f}" for value in values)
