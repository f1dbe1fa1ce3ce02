"""Flow-matching finetuning."""

import math
from typing import ClassVar

import numpy as np
from jaxtyping import Array
from pydantic import Field

from jaxvideo.diffusion.noise import HORIZON, LevelDensity, expert_span, training_table
from jaxvideo.diffusion.streams import Streams
from jaxvideo.train.flow_loss import flow_loss
from jaxvideo.train.losses import Loss, Microbatch, Networks, Turn
from jaxvideo.train.methods.base import Method, Setup


class Finetune(Method):
    target: str = Field("finetune", alias="_target_")
    reads_audio: ClassVar[bool] = True
    model_keys: ClassVar = (
        *("weighting_scheme", "logit_mean", "logit_std", "mode_scale"),
        *("precondition_outputs", "first_frame_conditioning_p"),
    )

    def losses(self, setup: Setup) -> list[Loss]:
        model, timesteps = setup.config.training.model, HORIZON * training_table(setup.shift)
        density = LevelDensity(setup.shift, model.weighting_scheme, model.logit_mean, model.logit_std, model.mode_scale)
        image_chance = model.first_frame_conditioning_p

        def plan(step: int, rng: np.random.Generator) -> Turn:
            span = expert_span(timesteps, setup.boundaries.values(), rng)
            return Turn(span, timesteps[span.first])

        def level(batch: Microbatch) -> Array:
            uniform = batch.draws.uniform("level")
            if setup.density is None:
                return density.level(uniform, batch.choices)
            return setup.density.level(uniform, batch.draws.uniform("uniform level"), math.prod(batch.shape[1:]))

        def loss(networks: Networks, batch: Microbatch) -> Array:
            clean, noise = batch.latents, batch.draws.normal("noise", batch.shape)
            if batch.audio is not None:
                clean = Streams(clean, batch.audio)
                noise = Streams(noise, batch.draws.normal("audio noise", batch.audio.shape[1:]))
            return flow_loss(
                networks.learner,
                clean,
                batch.text,
                noise,
                level(batch),
                on_clean=model.precondition_outputs,
                from_image=batch.draws.uniform("first frame") < image_chance if image_chance else None,
            )

        return [Loss("student", loss, plan)]
