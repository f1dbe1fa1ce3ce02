"""The sampling record: how a set of weights is meant to be sampled. Training, validation and generation share it."""

import logging
import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from jaxvideo.attention import CausalPattern, Pattern, Visibility, dense_pattern, sparse_pattern
from jaxvideo.diffusion import samplers
from jaxvideo.diffusion.guidance import JointGuidance
from jaxvideo.diffusion.noise import HORIZON
from jaxvideo.errors import InputError
from jaxvideo.media import check_video_size
from jaxvideo.models.family import Family
from jaxvideo.models.folder import ModelFolder
from jaxvideo.models.geometry import LatentGeometry
from jaxvideo.models.json_files import read_json
from jaxvideo.models.matrices import Quant
from jaxvideo.runs.settings import Settings
from jaxvideo.storage import AnyPath

logger = logging.getLogger(__name__)

RECORD_FILE = "jaxvideo.json"
SCHEDULER_FILE = "scheduler/scheduler_config.json"
VERSION = 1
_MOST_TOKENS = 2**21  # 28 times those of 81 frames at 720p

Sparsity = Annotated[float, Field(ge=0, lt=1)]
Shift = Annotated[float, Field(ge=0.01, le=1000)]
_TileSide = Annotated[int, Field(gt=0, le=256)]
Tile = tuple[_TileSide, _TileSide, _TileSide]
RopePolicy = Literal["absolute", "relativistic"]
StepCount = Annotated[int, Field(ge=1, le=1000)]

# For each solver: diffusers' class, its key for the shift, the settings that our solver assumes (diffusers'
# defaults), and those that it assumes against the defaults.
_FLOW_GRID = {
    "num_train_timesteps": 1000,
    "use_karras_sigmas": False,
    "use_exponential_sigmas": False,
    "use_beta_sigmas": False,
}
_PLAIN_GRID = _FLOW_GRID | {"use_dynamic_shifting": False, "shift_terminal": None}
_EULER = "FlowMatchEulerDiscreteScheduler"
_EULER_DEFAULTS = {"invert_sigmas": False, "stochastic_sampling": False}
_UNIPC_DEFAULTS = {
    "solver_order": 2,
    "solver_type": "bh2",
    "predict_x0": True,
    "lower_order_final": True,
    "final_sigmas_type": "zero",
    "thresholding": False,
    "disable_corrector": [],
}
_USUAL_SOLVERS = ("unipc", "euler")
_SCHEDULERS: dict[str, tuple[str, str, dict[str, Any], dict[str, Any]]] = {
    "unipc": (
        "UniPCMultistepScheduler",
        "flow_shift",
        _PLAIN_GRID | _UNIPC_DEFAULTS,
        {"prediction_type": "flow_prediction", "use_flow_sigmas": True},
    ),
    "euler": (_EULER, "shift", _PLAIN_GRID | _EULER_DEFAULTS, {}),
    "stretched": (_EULER, "shift", _FLOW_GRID | _EULER_DEFAULTS | {"time_shift_type": "exponential"}, {}),
}


class Stretch(Settings):
    """The grid of the `stretched` solver, under the keys and with the defaults of diffusers' scheduler."""

    use_dynamic_shifting: bool = False
    """Whether the shift follows the number of tokens: its log is a line through the two points below."""
    base_image_seq_len: PositiveInt = 256
    base_shift: float = 0.5
    max_image_seq_len: PositiveInt = 4096
    max_shift: float = 1.15
    shift_terminal: Annotated[float, Field(ge=0, lt=1)] | None = None

    @model_validator(mode="after")
    def _has_two_points(self) -> Self:
        if self.max_image_seq_len <= self.base_image_seq_len:
            raise ValueError("max_image_seq_len must be above base_image_seq_len")
        return self

    def steps(self, count: int, shift: float, tokens: int) -> list[samplers.Step]:
        if self.use_dynamic_shifting:
            along = (tokens - self.base_image_seq_len) / (self.max_image_seq_len - self.base_image_seq_len)
            shift = math.exp(self.base_shift + along * (self.max_shift - self.base_shift))
        return samplers.stretched(count, shift, self.shift_terminal)


class Causal(Settings):
    """How a causal model makes a clip. Lengths are in latent frames."""

    num_frames_per_block: PositiveInt
    local_attn_size: PositiveInt
    """All that a frame sees, its own block and the sinks included."""
    sink_size: NonNegativeInt = 0
    rope_cache_policy: RopePolicy = "absolute"
    context_noise: Annotated[float, Field(ge=0, le=HORIZON)] = 0.0
    """The timestep at which a finished block enters the cache."""
    first_block: PositiveInt | None = None

    @model_validator(mode="after")
    def _the_window_holds_a_block(self) -> Self:
        self.check_window(self.num_frames_per_block)
        return self

    @property
    def visibility(self) -> Visibility:
        renumbered = self.rope_cache_policy == "relativistic"
        return Visibility(self.num_frames_per_block, self.local_attn_size, self.sink_size, renumbered)

    def blocks(self, frames: int) -> list[range]:
        rule = self.visibility
        return rule.blocks(frames, self.first_block) if self.first_block else rule.rollout_blocks(frames)

    def nearest_lengths(self, frames: int) -> list[int]:
        """The nearest lengths below and above that the blocks split evenly; just `frames` if they split that."""
        first, size = self.first_block or self.num_frames_per_block, self.num_frames_per_block
        return sorted({max(first, frames - (frames - first) % size), frames + (first - frames) % size})

    def check_window(self, block: int) -> None:
        if self.local_attn_size < (least := self.sink_size + block):
            raise InputError(
                f"local_attn_size {self.local_attn_size} cannot hold {self.sink_size} sink frames and a block of "
                f"{block}. Use {least} or more."
            )


class SamplingRecord(Settings):
    solver: Literal["unipc", "euler", "stretched", "phased", "renoise"]
    shift: PositiveFloat
    stretch: Stretch | None = None
    steps: StepCount = 50
    timesteps: tuple[Annotated[float, Field(gt=0, le=1000)], ...] | None = None
    """A distilled model's. `renoise` and `phased` visit them all, and the others `steps` of them, evenly."""
    guidance: Annotated[float, Field(ge=0)] = 5.0
    guidance_2: Annotated[float, Field(ge=0)] | None = None
    """For the low-noise expert, if it differs."""
    joint_guidance: JointGuidance | None = None
    """For a model with sound. Like the negative prompt, it counts only while `guidance` is above 1."""
    negative_prompt: str = ""
    height: PositiveInt
    width: PositiveInt
    num_frames: PositiveInt
    fps: PositiveFloat
    sparsity: Sparsity | None = None
    """None is dense attention. 0 keeps every tile but still adds the gated coarse branch."""
    tile: Tile = (4, 4, 4)
    causal: Causal | None = None
    quant: Quant | None = None
    """The 8-bit type of the blocks' matrix products."""

    @model_validator(mode="after")
    def _attention_is_of_one_kind(self) -> Self:
        if self.causal and self.sparsity is not None:
            raise ValueError("causal attention cannot also be sparse. Use a dense model, with no sparsity.")
        return self

    @model_validator(mode="after")
    def _steps_fit_the_solver(self) -> Self:
        if self.solver not in _USUAL_SOLVERS and self.has_fixed_steps != (self.timesteps is not None):
            raise ValueError(f"the {self.solver} solver {'needs' if self.has_fixed_steps else 'takes no'} timesteps")
        if self.timesteps is not None:
            if self.has_fixed_steps and len(self.timesteps) != self.steps:
                raise ValueError(f"this model is distilled for {len(self.timesteps)} steps. Leave steps unset.")
            if len(self.timesteps) < self.steps:
                raise ValueError(f"this model is distilled for at most {len(self.timesteps)} steps. Use fewer.")
        return self

    @property
    def has_fixed_steps(self) -> bool:
        return self.solver in ("phased", "renoise")

    @classmethod
    def of(cls, family: Family) -> "SamplingRecord":
        """A model's own record, else its published settings, else what diffusers would do with its scheduler file."""
        if (path := family.folder.path / RECORD_FILE).exists():
            return cls.from_stored(read_json(path), path)
        settings = dict(family.default_settings)
        if "shift" not in settings:
            settings |= _read_scheduler(family.folder, [settings["solver"]] if "solver" in settings else _USUAL_SOLVERS)
        return cls.parse(settings, path.parent)

    @classmethod
    def from_stored(cls, stored: Any, source: AnyPath) -> "SamplingRecord":
        check_version(stored, VERSION, source)
        return cls.parse({key: value for key, value in stored.items() if key != "version"}, source)

    def stored(self) -> dict[str, Any]:
        return {"version": VERSION} | self.model_dump(mode="json")

    def keeping_gate(self, family: Family) -> "SamplingRecord":
        """Weights trained with a gate are another model without it, so they never run as plain dense attention."""
        if self.sparsity is not None or not family.has_gate:
            return self
        name = family.folder.name
        if not family.usual_sparsity:
            logger.warning("%s has a sparse-attention gate but records no sparsity: keeping every tile.", name)
        return self.changed(name, sparsity=family.usual_sparsity)

    def rescheduled(
        self, source: str, solver: str | None, shift: float | None, timesteps: Sequence[float] | None
    ) -> "SamplingRecord":
        """With those of the three that are given. Timesteps are as the network sees them, so no shift moves them."""
        own = self.model_dump()
        if timesteps:
            own |= {"timesteps": timesteps, "steps": len(timesteps)}
            own["solver"] = "euler" if self.solver == "stretched" else self.solver
        elif self.timesteps and shift not in (None, self.shift):
            raise InputError(f"{source}: this model has fixed timesteps, which no shift moves. Give timesteps instead.")
        if shift and self.stretch:
            own["stretch"]["use_dynamic_shifting"] = False
        return self.parse(own | {"solver": solver or own["solver"], "shift": shift or self.shift}, source)

    def check_size(self, geometry: LatentGeometry) -> None:
        """Refuse a size that the model cannot take, or that no device could. A causal model sees only its window."""
        frames, *frame = geometry.token_grid(geometry.latent_shape(self.num_frames, self.height, self.width))
        tokens = math.prod(frame) * (min(frames, self.causal.local_attn_size) if self.causal else frames)
        if tokens > _MOST_TOKENS:
            raise InputError(
                f"{self.num_frames} frames of {self.height} x {self.width} are {tokens:,} tokens, and the most is "
                f"{_MOST_TOKENS:,}. Use fewer frames or a smaller size."
            )
        check_video_size(1 if self.causal else self.num_frames, self.height, self.width)

    def guidance_of(self, expert: int) -> float:
        return self.guidance_2 if expert and self.guidance_2 is not None else self.guidance

    def pattern(self, grid: tuple[int, int, int]) -> Pattern:
        if self.causal:
            return CausalPattern(grid, "auto", self.causal.visibility)
        return dense_pattern(grid) if self.sparsity is None else sparse_pattern(grid, self.tile, self.sparsity)

    def schedule(self, boundary: float | None = None, tokens: int = 0) -> list[samplers.Step]:
        if self.solver == "stretched":
            return (self.stretch or Stretch()).steps(self.steps, self.shift, tokens)
        if self.timesteps is None:
            return (samplers.unipc if self.solver == "unipc" else samplers.euler)(self.steps, self.shift)
        if self.solver == "renoise":
            return samplers.renoise(self.timesteps, self.shift, boundary if self.causal else None)
        visited = np.arange(self.steps) * len(self.timesteps) // self.steps
        timesteps = np.array(self.timesteps)[visited]
        return samplers.unipc_at(timesteps) if self.solver == "unipc" else samplers.euler_on(timesteps / HORIZON)

    def scheduler_config(self) -> dict[str, Any]:
        """The diffusers scheduler that samples as this record does; for a distilled model, one with its shift."""
        name, shift_key, defaults, required = _SCHEDULERS.get(self.solver, _SCHEDULERS["euler"])
        stretch = self.stretch.model_dump() if self.stretch and self.solver == "stretched" else {}
        return {"_class_name": name, shift_key: self.shift} | defaults | required | stretch


def check_version(stored: Any, newest: int, source: AnyPath) -> None:
    version = stored.get("version") if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{source} has no format version, so jaxvideo did not write it.")
    if version > newest:
        raise InputError(f"{source} has format version {version}, and this release reads {newest}. Upgrade jaxvideo.")


def _read_scheduler(folder: ModelFolder, solvers: Sequence[str]) -> dict[str, Any]:
    stored, path = folder.config(SCHEDULER_FILE), folder.path / SCHEDULER_FILE
    for solver in solvers:
        name, shift_key, defaults, required = _SCHEDULERS[solver]
        if stored.get("_class_name") == name:
            for key, value in (defaults | required).items():
                if (given := stored.get(key, defaults.get(key))) != value:
                    raise InputError(f"{path}: {key} is {given}, and jaxvideo samples only with {value}.")
            stretch = {key: stored.get(key) for key in Stretch.model_fields} if solver == "stretched" else None
            return {"solver": solver, "shift": stored.get(shift_key, 1.0), "stretch": stretch}
    known = " or ".join(_SCHEDULERS[solver][0] for solver in solvers)
    raise InputError(f"{path}: {stored.get('_class_name')} is not supported. Use {known}.")
