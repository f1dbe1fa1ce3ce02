"""The jitted training step. Every method runs through it, as a list of pure losses."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxvideo.attention import Cache, Pattern
from jaxvideo.diffusion.guidance import Velocity
from jaxvideo.diffusion.noise import HORIZON, per_sample
from jaxvideo.models.blueprint import Weights
from jaxvideo.models.family import BlockDenoiser, Remat
from jaxvideo.sharding import BATCH_AXES
from jaxvideo.train.draws import Draws
from jaxvideo.train.losses import Loss, Metrics, Microbatch, Turn
from jaxvideo.train.roles import Bases, Role, State

_ROWS = PartitionSpec(None, BATCH_AXES)


class Constants(NamedTuple):
    """What is on the devices for the whole run."""

    bases: Bases
    negative_text: Array | None = None
    dropped_text: Array | None = None
    """What a dropped caption becomes, if not zeros."""


class Rows(NamedTuple):
    """A global batch on the devices, as [microbatches, rows, ...]."""

    latents: Array | None
    text: Array
    first_frames: Array | None = None
    audio: Array | None = None
    fps: Array | None = None

    @classmethod
    def place(
        cls,
        latents: np.ndarray | None,
        text: np.ndarray,
        first_frames: np.ndarray | None,
        microbatches: int,
        mesh: Mesh,
        audio: np.ndarray | None = None,
        fps: np.ndarray | None = None,
    ) -> "Rows":
        """From this host's rows, in the order of `own_positions`."""
        sharding = NamedSharding(mesh, _ROWS)
        ways = math.prod(mesh.shape[axis] for axis in BATCH_AXES)
        size = len(text) // microbatches * ways // len(cls.own_positions(ways, 1, mesh))

        def place(rows: np.ndarray) -> Array:
            split = rows.reshape(microbatches, -1, *rows.shape[1:])
            return jax.make_array_from_process_local_data(sharding, split, (microbatches, size, *rows.shape[1:]))

        return cls(*jax.tree.map(place, (latents, text, first_frames, audio, fps)))

    @staticmethod
    def own_positions(batch_size: int, microbatches: int, mesh: Mesh) -> list[int]:
        """The rows of a global batch that this host's devices hold."""
        positions = np.arange(batch_size).reshape(microbatches, -1)
        blocks = NamedSharding(mesh, _ROWS).addressable_devices_indices_map(positions.shape).values()
        return np.unique([positions[block] for block in blocks]).tolist()


class Update(NamedTuple):
    learning_rate: float
    choices: Any = None


class Controls(NamedTuple):
    """What changes from step to step. The host works it out from the step number."""

    seed: np.uint32
    step: int
    caption_dropout: float
    ema_decay: float
    patterns: dict[str, Pattern]
    """By role."""
    updates: dict[str, Update]
    """By expert. Each new set of these names compiles once; new values do not."""


@dataclass(frozen=True)
class Objective:
    """The roles and their losses: what a step differentiates."""

    roles: Mapping[str, Role]
    losses: Sequence[Loss]
    normalise: Callable[[Array], Array]
    dtype: np.dtype
    remat: Remat
    generated_shape: tuple[int, ...] = ()
    """[C, T, H, W] of a sample, where the rows have no latents."""

    def make_step(self, shardings: State) -> Callable[[State, Constants, Rows, Controls], tuple[State, Metrics]]:
        """The step takes over the state's buffers. All gradients are taken before any role moves."""

        def step(state: State, constants: Constants, rows: Rows, controls: Controls) -> tuple[State, Metrics]:
            moved = {expert: one.averaged(controls.ema_decay) for expert, one in state.items()}
            losses, norms, metrics = {}, {}, {}
            for loss, expert in (due := self._due(controls)):
                value = functools.partial(self._value, loss, expert, state, constants, rows, controls)

                def differentiate(index: Array, value: Any = value, expert: str = expert) -> Any:
                    result, gradients = jax.value_and_grad(value, has_aux=True)(state[expert].weights, index)
                    return result, jax.lax.with_sharding_constraint(gradients, shardings[expert].weights)

                (mean, logged), gradients = _mean_over_microbatches(
                    differentiate, len(rows.text), apart=controls.step >= 0 if len(due) > 1 else None
                )
                optimiser, rate = self.roles[loss.role].optimiser, controls.updates[expert].learning_rate
                assert optimiser is not None
                moved[expert], norm = optimiser.update(state[expert], mean, gradients, rate, controls.ema_decay)
                if _both_learn(self.roles[loss.role], controls):
                    # No gradient means that no sample was this expert's. Momentum and weight decay must not move it.
                    rested = state[expert].averaged(controls.ema_decay)
                    moved[expert] = jax.tree.map(functools.partial(jnp.where, norm == 0), rested, moved[expert])
                name = f"{loss.role}_grad_norm"
                losses[f"{loss.role}_loss"], norms[name] = mean, jnp.hypot(norms[name], norm) if name in norms else norm
                metrics |= logged
            metrics |= {"loss": sum(losses.values()), "grad_norm": jnp.linalg.norm(jnp.array([*norms.values()]))}
            return moved, (metrics | losses | norms) if len(self.losses) > 1 else metrics

        return jax.jit(step, donate_argnames="state", out_shardings=(shardings, None), compiler_options=_options())

    def make_evaluation(self) -> Callable[[State, Constants, Rows, Controls], Array]:
        """The first loss of `controls` alone, with the EMA in the learner's place and no update."""

        def evaluate(state: State, constants: Constants, rows: Rows, controls: Controls) -> Array:
            loss, expert = self._due(controls)[0]
            value = functools.partial(self._value, loss, expert, state, constants, rows, controls, average=True)
            return _mean_over_microbatches(lambda index: value(state[expert].average, index)[0], len(rows.text))

        return jax.jit(evaluate)

    def turns(self, seed: int, step: int) -> dict[str, Turn]:
        """The host's choices for each role that this step updates."""
        return {
            loss.role: loss.plan(step, np.random.default_rng([seed, step, number]))
            for number, loss in enumerate(self.losses)
            if step % loss.every == 0
        }

    def flops(self, turns: Mapping[str, Turn], patterns: Mapping[str, Pattern], text_tokens: int) -> float:
        """Of one sample in one step, without recomputation. `turns` is by role."""
        total = 0.0
        for loss in (loss for loss in self.losses if loss.role in turns):
            role = self.roles[loss.role]
            # A backward pass counts as two forward ones, or as one where the large weights need no gradient.
            total += (2 if role.base else 3) * role.network.forward_flops(
                loss.attends(patterns[role.name]), text_tokens
            )
            for name, passes in turns[loss.role].frozen_passes.items():
                total += passes * self.roles[name].network.forward_flops(patterns[name], text_tokens)
        return total

    def _due(self, controls: Controls) -> list[tuple[Loss, str]]:
        pairs = ((loss, expert) for loss in self.losses for expert in self.roles[loss.role].experts)
        return [(loss, expert) for loss, expert in pairs if expert in controls.updates]

    def _value(
        self,
        loss: Loss,
        expert: str,
        state: State,
        constants: Constants,
        rows: Rows,
        controls: Controls,
        learning: Weights,
        index: Array,
        average: bool = False,
    ) -> tuple[Array, Metrics]:
        rows = jax.tree.map(lambda array: array[index], rows)
        latents, text = rows.latents, rows.text
        step_key = jax.random.fold_in(jax.random.key(controls.seed), controls.step)
        draws = Draws(step_key, index * len(text) + jnp.arange(len(text)))
        dropped = per_sample(draws.uniform("caption dropout") < controls.caption_dropout, text)
        batch = Microbatch(
            stored=latents,
            normalise=self.normalise,
            shape=self.generated_shape if latents is None else latents.shape[1:],
            text=jnp.where(dropped, 0 if constants.dropped_text is None else constants.dropped_text, text),
            negative_text=constants.negative_text,
            draws=draws,
            choices=controls.updates[expert].choices,
            audio=rows.audio,
        )
        networks = _Networks(self, state, constants.bases, controls, rows, loss, expert, learning, average)
        result = loss.compute(networks, batch)
        return result if isinstance(result, tuple) else (result, {})


@dataclass(frozen=True)
class _Networks:
    objective: Objective
    state: State
    bases: Bases
    controls: Controls
    rows: Rows
    loss: Loss
    expert: str
    learning: Weights
    average: bool
    """Whether the learner's other expert is its EMA."""

    @property
    def learner(self) -> Velocity:
        role = self.objective.roles[self.loss.role]
        pattern = self.loss.attends(self.controls.patterns[role.name])
        own = role.assemble(self.expert, self.learning, self.bases)
        if not _both_learn(role, self.controls):
            return self._denoiser(role, own, pattern, self.objective.remat)
        weights = role.weights(self.state, self.bases, average=self.average)
        weights[role.experts.index(self.expert)] = own
        return _routed([self._denoiser(role, one, pattern, self.objective.remat) for one in weights], role.boundary)

    def frozen(self, role: str, *, average: bool = False) -> Velocity:
        chosen = self.objective.roles[role]
        experts = [
            self._denoiser(chosen, one, self.controls.patterns[role], "none")
            for one in chosen.weights(self.state, self.bases, average=average)
        ]
        velocity = _routed(experts, chosen.boundary)
        return lambda *inputs: velocity(*jax.lax.stop_gradient(inputs))

    def by_block(self, *, learning: bool) -> BlockDenoiser:
        role = self.objective.roles["student"]
        weights = role.assemble(role.name, self.learning if learning else self.state[role.name].weights, self.bases)
        return role.network.block_denoiser(weights, self.objective.dtype, self.objective.remat if learning else "none")

    def empty_cache(self, latent_shape: Sequence[int]) -> Cache:
        return self.objective.roles["student"].network.empty_cache(latent_shape, self.objective.dtype)

    def _denoiser(self, role: Role, weights: Weights, pattern: Pattern, remat: Remat) -> Velocity:
        denoiser = role.network.denoiser(weights, pattern, self.objective.dtype, remat)
        given = {"first_frames": self.rows.first_frames, "fps": self.rows.fps}

        def velocity(latents: Array, timesteps: Array, text: Array) -> Array:
            copies = len(text) // len(self.rows.text)  # a guided call holds each sample twice in a row
            conditions: dict[str, Any] = {
                name: jnp.repeat(value, copies, axis=0) for name, value in given.items() if value is not None
            }
            return denoiser(latents, timesteps, text, **conditions)

        return velocity


def _both_learn(role: Role, controls: Controls) -> bool:
    return role.boundary is not None and all(expert in controls.updates for expert in role.experts)


def _routed(experts: Sequence[Velocity], boundary: float | None) -> Velocity:
    """Gives each sample the velocity of the expert that serves its timestep. One that serves none does not run."""
    if boundary is None:
        return experts[0]

    def velocity(latents: Array, timesteps: Array, text: Array) -> Array:
        is_high = timesteps.max(axis=1) >= HORIZON * boundary
        high, low = (
            jax.lax.cond(serves.any(), expert, lambda x, *_: jnp.zeros(x.shape), latents, timesteps, text)
            for expert, serves in zip(experts, (is_high, ~is_high), strict=True)
        )
        return jnp.where(per_sample(is_high, latents), high, low)

    return velocity


def _options() -> dict[str, str] | None:
    """On a CPU, JAX 0.10 hands sums to a library in which they take a quarter of the step. Give it products alone."""
    if jax.default_backend() == "cpu" and jax.__version_info__ < (0, 11):
        return {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
    return None


def _mean_over_microbatches(compute: Callable[[Array], Any], count: int, apart: Any = None) -> Any:
    """`apart` is a truth that the compiler cannot see. It puts even a single microbatch in a program of its own.

    Otherwise the activations of all of a step's losses get their memory at once.
    """
    if count == 1 and apart is None:
        return compute(jnp.int32(0))
    compute = jax.jit(compute)  # traced once for both uses below
    zeros = functools.partial(jax.tree.map, jnp.zeros_like, jax.eval_shape(compute, jnp.int32(0)))
    if count == 1:
        return jax.lax.cond(apart, lambda: compute(jnp.int32(0)), zeros)
    total = jax.lax.fori_loop(0, count, lambda index, total: jax.tree.map(jnp.add, total, compute(index)), zeros())
    return jax.tree.map(lambda value: value / count, total)
