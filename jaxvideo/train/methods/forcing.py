"""Diffusion forcing and teacher forcing: flow matching on a causal model, with a noise level for each block."""

import math
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from pydantic import Field, model_validator

from jaxvideo.attention import CausalPattern, Pattern
from jaxvideo.diffusion.noise import HORIZON, Span, training_table
from jaxvideo.errors import InputError
from jaxvideo.train.field_types import Chance
from jaxvideo.train.losses import Loss, Microbatch, Networks
from jaxvideo.train.methods.base import Method, Setup


class Forcing(Method):
    """In `diffusion_forcing` a block sees the noisy blocks before it, and in `teacher_forcing` their clean copies."""

    target: str = Field("diffusion_forcing", alias="_target_")
    model_keys: ClassVar = ("precondition_outputs",)

    min_timestep_ratio: Chance = 0.0
    max_timestep_ratio: Chance = 1.0
    """These bound the index in the table of levels, which starts at pure noise."""

    @model_validator(mode="after")
    def _ratios_are_in_order(self) -> Self:
        if self.min_timestep_ratio >= self.max_timestep_ratio:
            raise ValueError("min_timestep_ratio must be below max_timestep_ratio")
        return self

    @property
    def causal_settings(self) -> dict[str, Any]:
        return {}

    def losses(self, setup: Setup) -> list[Loss]:
        visibility, beside_clean = setup.masked_visibility, self.target == "teacher_forcing"
        if beside_clean and visibility.window < setup.config.training.data.num_latent_t:
            raise InputError("teacher_forcing takes no window. Set pipeline.dit_config.local_attn_size to -1.")
        first, last = (math.floor(HORIZON * ratio) for ratio in (self.min_timestep_ratio, self.max_timestep_ratio))
        span, on_clean = Span(first, min(last + 1, HORIZON)), setup.config.training.model.precondition_outputs
        levels, weights = (table.astype(np.float32) for table in (training_table(setup.shift), level_weights()))

        def loss(networks: Networks, batch: Microbatch) -> Array:
            clean, noise, frames = batch.latents, batch.draws.normal("noise", batch.shape), batch.shape[1]
            index = span.entry_at(batch.draws.uniform_by_block("level", frames, visibility.block))
            level = jnp.asarray(levels)[index]
            sigma = level[:, None, :, None, None]
            inputs, timesteps = (1 - sigma) * clean + sigma * noise, HORIZON * level
            if beside_clean:
                inputs, timesteps = jnp.concatenate([clean, inputs], 2), jnp.pad(timesteps, ((0, 0), (frames, 0)))
            error = networks.learner(inputs, timesteps, batch.text)[:, :, -frames:] - (noise - clean)
            by_frame = jnp.mean(jnp.square(sigma * error if on_clean else error), axis=(1, 3, 4))
            return jnp.mean(jnp.asarray(weights)[index] * by_frame)

        def attends(pattern: Pattern) -> Pattern:
            assert isinstance(pattern, CausalPattern)
            return pattern.with_clean_clip() if beside_clean else pattern

        return [Loss("student", loss, attends=attends)]


def level_weights() -> np.ndarray:
    """A bell over the table of levels, which is 0 at pure noise and 1 on average."""
    bell = np.exp(-2 * (np.arange(HORIZON) / HORIZON - 0.5) ** 2)
    return (bell - bell.min()) / np.mean(bell - bell.min())
