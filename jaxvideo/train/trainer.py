"""A run's state on the devices, and the steps that move it. It reads weights, and writes nothing."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxvideo.data import Batch, Loader
from jaxvideo.diffusion.streams import Latents
from jaxvideo.inference.denoising import denoise
from jaxvideo.inference.prompts import Prompt
from jaxvideo.models.blueprint import Weights
from jaxvideo.runs.checkpoints import Checkpoint
from jaxvideo.runs.record import SamplingRecord
from jaxvideo.train.losses import Metrics
from jaxvideo.train.optimiser import RoleState
from jaxvideo.train.program import Program
from jaxvideo.train.roles import State
from jaxvideo.train.step import Constants, Rows


class StartedStep(NamedTuple):
    metrics: Metrics
    """Reading them waits for the devices."""
    known: dict[str, float]
    """More to log, which the host worked out."""
    tokens: int
    flops: float
    learners: dict[str, str]
    """For each role that the step updates, the expert that learns, or the role's own name if all of them do."""


class Trainer:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.config, self.family, self.mesh, self.dtype = program.config, program.family, program.mesh, program.dtype
        self.step = 0
        """Steps done."""
        self.first_step = 0
        """Those of them that a checkpoint brought."""
        self.state: State = {}
        self._constants = Constants({})
        self.own_rows = Rows.own_positions(
            self.config.training.global_batch_size, program.layout.microbatches, self.mesh
        )
        """The positions in each global batch that this host reads."""

    def load(self, checkpoint: Checkpoint | None, loader: Loader) -> None:
        """Fill the devices, from the models alone or with what a checkpoint has trained."""
        texts = self._encode_negative(), self._encode_dropped(loader.text_shape[1])
        texts = jax.device_put(texts, NamedSharding(self.mesh, PartitionSpec()))
        self._constants = Constants(self.program.holdings.load_bases(self.mesh, self.dtype), *texts)
        if len(loader.latent_shapes) > 1:
            self._rehearse(loader)
        if checkpoint is None:
            self.state = self.program.holdings.fresh_state(self.mesh)
        else:
            stored = checkpoint.restore_onto(_as_stored(self.program.shardings))
            self.state = {name: RoleState(**{"ema": None} | parts) for name, parts in stored.items()}
            self.step = self.first_step = checkpoint.facts.step

    def release(self) -> None:
        """Free the devices now, even if a notebook's traceback keeps this object alive."""
        self.state, self._constants = {}, Constants({})

    def stored_state(self) -> dict[str, Any]:
        return _as_stored(self.state)

    def advance(self, batch: Batch) -> StartedStep:
        """Start the next step, and return at once."""
        step = self.step + 1
        turns = self.program.objective.turns(self.config.training.data.seed, step)
        controls = self.program.controls(step, self._shape(batch), turns)
        with jax.set_mesh(self.mesh):
            self.state, metrics = self.program.step(self.state, self._constants, self._place(batch), controls)
        self.step = step

        known = {"learning_rate": self.program.learning_rate("student", step)}
        learners = {name: name for name in turns}
        for name, turn in turns.items():
            role = self.program.holdings.roles[name]
            if name != "student":
                known[f"{name}_learning_rate"] = self.program.learning_rate(name, step)
            if role.boundary is not None and turn.timestep is not None:
                learners[name] = role.expert_at(turn.timestep)
                known[f"{name}_expert"] = 1 + role.experts.index(learners[name])
        rows = self.config.training.global_batch_size
        flops = self.program.objective.flops(turns, controls.patterns, batch.text.shape[1])
        return StartedStep(metrics, known, rows * controls.patterns["student"].tokens, rows * flops, learners)

    def has_moved(self, expert: str) -> bool:
        """Whether any update of the whole run has changed its weights."""
        return bool(self.state[expert].updates)

    def held_out_loss(self, batch: Batch, number: int) -> float:
        """The student's loss with its EMA, with noise that depends on `number` alone and every caption kept."""
        rng = np.random.default_rng([self.config.training.data.seed, number])
        turns = {"student": self.program.objective.losses[0].plan(self.step, rng)}
        controls = self.program.controls(self.step, self._shape(batch), turns)
        controls = controls._replace(step=number, caption_dropout=0.0)
        with jax.set_mesh(self.mesh):
            return float(self.program.evaluate(self.state, self._constants, self._place(batch), controls))

    def sample(
        self,
        role: str,
        record: SamplingRecord,
        prompts: Sequence[Prompt],
        texts: Mapping[str, Any],
        first_frames: Sequence[np.ndarray] | None,
        *,
        average: bool,
    ) -> Iterator[Latents]:
        """Stored-form latents for each prompt. Weights that training leaves out are on the devices only meanwhile."""
        family, weights = (
            self.program.cast[role].family,
            [
                own | self.program.holdings.load_idle(role, number, self.mesh, self.dtype)
                for number, own in enumerate(self.weights(role, average=average))
            ],
        )
        return denoise(family, weights, record, prompts, texts, self.mesh, self.dtype, None, first_frames)

    def weights(self, role: str, *, average: bool) -> list[Weights]:
        """Of each of its experts."""
        return self.program.holdings.roles[role].weights(self.state, self._constants.bases, average=average)

    @property
    def negative_text(self) -> np.ndarray | None:
        return jax.device_get(self._constants.negative_text)

    @property
    def ema_started(self) -> bool:
        return (ema := self.config.callbacks.ema) is not None and self.step >= max(ema.start_iter, 1)

    @property
    def record(self) -> SamplingRecord:
        """How the student samples now."""
        return self.program.record(self.step)

    def _rehearse(self, loader: Loader) -> None:
        """Take a step of the largest shape on a state of zeros, so that a lack of memory shows now and not hours in."""
        program, rows = self.program, len(self.own_rows)
        state = {}
        for role, shapes in program.holdings.trained_shapes.items():
            for expert in program.holdings.roles[role].experts:
                like = program.shardings[expert]
                zeros = {name: jnp.zeros(shape, device=like.weights[name]) for name, shape in shapes.items()}
                state[expert] = RoleState.start(zeros, ema=like.ema is not None)
        latents = np.zeros((rows, *program.largest_shape), np.float32)
        images = latents if self.family.image_input == "channels" else None
        longest = max((shape for _, shape in loader.audio_shapes), default=None)
        audio = None if longest is None else np.zeros((rows, *longest), np.float32)
        text, fps = np.zeros((rows, *loader.text_shape), np.float32), np.ones(rows, np.float32)
        batch = Batch([], latents, text, images, audio=audio, fps=fps)
        busiest = math.lcm(*(loss.every for loss in program.objective.losses))
        controls = program.controls(busiest, program.largest_shape, program.objective.turns(0, busiest))
        with jax.set_mesh(self.mesh):
            jax.block_until_ready(program.step(state, self._constants, self._place(batch), controls))

    def _encode_negative(self) -> np.ndarray | None:
        if (guidance := self.program.guidance) is None or guidance.scale == 1:
            return None
        if guidance.negative_prompt is None:
            return np.zeros((1, self.family.text_width), np.float32)
        return self.family.load_text_encoder(self.dtype)([guidance.negative_prompt])[0]

    def _encode_dropped(self, width: int) -> np.ndarray | None:
        if self.family.traits.zero_padded_text or not self.config.training.data.training_cfg_rate:
            return None
        return self.family.load_text_encoder(self.dtype)([self.record.negative_prompt])[0][:, :width]

    def _shape(self, batch: Batch) -> tuple[int, ...]:
        return self.program.largest_shape if batch.latents is None else batch.latents.shape[1:]

    def _place(self, batch: Batch) -> Rows:
        count = self.program.layout.microbatches
        return Rows.place(batch.latents, batch.text, batch.first_frames, count, self.mesh, batch.audio, batch.fps)


def _as_stored(state: State) -> dict[str, Any]:
    return {
        name: {part: tree for part, tree in role._asdict().items() if tree is not None} for name, role in state.items()
    }
