"""The settings that DMD2 and self-forcing share."""

import itertools
import math
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from jaxvideo.diffusion.noise import HORIZON, Levels, shifted
from jaxvideo.runs.settings import Settings
from jaxvideo.train.distribution_matching import DistributionMatching
from jaxvideo.train.field_types import Betas, Chance, as_list
from jaxvideo.train.losses import Loss
from jaxvideo.train.methods.base import Guidance, Method, Setup
from jaxvideo.train.rollouts import Rollout
from jaxvideo.train.schedules import SchedulerName

_MODE_SYNONYMS = {"sim": "simulate", "data": "data_latent", "vae_latent": "data_latent"}
RolloutMode = Annotated[
    Literal["simulate", "data_latent"], BeforeValidator(lambda mode: _MODE_SYNONYMS.get(str(mode), mode))
]


class Unconditional(Settings):
    """What the teacher's second pass sees in place of the prompt."""

    text: Literal["negative_prompt", "zero", "keep"] = "negative_prompt"
    """`keep` is the prompt itself, which cancels guidance."""

    @model_validator(mode="before")
    @classmethod
    def _without_other_channels(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        others = {key: value for key, value in given.items() if key != "text"}
        if (on_missing := others.pop("on_missing", None) or "error") not in ("error", "ignore"):
            raise ValueError(f"on_missing is {on_missing!r}. Use error or ignore.")
        for channel, action in others.items():
            if action != "keep" and on_missing == "error":
                raise ValueError(f"the model has no channel '{channel}'. Remove it, or set on_missing to ignore.")
        return {"text": given.get("text")}


class Matching(Method):
    roles: ClassVar = ("student", "teacher", "critic")
    frozen_roles: ClassVar = ("teacher",)

    dmd_denoising_steps: Annotated[
        tuple[Annotated[float, Field(gt=0, le=HORIZON)], ...], BeforeValidator(as_list), Field(min_length=1)
    ] = (1000, 757, 522)
    """The student's timesteps, falling."""
    warp_denoising_step: bool = False
    """Apply the flow shift to them."""
    generator_update_interval: PositiveInt = 1
    """The student moves at its multiples. The critic and the EMA move at every step."""
    real_score_guidance_scale: NonNegativeFloat = 1.0
    """The teacher's guidance; 1 is none."""
    cfg_uncond: Unconditional = Unconditional()
    negative_prompt: str | None = None
    """By default the teacher's."""
    min_timestep_ratio: Chance = 0.0
    """With the next, it clamps the timesteps at which samples are judged."""
    max_timestep_ratio: Chance = 1.0
    fake_score_learning_rate: PositiveFloat | None = None
    """The critic's, as are the next two. By default the student's."""
    fake_score_betas: Betas | None = None
    fake_score_lr_scheduler: SchedulerName | None = None

    @model_validator(mode="after")
    def _levels_are_in_order(self) -> Self:
        steps = self.dmd_denoising_steps
        if any(later >= earlier for earlier, later in itertools.pairwise(steps)):
            listed = ", ".join(f"{step:g}" for step in steps)
            raise ValueError(f"dmd_denoising_steps must fall from noise to clean, as 1000, 757, 522 do, not {listed}")
        if self.min_timestep_ratio >= self.max_timestep_ratio:
            raise ValueError("min_timestep_ratio must be below max_timestep_ratio")
        return self

    def optimiser_changes(self, role: str) -> dict[str, Any]:
        own = {name: getattr(self, f"fake_score_{name}") for name in ("learning_rate", "betas", "lr_scheduler")}
        return own if role == "critic" else {}

    def idle_keys(self) -> dict[str, str]:
        if self.real_score_guidance_scale == 1:
            names = ("negative_prompt", *["cfg_uncond.text"] * (self.cfg_uncond.text == "zero"))
            return dict.fromkeys(names, "needs a real_score_guidance_scale other than 1")
        return (
            {}
            if self.cfg_uncond.text == "negative_prompt"
            else {"negative_prompt": "needs cfg_uncond.text negative_prompt"}
        )

    def teacher_guidance(self, negative_prompt: str) -> Guidance:
        scale = self.real_score_guidance_scale
        text = negative_prompt if self.negative_prompt is None else self.negative_prompt
        return {"negative_prompt": Guidance(scale, text), "zero": Guidance(scale), "keep": Guidance()}[
            self.cfg_uncond.text
        ]

    def sampling(self, shift: float, step: int) -> dict[str, Any]:
        timesteps = self.student_timesteps(shift).tolist()
        return {"solver": "renoise", "timesteps": timesteps, "steps": len(timesteps), "guidance": 1.0}

    def student_timesteps(self, shift: float) -> np.ndarray:
        listed = np.array(self.dmd_denoising_steps, np.float64)
        return np.minimum(HORIZON * shifted(listed / HORIZON, shift), HORIZON) if self.warp_denoising_step else listed

    def score_timesteps(self, shift: float) -> np.ndarray:
        """Equally likely. Those out of bounds pile up on the bound."""
        least, most = (math.floor(HORIZON * ratio) for ratio in (self.min_timestep_ratio, self.max_timestep_ratio))
        return np.clip(HORIZON * shifted(np.arange(HORIZON) / HORIZON, shift), least, most)

    def student_levels(self, shift: float) -> Levels:
        return Levels.of(self.student_timesteps(shift), shift)

    def losses_on(self, rollout: Rollout, setup: Setup) -> list[Loss]:
        scores = Levels.of(self.score_timesteps(setup.shift), setup.shift)
        boundaries = setup.boundaries["teacher"], setup.boundaries["critic"]
        matching = DistributionMatching(rollout, scores, self.teacher_guidance("").scale, boundaries)
        return matching.losses(self.generator_update_interval)
