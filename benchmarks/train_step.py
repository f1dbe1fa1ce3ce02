"""Whole updates as the trainer runs them: noising, forward, backward, clipping and AdamW on float32 weights."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from benchmarks.attention import backend_of, pattern_for
from benchmarks.sizes import TEXT_TOKENS, Size
from benchmarks.timing import measure
from jaxvideo.attention import Pattern
from jaxvideo.diffusion.noise import HORIZON, Levels, training_table
from jaxvideo.hardware import compute_dtype, peak_flops
from jaxvideo.models.wan.network import WanNetwork
from jaxvideo.sharding import make_mesh, weight_sharding
from jaxvideo.train.distribution_matching import DistributionMatching
from jaxvideo.train.flow_loss import flow_loss
from jaxvideo.train.losses import Loss, Microbatch, Networks
from jaxvideo.train.optimiser import AdamW, RoleState
from jaxvideo.train.roles import Role
from jaxvideo.train.rollouts import ClipRollout
from jaxvideo.train.step import Constants, Controls, Objective, Rows, Update

_STUDENT_EVERY = 5


def finetune(size: Size, sparse: bool) -> Iterator[dict[str, Any]]:
    def loss(networks: Networks, batch: Microbatch) -> jax.Array:
        noise = batch.draws.normal("noise", batch.shape)
        return flow_loss(networks.learner, batch.latents, batch.text, noise, batch.draws.uniform("level"))

    roles = {"student": Role("student", WanNetwork(size.model), AdamW())}
    objective = Objective(roles, [Loss("student", loss)], lambda x: x, compute_dtype(), size.remat)
    yield _Workload(objective, {"student": pattern_for(size.grid, sparse)}, size).time(cycle=1, repeats=size.repeats)


def dmd2(size: Size) -> Iterator[dict[str, Any]]:
    """FastWan's recipe: a sparse student of three steps, and a dense, guided teacher and dense critic of its size."""
    network = WanNetwork(size.model)
    roles = {name: Role(name, network, AdamW()) for name in ("student", "critic")}
    roles["teacher"] = Role("teacher", network, base="teacher")
    steps, scores = Levels.of(np.array([1000, 757, 522]), 8), Levels.of(HORIZON * training_table(8), 8)
    losses = DistributionMatching(ClipRollout(steps, simulate=False), scores, guidance=4.5).losses(_STUDENT_EVERY)
    objective = Objective(roles, losses, lambda x: x, compute_dtype(), size.remat)
    patterns = {name: pattern_for(size.grid, sparse=name == "student") for name in roles}
    yield _Workload(objective, patterns, size).time(cycle=_STUDENT_EVERY, repeats=1)


@dataclass(frozen=True)
class _Workload:
    objective: Objective
    patterns: Mapping[str, Pattern]
    size: Size

    def time(self, cycle: int, repeats: int) -> dict[str, Any]:
        """The mean of an iteration over a cycle, and the FLOPs that it cannot do without."""
        mesh, rng, numbers, flops = make_mesh(), np.random.default_rng(0), itertools.count(1), []
        latents = rng.standard_normal(self.size.latent_shape, np.float32)
        text = rng.standard_normal((1, TEXT_TOKENS, self.size.model.text_dim), np.float32)
        state, bases = {}, {}
        for seed, (name, role) in enumerate(self.objective.roles.items()):
            if role.optimiser:
                state[name] = RoleState.start(self._weights(name, seed, mesh, np.float32), ema=False)
            else:
                bases[name] = (self._weights(name, seed, mesh, self.objective.dtype),)
        constants = Constants(bases, jax.device_put(-text[0]))
        step = self.objective.make_step(jax.tree.map(lambda array: array.sharding, state))

        def run() -> None:
            nonlocal state
            for number in itertools.islice(numbers, cycle):
                turns = self.objective.turns(0, number)
                updates = {name: Update(1e-5, turn.choices) for name, turn in turns.items()}
                controls = Controls(np.uint32(0), number, 0.0, 0.0, dict(self.patterns), updates)
                flops.append(self.objective.flops(turns, self.patterns, TEXT_TOKENS))
                with jax.set_mesh(mesh):
                    state, metrics = step(state, constants, Rows.place(latents, text, None, 1, mesh), controls)
                if not np.isfinite(metrics["grad_norm"]):
                    raise FloatingPointError("The gradient is not finite.")

        result = measure(run, repeats)
        result |= {"seconds": result["seconds"] / cycle, "floor_tflop": float(np.mean(flops[cycle:])) / 1e12}
        if peak := peak_flops():
            result["mfu"] = result["floor_tflop"] * 1e12 / result["seconds"] / peak
        heads = self.size.model.num_attention_heads, self.size.model.attention_head_dim
        with jax.set_mesh(mesh):
            backends = dict.fromkeys(backend_of(pattern, *heads) for pattern in self.patterns.values())
        return result | {"backend": " and ".join(backends)}

    def _weights(self, role: str, seed: int, mesh: Mesh, dtype: Any) -> dict[str, jax.Array]:
        network, gated = WanNetwork(self.size.model), self.patterns[role].is_sparse
        shardings = {name: weight_sharding(shape, mesh) for name, shape in network.weight_shapes(gated=gated).items()}

        @functools.partial(jax.jit, out_shardings=shardings)
        def fresh(key: jax.Array) -> dict[str, jax.Array]:
            return jax.tree.map(lambda weight: weight.astype(dtype), network.fresh_weights(key, gated=gated))

        return fresh(jax.random.key(seed))
