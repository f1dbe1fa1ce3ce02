"""Prompt files: txt, csv, json, jsonl or parquet, with optional settings for each prompt."""

import difflib
import itertools
import logging
import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import pyarrow.parquet as pq
from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from jaxvideo.data.records import Records, column_name, is_blank, numbered, read_records
from jaxvideo.errors import InputError, blaming
from jaxvideo.media import probe_clip
from jaxvideo.models.family import Family
from jaxvideo.models.geometry import LatentGeometry, check_limits
from jaxvideo.runs.record import Causal, SamplingRecord, Shift, StepCount
from jaxvideo.runs.settings import Settings
from jaxvideo.storage import on_disk
from jaxvideo.storage.json_text import check_text

_LARGEST_TEXT_FILE = 2**30
_SPELLINGS = {
    "caption": ("prompt", "positive", "positive_prompt"),
    "negative_prompt": ("negative", "negative_caption", "neg_prompt", "n_prompt"),
    "steps": ("num_inference_steps", "inference_steps", "num_steps", "sample_steps", "sampling_steps"),
    "guidance": ("guidance_scale", "guide_scale", "cfg", "cfg_scale"),
    "guidance_2": ("guidance_scale_2", "cfg_2"),
    "num_frames": ("frames", "frame_num", "frame_count", "video_length"),
    "fps": ("frame_rate", "framerate"),
    "shift": ("flow_shift", "sample_shift"),
    "solver": ("sampler", "sample_solver"),
    "image_path": ("image", "first_frame", "start_image"),
}
SYNONYMS = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings}
_SOURCE_CLIP = ("video_path", "duration_sec")
_CONTROL_COLUMNS = ("control_image_path", "control_video_path", "action_path")

logger = logging.getLogger(__name__)


def _listed(value: Any) -> Any:
    return value.strip("[] ").split(",") if isinstance(value, str) else np.ravel(np.array(value, object)).tolist()


class Prompt(Settings):
    caption: str
    source: str = "Cannot generate"
    """What messages about this prompt start with: its file and row, if it has them."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    steps: StepCount | None = None
    solver: Literal["unipc", "euler", "stretched", "renoise"] | None = None
    shift: Shift | None = None
    timesteps: (
        Annotated[
            tuple[Annotated[float, Field(gt=0, le=1000)], ...],
            BeforeValidator(_listed),
            Field(min_length=1, max_length=1000),
        ]
        | None
    ) = None
    guidance: NonNegativeFloat | None = None
    guidance_2: NonNegativeFloat | None = None
    negative_prompt: str | None = None
    height: PositiveInt | None = None
    width: PositiveInt | None = None
    num_frames: PositiveInt | None = None
    fps: Annotated[float, Field(ge=1, le=240)] | None = None
    local_attn_size: PositiveInt | None = None
    sink_size: NonNegativeInt | None = None
    image_path: Path | None = None
    """The video's first frame."""

    @model_validator(mode="after")
    def _text_is_whole(self) -> Self:
        check_text(self.caption, "caption")
        check_text(self.negative_prompt or "", "negative_prompt")
        return self

    @model_validator(mode="after")
    def _timesteps_fall(self) -> Self:
        if self.timesteps and any(later >= earlier for earlier, later in itertools.pairwise(self.timesteps)):
            raise ValueError("timesteps must fall from noise towards 0, as 1000, 937.5, 833.3, 625 do")
        if self.timesteps and self.timesteps[0] <= 1:
            raise ValueError("timesteps run from 1000 down. Multiply these noise levels by 1000")
        if self.timesteps and self.steps not in (None, len(self.timesteps)):
            raise ValueError(f"steps is {self.steps}, and there are {len(self.timesteps)} timesteps. Leave steps unset")
        return self

    def check(self, family: Family) -> None:
        """Refuse what this model cannot take."""
        if self.image_path is None and family.image_input == "channels":
            raise InputError(f"{self.source}: this model needs an image to start from. Give one, or set image_path.")
        if self.image_path is not None and family.image_input == "none":
            raise InputError(f"{self.source}: an image is given, but this model samples from text alone. Remove it.")
        if self.guidance_2 is not None and family.boundary is None:
            raise InputError(f"{self.source}: guidance_2 is set, but this model has no second expert. Remove it.")

    def record(self, defaults: SamplingRecord, geometry: LatentGeometry) -> SamplingRecord:
        """How to sample this prompt: `defaults` with its own settings in place, checked against the model."""
        own = self.model_dump(exclude={"source", "caption", "seed", "image_path"})
        defaults = defaults.rescheduled(self.source, *(own.pop(name) for name in ("solver", "shift", "timesteps")))
        window = {name: own.pop(name) for name in ("local_attn_size", "sink_size")}
        if defaults.causal:
            own["causal"] = defaults.causal.changed(self.source, **window)
        elif given := [name for name, value in window.items() if value is not None]:
            raise InputError(f"{self.source}: {given[0]} is set, but this model is not causal. Remove it.")
        if self.guidance is not None:  # on its own it is for both experts
            defaults = defaults.model_copy(update={"guidance_2": None})
        if self.image_path is not None:
            with blaming(self.source):
                image = probe_clip(self.image_path)
            is_turned = (image.height - image.width) * (defaults.height - defaults.width) < 0
            if is_turned and self.height is None and self.width is None:
                own |= {"height": defaults.width, "width": defaults.height}
        record = defaults.changed(self.source, **own)
        with blaming(self.source):
            check_limits(record.num_frames, record.height, record.width)
            if record.causal:
                _check_causal(self, record.num_frames, record.causal, geometry)
            record.check_size(geometry)
        return record


def _check_causal(prompt: Prompt, num_frames: int, causal: Causal, geometry: LatentGeometry) -> None:
    if prompt.image_path:
        raise InputError("an image is given, but causal models sample from text alone. Remove it.")
    latent_frames = 1 + (num_frames - 1) / geometry.frame_stride
    lengths = [
        causal.nearest_lengths(math.floor(latent_frames))[0],
        causal.nearest_lengths(math.ceil(latent_frames))[-1],
    ]
    if num_frames not in (nearest := sorted({geometry.clip_size((length, 1, 1))[0] for length in lengths})):
        raise InputError(
            f"num_frames {num_frames} does not split into this model's blocks of {causal.num_frames_per_block} latent "
            f"frames. Use {' or '.join(map(str, nearest))}."
        )


_COLUMNS = Prompt.model_fields.keys() - {"source"}


def read_prompts(path: Path, *, media: bool = True) -> list[Prompt]:
    """Blank rows are skipped, and columns that are not settings are named once. Without `media`, files are left out."""
    prompts, unused = [], set()
    for where, row in _rows(path):
        if not is_blank(row):
            cells = _cells(row, source := f"{path}, {where}")
            prompts.append(_prompt(cells, source, path.parent, media))
            if fresh := cells.keys() - _COLUMNS - unused:
                _check_spelling(fresh, source)
                unused |= fresh
    if not prompts:
        raise InputError(f"{path} holds no prompts.")
    if unused:
        logger.info(
            "These columns of %s are not settings, and are left alone: %.500s.", path, ", ".join(sorted(unused))
        )
    return prompts


def _rows(path: Path) -> Records:
    if path.suffix.lower() != ".parquet":
        return read_records(path, _LARGEST_TEXT_FILE)
    wanted = [*_COLUMNS, *_SOURCE_CLIP, *_CONTROL_COLUMNS]
    try:
        columns = [name for name in pq.read_schema(path).names if _column(name) in wanted]
        return numbered("row", pq.read_table(path, columns=columns).to_pylist() if columns else [{"": True}])
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the prompts in {path}: {error}") from error


def _cells(row: Any, source: str) -> dict[str, Any]:
    """A row's values, by our names for their columns."""
    if isinstance(row, str):
        row = {"caption": row}
    if not isinstance(row, dict):
        raise InputError(f"{source}: expected a prompt or a record with a caption, not {row!r:.80}.")
    if not is_blank(row.get(None)):
        raise InputError(f"{source}: more cells than the header has. Put quotes around a prompt that holds commas.")
    cells: dict[str, Any] = {}
    for name, value in row.items():
        if not name or is_blank(value):
            continue
        if (column := _column(name)) in _COLUMNS and column in cells and cells[column] != _trimmed(value):
            raise InputError(f"{source}: {name} and another column both set {column}. Keep one of them.")
        cells[column] = _trimmed(value)
    return cells


def _prompt(cells: dict[str, Any], source: str, folder: Path, with_media: bool) -> Prompt:
    if "caption" not in cells:
        raise InputError(f"{source}: no caption. The prompt goes in a column called caption, named in the first row.")
    if with_media and (controls := [name for name in _CONTROL_COLUMNS if name in cells]):
        raise InputError(
            f"{source}: {controls[0]} is set, and only text and image_path can be sampled from. Remove it."
        )
    own = {name: cells.get(name) for name in _COLUMNS} | {"source": source}
    if cells.keys() & set(_SOURCE_CLIP):
        # FastVideo's rows describe the clip that the caption came from: its own rate, and 0 for a size not known.
        own |= {"fps": None} | {name: own[name] or None for name in ("height", "width", "num_frames")}
    prompt = Prompt.parse(own if with_media else own | {"image_path": None}, source)
    return prompt.changed(source, image_path=prompt.image_path and folder / on_disk(prompt.image_path, "An image"))


def _check_spelling(names: set[str], source: str) -> None:
    for name in sorted(names):
        close = difflib.get_close_matches(name, [*_COLUMNS, *SYNONYMS], 1, cutoff=0.88)
        if close and _column(close[0]) != "caption":
            raise InputError(f"{source}: there is no setting '{name}'. Did you mean '{close[0]}'? If not, rename it.")


def _column(name: str) -> str:
    return SYNONYMS.get(column_name(name), column_name(name))


def _trimmed(value: Any) -> Any:
    return value.strip() if isinstance(value, str) else value
