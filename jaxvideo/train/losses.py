"""What a method gives the step, and what the step gives back to each of its losses."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from jaxtyping import Array, Float

from jaxvideo.attention import Cache, Pattern
from jaxvideo.diffusion.guidance import Velocity
from jaxvideo.models.family import BlockDenoiser
from jaxvideo.train.draws import Draws

Metrics = dict[str, Array]


@dataclass(frozen=True)
class Microbatch:
    stored: Float[Array, "b c t h w"] | None
    """The rows' latents as they are stored. None if the method reads only text."""
    normalise: Callable[[Array], Array]
    shape: tuple[int, ...]
    """[C, T, H, W] of one sample, stored or generated."""
    text: Float[Array, "b s d"]
    """Where the caption was dropped, what stands for none."""
    negative_text: Float[Array, "rows d"] | None
    """What the teacher is guided away from, if it is guided."""
    draws: Draws
    choices: Any
    """Those of this iteration's `Turn`."""
    audio: Float[Array, "b c t bins"] | None = None
    """Normalised, if the sound trains. The learner then takes `Streams` of it and the video."""

    @property
    def latents(self) -> Float[Array, "b c t h w"]:
        """Normalised."""
        assert self.stored is not None, "the method must say that it needs latents"
        return self.normalise(self.stored)


class Networks(Protocol):
    """The roles' denoisers, with the weights that they had at the start of the iteration."""

    @property
    def learner(self) -> Velocity:
        """The role that this loss updates. No other call carries gradient."""
        ...

    def frozen(self, role: str, *, average: bool = False) -> Velocity:
        """Any role, or its EMA. Of two experts, each sample gets the one that serves its timestep."""
        ...

    def by_block(self, *, learning: bool) -> BlockDenoiser:
        """A causal student, for a block at a time. With `learning` it is the learner."""
        ...

    def empty_cache(self, latent_shape: Sequence[int]) -> Cache:
        """The student's, for latents of shape [B, C, T, H, W]."""
        ...


@dataclass(frozen=True)
class Turn:
    """What the host decides for one loss in one iteration, for all its samples."""

    choices: Any = None
    """A pytree of numbers. New values do not compile again."""
    timestep: float | None = None
    """One at which the learner is called, if one of two experts serves all its calls: only that one then runs.

    With None both learn, each from the samples whose timesteps it serves.
    """
    frozen_passes: Mapping[str, float] = field(default_factory=dict)
    """Calls of each role without gradient, for counting FLOPs."""


@dataclass(frozen=True)
class Loss:
    role: str
    """The role that this loss updates."""
    compute: Callable[[Networks, Microbatch], Array | tuple[Array, Metrics]]
    """The mean loss over the microbatch's samples, alone or with more values to log."""
    plan: Callable[[int, np.random.Generator], Turn] = lambda step, rng: Turn()
    every: int = 1
    """It runs at the multiples of this."""
    attends: Callable[[Pattern], Pattern] = lambda pattern: pattern
    """The learner's pattern, given its role's."""
    blocks: int | None = None
    """For planning: how many blocks the learner takes one at a time, behind a cache of the whole clip."""
