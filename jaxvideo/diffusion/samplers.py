"""Samplers. Each is a table of coefficients, worked out in float64, for one shared update rule."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxvideo.diffusion.noise import HORIZON, shifted, snap
from jaxvideo.diffusion.streams import Latents


class Step(NamedTuple):
    """One evaluation of the network, and how its result moves the sample."""

    timestep: float
    level: float
    correct: np.ndarray
    """Weights of the predicted sample, the previous corrected one, and the three latest clean estimates."""
    predict: np.ndarray
    """Weights of the corrected sample, the two latest clean estimates, and fresh noise."""


class SolverState(NamedTuple):
    sample: Latents
    """What the network sees next; after the last step, the result."""
    corrected: Latents
    estimate: Latents
    earlier_estimate: Latents

    @classmethod
    def start(cls, noise: Latents) -> "SolverState":
        return cls(noise, noise, noise, noise)  # the first step gives the history no weight


def advance(state: SolverState, step: Step, velocity: Latents, fresh_noise: Latents) -> SolverState:
    """Apply one step, given the velocity at `state.sample`."""
    estimate = _mix((1.0, -step.level), state.sample, velocity)
    corrected = _mix(step.correct, state.sample, state.corrected, estimate, state.estimate, state.earlier_estimate)
    sample = _mix(step.predict, corrected, estimate, state.estimate, fresh_noise)
    return SolverState(sample, corrected, estimate, state.estimate)


def euler(steps: int, shift: float) -> list[Step]:
    """Euler steps on diffusers' grid, whose last level is shifted twice."""
    return euler_on(shifted(np.linspace(1, shifted(np.array(1 / HORIZON), shift), steps), shift))


def stretched(steps: int, shift: float, last_level: float | None) -> list[Step]:
    """Euler steps on an even grid, shifted and then stretched so that the last evaluation is at `last_level`."""
    levels = shifted(np.linspace(1, 1 / steps, steps), shift)
    if last_level and steps > 1:
        levels = 1 - (1 - levels) * (1 - last_level) / (1 - levels[-1])
    return euler_on(levels)


def euler_on(levels: np.ndarray) -> list[Step]:
    return [
        _step(HORIZON * level, level, predict=(after / level, 1 - after / level, 0, 0))
        for level, after in zip(levels, [*levels[1:], 0], strict=True)
    ]


def renoise(timesteps: Sequence[float], shift: float, boundary: float | None = None) -> list[Step]:
    """Few-step sampling of a distilled model: estimate the clean sample, then noise it afresh to the next level.

    Above a `boundary`, as in causal models of two experts, the estimate is of the sample at that level instead.
    """
    levels = snap(np.array(timesteps), shift)

    def prediction(timestep: float, level: float, next_timestep: float, after: float) -> Sequence[float]:
        if boundary is None or timestep < HORIZON * boundary:
            return 0, 1 - after, 0, after
        goal = float(snap(np.array(HORIZON * boundary), shift))
        kept = (1 - after) / (1 - goal) if next_timestep >= HORIZON * boundary else 1
        fresh = np.sqrt(max(0, after**2 - (kept * goal) ** 2)) if kept != 1 else 0
        return kept * goal / level, kept * (1 - goal / level), 0, fresh

    rows = zip(timesteps, levels, [*timesteps[1:], 0], [*levels[1:], 0], strict=True)
    return [_step(*row[:2], prediction(*row)) for row in rows]


def unipc(steps: int, shift: float) -> list[Step]:
    """Second-order UniPC (bh2, with its corrector) on diffusers' grid."""
    levels = shifted(np.linspace(1, 1 / HORIZON, steps + 1)[:-1], shift)
    levels[0] -= 1e-6  # the log signal-to-noise ratio of pure noise is infinite
    return unipc_on(levels)


def unipc_at(timesteps: np.ndarray) -> list[Step]:
    """UniPC at exactly these timesteps."""
    steps = unipc_on(np.minimum(timesteps / HORIZON, 1 - 1e-6))
    return [step._replace(timestep=float(timestep)) for step, timestep in zip(steps, timesteps, strict=True)]


def unipc_on(levels: np.ndarray) -> list[Step]:
    timesteps = np.floor(HORIZON * levels)
    sigma = levels.astype(np.float32).astype(np.float64)  # as the reference stores them, which matters next to 1
    log_snr = np.log(1 - sigma) - np.log(sigma)

    def first_order(to: int) -> tuple[float, float, float]:
        """From level `to - 1`: the sample's weight, the clean estimate's weight, and the step in log SNR."""
        h = log_snr[to] - log_snr[to - 1]
        return sigma[to] / sigma[to - 1], -(1 - sigma[to]) * np.expm1(-h), h

    def correction(j: int) -> Sequence[float]:
        if j == 0:
            return _UNCORRECTED
        keep, gain, h = first_order(j)
        newest, oldest = 0.5, 0.0
        if j >= 2:
            ratio, decay = (log_snr[j - 2] - log_snr[j - 1]) / h, np.expm1(-h)
            g1 = -decay / h - 1
            g2 = -g1 / h - 0.5
            a1 = (g1 - 2 * g2) / (decay * (1 - ratio))
            newest, oldest = g1 / decay - a1, a1 / ratio
        return 0, keep, gain * newest, gain * (1 - newest - oldest), gain * oldest

    def prediction(j: int) -> Sequence[float]:
        if j == len(sigma) - 1:
            return 0, 1, 0, 0
        keep, gain, h = first_order(j + 1)
        older = 0.5 * h / (log_snr[j - 1] - log_snr[j]) if j else 0.0
        return keep, gain * (1 - older), gain * older, 0

    return [_step(timesteps[j], sigma[j], prediction(j), correction(j)) for j in range(len(sigma))]


_UNCORRECTED = (1, 0, 0, 0, 0)


def _step(timestep: float, level: float, predict: Sequence[float], correct: Sequence[float] = _UNCORRECTED) -> Step:
    return Step(float(timestep), float(level), np.array(correct, np.float32), np.array(predict, np.float32))


def _mix(weights: Sequence[float] | np.ndarray, *terms: Latents) -> Latents:
    return jax.tree.map(lambda *leaves: sum(weights[i] * leaf for i, leaf in enumerate(leaves)), *terms)
