"""PCM: the noise range is cut into phases, and the student learns to cross each in one step."""

import re
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from jaxvideo.diffusion.guidance import Velocity, guided
from jaxvideo.diffusion.noise import HORIZON, Span, add_noise, per_sample, training_table
from jaxvideo.errors import InputError
from jaxvideo.train.losses import Loss, Metrics, Microbatch, Networks, Turn
from jaxvideo.train.methods.base import Guidance, Method, Setup

_HUBER_WIDTH = 0.001
_SQUARINGS = 10


class Solver(NamedTuple):
    """The teacher's Euler steps, in order of rising noise."""

    levels: np.ndarray
    next_levels: np.ndarray
    """Where each step lands."""

    def boundaries(self, phases: int) -> np.ndarray:
        """The last step of each phase."""
        return np.arange(phases) * len(self.levels) // phases

    def phase_ends(self, phases: int) -> np.ndarray:
        """For each step, the level at which its phase ends."""
        boundaries = self.boundaries(phases)
        return self.next_levels[boundaries[np.searchsorted(boundaries, np.arange(len(self.levels)), "right") - 1]]


class Pcm(Method):
    target: str = Field("pcm", alias="_target_")
    roles: ClassVar = ("student", "teacher")
    frozen_roles: ClassVar = ("teacher",)
    default_ema_decay: ClassVar = 0.95

    multi_phased_distill_schedule: str
    """`last_step-phases` pairs: `100-8,300-4` has 8 phases up to step 100, and then 4."""
    num_euler_timesteps: PositiveInt = 100
    """The teacher's steps. It must divide 1,000."""
    scheduler_type: Literal["pcm", "pcm_linear_quadratic"] = "pcm"
    """`pcm` is the shifted table of levels. The other has the shape that the next two keys give."""
    linear_quadratic_threshold: float = Field(0.025, gt=0, lt=1)
    linear_range: float = Field(0.5, ge=1 / HORIZON, lt=1)
    distill_cfg: NonNegativeFloat = 3.0
    """The teacher's guidance."""
    not_apply_cfg_solver: bool = False
    """Turns that guidance off."""
    use_ema: bool | None = None
    """Whether the target network is the EMA. By default it is, if the run keeps one."""
    pred_decay_weight: NonNegativeFloat = 0.0
    """Of a penalty on the prediction's size."""
    pred_decay_type: Literal["l1", "l2"] = "l1"
    sampling_steps: PositiveInt = 8
    """The default of a one-phase student, which can take any number."""

    @model_validator(mode="after")
    def _phases_fit_the_solver(self) -> Self:
        count, schedule = self.num_euler_timesteps, self.multi_phased_distill_schedule
        if HORIZON % count:
            raise ValueError(f"num_euler_timesteps {count} must divide {HORIZON}, as 20, 25, 40, 50 and 100 do")
        if not re.fullmatch(r"\d+-\d+(,\d+-\d+)*", "".join(schedule.split())):
            raise ValueError(
                f"multi_phased_distill_schedule must list last_step-phases, as 100-8,300-4 does, not {schedule!r}"
            )
        last_steps, phases = zip(*self._schedule, strict=True)
        if list(last_steps) != sorted(set(last_steps)):
            raise ValueError(f"the last steps of multi_phased_distill_schedule must rise, unlike {schedule!r}")
        if not 1 <= min(phases) <= max(phases) <= count:
            raise ValueError(f"multi_phased_distill_schedule must have from 1 to {count} (num_euler_timesteps) phases")
        if self.scheduler_type != "pcm" and (np.diff(np.append(self.table(1.0), 0)) >= 0).any():
            raise ValueError("linear_quadratic_threshold is too large for linear_range: the levels must fall to 0")
        return self

    def idle_keys(self) -> dict[str, str]:
        idle = {}
        if self.scheduler_type == "pcm":
            idle |= dict.fromkeys(
                ("linear_quadratic_threshold", "linear_range"), "needs scheduler_type pcm_linear_quadratic"
            )
        if not self.pred_decay_weight:
            idle["pred_decay_type"] = "needs a pred_decay_weight"
        if all(phases > 1 for _, phases in self._schedule):
            idle["sampling_steps"] = "is for a student of one phase, and others take a step for each"
        return idle

    def teacher_guidance(self, negative_prompt: str) -> Guidance:
        return Guidance(1.0 if self.not_apply_cfg_solver else self.distill_cfg)

    def sampling(self, shift: float, step: int) -> dict[str, Any]:
        solver, phases = self.solver(shift), self.phases_at(step)
        if phases == 1:
            name, steps, levels = "euler", min(self.sampling_steps, len(solver.levels)), solver.levels[::-1]
        else:
            name, steps, levels = "phased", phases, np.append(1, solver.next_levels[solver.boundaries(phases)[:0:-1]])
        return {"solver": name, "steps": steps, "timesteps": (HORIZON * levels).tolist(), "guidance": 1.0}

    def phases_at(self, step: int) -> int:
        return next((phases for last, phases in self._schedule if step <= last), self._schedule[-1][1])

    def table(self, shift: float) -> np.ndarray:
        if self.scheduler_type == "pcm":
            return training_table(shift)
        index, linear = np.arange(HORIZON), int(HORIZON * self.linear_range)
        slope = self.linear_quadratic_threshold / linear
        return 1 - slope * index - (1 - slope * HORIZON) * (np.maximum(0, index - linear) / (HORIZON - linear)) ** 2

    def solver(self, shift: float) -> Solver:
        table = self.table(shift)
        levels = table[:: HORIZON // self.num_euler_timesteps][::-1]
        return Solver(levels, np.append(table[-1], levels[:-1]))

    def losses(self, setup: Setup) -> list[Loss]:
        if any(setup.boundaries.values()):
            raise InputError("pcm cannot distill two experts, as a phase would cross from one to the other. Use dmd2.")
        solver, scale = self.solver(setup.shift), self.teacher_guidance("").scale

        def plan(step: int, rng: np.random.Generator) -> Turn:
            ends = solver.phase_ends(self.phases_at(step)).astype(np.float32)
            return Turn(ends, frozen_passes={"teacher": 1 + (scale != 1), "student": 1})

        def loss(networks: Networks, batch: Microbatch) -> tuple[Array, Metrics]:
            index = Span(0, len(solver.levels)).entry_at(batch.draws.uniform("level"))
            level, next_level = (jnp.asarray(table, jnp.float32)[index] for table in solver)
            value, prediction = consistency_loss(
                networks.learner,
                guided(networks.frozen("teacher"), batch.negative_text, scale),
                networks.frozen("student", average=self.use_ema is not False),
                add_noise(batch.latents, batch.draws.normal("noise", batch.shape), level),
                batch.text,
                (level, next_level, batch.choices[index]),
            )
            if self.pred_decay_weight:
                sizes = jnp.abs(prediction) if self.pred_decay_type == "l1" else jnp.square(prediction)
                value += self.pred_decay_weight * jnp.mean(sizes)
            return value, prediction_norms(jax.lax.stop_gradient(prediction))

        return [Loss("student", loss, plan)]

    @property
    def _schedule(self) -> list[tuple[int, int]]:
        pairs = (pair.split("-") for pair in self.multi_phased_distill_schedule.split(","))
        return [(int(last), int(phases)) for last, phases in pairs]


def consistency_loss(
    student: Velocity,
    teacher: Velocity,
    target: Velocity,
    noisy: Array,
    text: Array,
    levels: tuple[Array, Array, Array],
) -> tuple[Array, Array]:
    """The loss, and the student's prediction. `levels` has each sample's own, its next, and its phase's end."""
    level, next_level, end = levels

    def euler(denoiser: Velocity, sample: Array, start: Array, stop: Array) -> Array:
        return sample + per_sample(stop - start, sample) * denoiser(sample, HORIZON * start[:, None], text)

    prediction, stepped = euler(student, noisy, level, end), euler(teacher, noisy, level, next_level)
    # Where the teacher's step ends the phase, the target network has no way left to go.
    wanted = jax.lax.cond(jnp.all(next_level == end), lambda: stepped, lambda: euler(target, stepped, next_level, end))
    return jnp.mean(jnp.sqrt(jnp.square(prediction - wanted) + _HUBER_WIDTH**2) - _HUBER_WIDTH), prediction


def prediction_norms(prediction: Float[Array, "... h w"]) -> Metrics:
    return {
        "pred_fro_norm": jnp.mean(jnp.linalg.matrix_norm(prediction)),
        "pred_largest_singular_value": jnp.mean(_spectral_norm(prediction)),
        "pred_absolute_mean": jnp.mean(jnp.abs(prediction)),
        "pred_absolute_max": jnp.max(jnp.abs(prediction)),
    }


def _spectral_norm(matrices: Float[Array, "... h w"]) -> Array:
    """By repeated squaring, which accelerators batch. They would run an SVD of each matrix in turn."""

    def product(left: Array, right: Array) -> Array:
        return jnp.matmul(left, right, precision=jax.lax.Precision.HIGHEST)

    def of_unit_trace(matrix: Array) -> Array:
        return matrix / jnp.maximum(jnp.linalg.trace(matrix), 1e-30)[..., None, None]

    gram = product(matrices, matrices.mT)
    top = jax.lax.fori_loop(0, _SQUARINGS, lambda _, power: of_unit_trace(product(power, power)), of_unit_trace(gram))
    return jnp.sqrt(jnp.sum(gram * top, axis=(-2, -1)))
