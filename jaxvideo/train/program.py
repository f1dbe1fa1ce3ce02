"""A run's step, laid out for some devices: all that is decided before a weight or a row is read."""

import dataclasses
import math
import typing
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from jax.sharding import Mesh

from jaxvideo.attention import Pattern, check_kernel_name, sparse_pattern
from jaxvideo.errors import blaming
from jaxvideo.hardware import Machine
from jaxvideo.runs.record import SamplingRecord
from jaxvideo.sharding import abstract_mesh, make_mesh
from jaxvideo.train.cast import Cast
from jaxvideo.train.config import RunConfig
from jaxvideo.train.costs import Workload
from jaxvideo.train.holdings import Holdings
from jaxvideo.train.layout import choose_layout, fits
from jaxvideo.train.losses import Turn
from jaxvideo.train.methods.base import Method, Setup
from jaxvideo.train.schedules import ema_decay_at, sparsity_at
from jaxvideo.train.step import Controls, Objective, Update
from jaxvideo.train.summary import Summary


class Program:
    def __init__(
        self,
        config: RunConfig,
        method: Method,
        cast: Cast,
        record: SamplingRecord,
        latent_shapes: Collection[tuple[int, ...]],
        machine: Machine | None = None,
    ) -> None:
        """`latent_shapes` are those of the data. With none, samples have the size of `record`.

        `machine` is by default the devices at hand.
        """
        cast = {role: player for role, player in cast.items() if role not in method.preparing_roles}
        self.config, self.method, self.cast, self.family = config, method, cast, cast["student"].family
        self._base_record = record
        self.machine = machine = machine or Machine.attached()
        self.dtype = machine.compute_dtype(config.training.compute_dtype)
        self.guidance = method.teacher_guidance(cast.get("teacher", cast["student"]).record.negative_prompt)
        self.holdings = Holdings(config, method, cast, record)

        channels, frames, *frame = self.family.geometry.latent_shape(record.num_frames, record.height, record.width)
        generated = (channels, config.training.data.num_latent_t or frames, *frame)
        self.largest_shape = max(latent_shapes, key=math.prod, default=generated)
        """[C, T, H, W]; with text-only data, that of every sample."""
        roles = self.holdings.roles
        density, share = self.family.traits.density, config.models.student.timestep_uniform_prob
        if density and share is not None:
            density = dataclasses.replace(density, uniform_share=share)
        losses = method.losses(Setup(config, {name: role.boundary for name, role in roles.items()}, density))
        objective = Objective(roles, losses, self.family.normalise, self.dtype, "none", generated)
        last_step = config.training.loop.max_train_steps
        patterns = {name: self._pattern(name, last_step, self.largest_shape) for name in cast}
        with blaming("training.attention_kernel"):
            check_kernel_name(config.training.attention_kernel, has_sparse=any(p.is_sparse for p in patterns.values()))
        self.work = Workload(config.training, self.holdings, objective, patterns, self.family, self.largest_shape)
        self.layout = choose_layout(self.work, machine)
        shape = self.layout.data, self.layout.fsdp, self.layout.sequence
        self.mesh: Mesh = (
            make_mesh(*shape, machine.devices)
            if machine.devices
            else typing.cast(Mesh, abstract_mesh(*shape, machine.platform, machine.kind))
        )
        """Of a machine that is only described, it serves to trace and lower the step."""

        self.objective = dataclasses.replace(objective, remat=self.layout.remat)
        self.shardings = self.holdings.shardings(self.mesh)
        self.step, self.evaluate = self.objective.make_step(self.shardings), self.objective.make_evaluation()

    @property
    def fits(self) -> bool:
        """By the estimate."""
        return fits(self.work, self.layout, self.machine)

    def changed(self, config: RunConfig, latent_shape: tuple[int, ...]) -> "Program":
        """The same models on the same kind of machine, to compare costs with."""
        machine = dataclasses.replace(self.machine, devices=())
        return Program(config, self.method, self.cast, self._base_record, [latent_shape], machine)

    def controls(self, step: int, shape: Sequence[int], turns: Mapping[str, Turn]) -> Controls:
        data, ema, roles = self.config.training.data, self.config.callbacks.ema, self.holdings.roles
        return Controls(
            seed=np.uint32(data.seed),
            step=step,
            caption_dropout=data.training_cfg_rate,
            ema_decay=ema_decay_at(step, ema.decay or 0.0, ema.start_iter) if ema else 0.0,
            patterns={name: self._pattern(name, step, shape) for name in self.cast},
            updates={
                expert: Update(self.learning_rate(name, step), turn.choices)
                for name, turn in turns.items()
                for expert in roles[name].experts_at(turn.timestep)
            },
        )

    def record(self, step: int) -> SamplingRecord:
        """How the student samples after `step`: partway up a ramp, at the sparsity that it has reached."""
        trained = self.method.sampling(self._base_record.shift, step)
        base = self._base_record.model_copy(update={"guidance_2": None} if "guidance" in trained else {})
        return base.changed("The run's settings", sparsity=self._sparsity(step), **trained)

    def summary(self) -> str:
        return str(Summary(self))

    def learning_rate(self, role: str, step: int) -> float:
        return self.holdings.optimisers[role].rate(step, self.config.training.loop.max_train_steps)

    def _sparsity(self, step: int) -> float | None:
        final = self._base_record.sparsity
        return None if final is None else sparsity_at(step, final, self.config.training.vsa.ramp)

    def _pattern(self, role: str, step: int, shape: Sequence[int]) -> Pattern:
        """The teacher and the critic attend as their checkpoints were trained to."""
        family, record = self.cast[role]
        grid, sparsity, final = family.geometry.token_grid(shape), self._sparsity(step), self._base_record
        if role != "student" or sparsity is None:
            return (final if role == "student" else record).pattern(grid)
        return sparse_pattern(grid, final.tile, sparsity, final_sparsity=final.sparsity)
