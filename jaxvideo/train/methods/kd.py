"""ODE initialisation: from a state on one of the teacher's trajectories, the student learns to jump to its end."""

import itertools
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array
from pydantic import BeforeValidator, Field, NonNegativeFloat, model_validator

from jaxvideo.diffusion.noise import HORIZON, expert_span
from jaxvideo.errors import InputError
from jaxvideo.runs.record import StepCount
from jaxvideo.train.field_types import as_list
from jaxvideo.train.losses import Loss, Microbatch, Networks, Turn
from jaxvideo.train.methods.base import Method, Prepared, Setup

if TYPE_CHECKING:
    from jaxvideo.data.source import IndexedSource
    from jaxvideo.train.cast import Cast


class Kd(Method):
    target: str = Field("kd", alias="_target_")
    roles: ClassVar = ("student", "teacher")
    frozen_roles: ClassVar = ("teacher",)
    preparing_roles: ClassVar = ("teacher",)

    causal: bool = False
    """A causal student, with a level drawn for each block."""
    t_list: Annotated[tuple[Annotated[float, Field(ge=0, le=HORIZON)], ...], BeforeValidator(as_list)] | None = None
    """The student's timesteps, then 0. Each must be within 1.5 of a state, whose exact level is then used."""
    student_sample_steps: StepCount | None = None
    """Without `t_list`: how many states (4), evenly spread over the teacher's steps."""
    teacher_inference_steps: StepCount = 48
    teacher_guidance_scale: NonNegativeFloat = 1.0
    negative_prompt: str | None = None
    """By default the teacher's."""
    trajectories_per_prompt: Annotated[int, Field(gt=0, le=2**16)] = 1
    teacher_path_cache: str | None = None
    """The folder of trajectories; by default the run folder's name and `-trajectories`."""

    @model_validator(mode="after")
    def _steps_are_in_order(self) -> Self:
        if self.t_list is not None:
            if len(self.t_list) < 2 or self.t_list[-1] or any(b >= a for a, b in itertools.pairwise(self.t_list)):
                raise ValueError("t_list must fall from noise to a final 0, as 1000, 937, 833, 625, 0 does")
            if self.student_sample_steps not in (None, len(self.t_list) - 1):
                raise ValueError(f"t_list has {len(self.t_list) - 1} steps. Set student_sample_steps to that.")
        return self

    @property
    def latents_needed_by(self) -> None:
        return None

    @property
    def causal_settings(self) -> dict[str, Any] | None:
        return {} if self.causal else None

    def idle_keys(self) -> dict[str, str]:
        if self.teacher_guidance_scale > 1:
            return {}
        return {
            "teacher_guidance_scale": "guides only above 1",
            "negative_prompt": "needs a teacher_guidance_scale above 1",
        }

    def prepare(self, setup: Setup, cast: "Cast", rows: "IndexedSource") -> Prepared:
        from jaxvideo.train.trajectory_making import open_trajectories  # it imports this module

        source = open_trajectories(self, setup, cast, rows)
        return Prepared(self.changed("method", t_list=[*source.timesteps, 0]), source, len(source.timesteps) + 1)

    def sampling(self, shift: float, step: int) -> dict[str, Any]:
        timesteps = self._timesteps.tolist()
        return {"solver": "renoise", "timesteps": timesteps, "steps": len(timesteps), "guidance": 1.0}

    def losses(self, setup: Setup) -> list[Loss]:
        if (validation := setup.config.callbacks.validation) and validation.data_path:
            raise InputError("callbacks.validation.data_path is set, but kd has no held-out loss. Remove it.")
        block = setup.masked_visibility.block if self.causal else None
        timesteps = self._timesteps.astype(np.float32)

        def plan(step: int, rng: np.random.Generator) -> Turn:
            span = expert_span(timesteps, setup.boundaries.values(), rng)
            return Turn(span, timesteps[span.first])

        def loss(networks: Networks, batch: Microbatch) -> Array:
            assert batch.stored is not None
            states = rearrange(batch.stored, "b (state c) t h w -> state b c t h w", state=len(timesteps) + 1)
            frames = batch.shape[1]
            index = batch.choices.entry_at(batch.draws.uniform_by_block("level", frames, block or frames))
            by_frame = index[:, None, :, None, None]
            noisy = jnp.take_along_axis(states, by_frame[None], axis=0)[0]
            velocity = networks.learner(noisy, jnp.asarray(timesteps)[index if block else index[:, :1]], batch.text)
            return 0.5 * jnp.mean(
                jnp.square(noisy - jnp.asarray(timesteps / HORIZON)[by_frame] * velocity - states[-1])
            )

        return [Loss("student", loss, plan)]

    @property
    def step_count(self) -> int:
        return len(self.t_list) - 1 if self.t_list else self.student_sample_steps or 4

    @property
    def _timesteps(self) -> np.ndarray:
        """Until `prepare` has found the stored ones, as for a plan, any of the right number do."""
        return np.array(self.t_list[:-1]) if self.t_list else np.linspace(HORIZON, 0, self.step_count, endpoint=False)
