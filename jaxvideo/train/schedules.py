"""What changes with the step number: the learning rate, the sparsity and the EMA's decay. Steps count from 1."""

import math
from typing import Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from jaxvideo.runs.settings import Settings

_POLYNOMIAL_END_RATE = 1e-7

SchedulerName = Literal[
    "constant",
    "constant_with_warmup",
    "linear",
    "cosine",
    "cosine_with_min_lr",
    "cosine_with_restarts",
    "polynomial",
    "piecewise_constant",
    "multistep",
]
WITH_WARMUP = {"constant": "constant_with_warmup", "piecewise_constant": "multistep"}
"""The schedulers that have no warm-up, and their twins that do."""


class LearningRateSchedule(Settings):
    learning_rate: PositiveFloat = 1e-5
    """With a LoRA the default is 1e-4. It is not scaled by the batch size."""
    lr_scheduler: SchedulerName = "constant"
    lr_warmup_steps: NonNegativeInt = 0
    """Of a linear rise from 0. With any, `constant` becomes `constant_with_warmup`, and `piecewise_constant`
    `multistep`."""
    lr_num_cycles: NonNegativeFloat = 1
    """For `cosine_with_restarts`."""
    lr_power: NonNegativeFloat = 1
    """For `polynomial`, which falls to 1e-7."""
    min_lr_ratio: NonNegativeFloat = 0.5
    """For `cosine_with_min_lr`: a floor under the cosine."""
    lr_milestones: tuple[NonNegativeInt, ...] = ()
    """For `multistep` and `piecewise_constant`: the steps at which the rate is multiplied by `lr_gamma`."""
    lr_gamma: PositiveFloat = 0.1

    @model_validator(mode="after")
    def _schedule_is_complete(self) -> Self:
        if self.lr_scheduler == "polynomial" and self.learning_rate <= _POLYNOMIAL_END_RATE:
            raise ValueError(f"the polynomial schedule ends at {_POLYNOMIAL_END_RATE}. Raise learning_rate above that.")
        if (self.lr_scheduler in ("piecewise_constant", "multistep")) != bool(self.lr_milestones):
            raise ValueError("lr_milestones and an lr_scheduler of piecewise_constant or multistep go together")
        return self

    def rate(self, step: int, last_step: int) -> float:
        done, warmup = step - 1, self.lr_warmup_steps
        if done < warmup and self.lr_scheduler not in WITH_WARMUP:
            return self.learning_rate * done / warmup
        progress = min(1, (done - warmup) / max(1, last_step - warmup))
        match self.lr_scheduler:
            case "constant" | "constant_with_warmup":
                factor = 1.0
            case "linear":
                factor = 1 - progress
            case "cosine":
                factor = _half_cosine(progress)
            case "cosine_with_min_lr":
                factor = max(self.min_lr_ratio, _half_cosine(progress))
            case "cosine_with_restarts":
                factor = _half_cosine(self.lr_num_cycles * progress % 1) if progress < 1 else 0.0
            case "polynomial":
                end = _POLYNOMIAL_END_RATE / self.learning_rate
                factor = end + (1 - end) * (1 - progress) ** self.lr_power
            case "piecewise_constant" | "multistep":
                factor = self.lr_gamma ** sum(milestone <= done for milestone in self.lr_milestones)
        return self.learning_rate * factor


def sparsity_at(step: int, final: float, ramp: tuple[float, int] | None) -> float:
    if ramp is None:
        return final
    rise, interval = ramp
    return min(final, round(rise * (step // interval), 12))  # 30 rises of 0.03 must reach 0.9


def ema_decay_at(step: int, decay: float, start: int) -> float:
    """0 up to the start, which keeps the average equal to the weights."""
    return decay if step > max(start, 1) else 0.0


def default_ema_decay(last_step: int) -> float:
    """Averages over about a tenth of the run."""
    return max(0.0, min(0.9999, 1 - 10 / last_step))


def _half_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
