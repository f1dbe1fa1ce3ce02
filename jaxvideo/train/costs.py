"""What a step takes in memory, traffic and time, worked out from shapes. Choosing a layout and `plan` both ask here."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jaxvideo.attention import Pattern
from jaxvideo.hardware import CHIPS, Machine
from jaxvideo.models.blueprint import STACKED
from jaxvideo.models.family import Family, Remat
from jaxvideo.models.tensors import count_parameters
from jaxvideo.sharding import abstract_mesh
from jaxvideo.train.config import Training
from jaxvideo.train.holdings import Holdings
from jaxvideo.train.step import Objective

SHARE_OF_PEAK = 0.45
"""Assumed of both arithmetic and links."""

_GATHERED_BLOCKS = 2.5  # a block's weights, their gradients, and part of the next block's
_FLOAT32_SLOWDOWN = 6  # full-precision products take six bfloat16 passes on a TPU; on a GPU it is worse
_STEPS_AVERAGED = 60
# Forward passes that the backward pass repeats: of self-attention, and of the rest.
_REPEATED = {
    "none": (0, 0),
    "ops": (0, 0.05),
    "projections": (0, 0.35),
    "attention": (0, 0.7),
    "full": (1, 1),
    "pairs": (1.5, 1.5),
}


@dataclass(frozen=True)
class Layout:
    data: int
    fsdp: int
    sequence: int
    microbatches: int
    remat: Remat

    @property
    def devices(self) -> int:
        return self.data * self.weight_ways

    @property
    def weight_ways(self) -> int:
        return self.fsdp * self.sequence


class Memory(NamedTuple):
    """Bytes on each device at the step's peak."""

    state: float
    """The weights that train, their moments and their average."""
    frozen: float
    gradients: float
    activations: float
    """Kept for the backward pass."""
    workspace: float
    """One block's values and gathered weights, and the batch."""


class Traffic(NamedTuple):
    """Bytes that each device sends in a step."""

    data: float
    """Gradients, summed over the copies of the weights."""
    fsdp: float
    """Weights and gradients, among the `fsdp` x `sequence` devices that share them."""
    sequence: float
    """Attention's inputs and outputs."""


class Passes(NamedTuple):
    """Of one role over each sample, in an average step."""

    learning: float
    frozen: float


@dataclass(frozen=True)
class Workload:
    training: Training
    holdings: Holdings
    objective: Objective
    patterns: Mapping[str, Pattern]
    """By role, on the largest sample."""
    family: Family
    latent_shape: tuple[int, ...]

    def memory(self, layout: Layout) -> Memory:
        state, frozen, gradients = self._held(layout.weight_ways)
        rows = self.training.global_batch_size // (layout.data * layout.fsdp)
        rows_at_once, size = rows // layout.microbatches, self.objective.dtype.itemsize
        kept, working = {}, {}
        losses = {loss.role: loss for loss in self.objective.losses}
        for name, role in self.objective.roles.items():
            pattern, padding = self.patterns[name], self.head_padding(name, layout.sequence)
            pattern, blocks = (
                (losses[name].attends(pattern), losses[name].blocks) if name in losses else (pattern, None)
            )
            clip_bytes = rows_at_once * pattern.tokens / layout.sequence * size
            token_bytes, network = clip_bytes / (blocks or 1), role.network
            cache = 2 * network.layers * network.heads * network.head_dim * padding * clip_bytes if blocks else 0
            role_keeps, role_works = role.network.activations_per_token(layout.remat, pattern, padding)
            if role.base and layout.remat in ("ops", "projections", "attention"):
                # The feed-forward's output serves only the gradient of its gain, which an adapter leaves frozen.
                role_keeps -= network.layers * network.heads * network.head_dim
            weights = self._block_parameters[name] * size
            gathered = weights / role.network.layers * (_GATHERED_BLOCKS if layout.weight_ways > 1 else 1)
            working[name] = role_works * token_bytes + gathered
            if role.optimiser:
                # With no remat, each block's matrices are kept as they were used: cast and gathered.
                kept[name] = role_keeps * token_bytes + cache + (weights if layout.remat == "none" else 0)
        # One loss runs at a time: its learner's activations, beside a block of the largest role that it calls.
        turns = self.objective.turns(0, 0).items()
        peaks = [(kept[name], max(working[role] for role in (name, *turn.frozen_passes))) for name, turn in turns]
        activations, workspace = max(peaks, key=sum)
        batch = 4 * rows * (math.prod(self.latent_shape) + self.family.text_length * self.family.text_width)
        # Over several microbatches, there is one's gradient and their sum.
        return Memory(state, frozen, gradients * min(layout.microbatches, 2), activations, workspace + batch)

    def traffic(self, layout: Layout) -> Traffic:
        size, repeats = self.objective.dtype.itemsize, math.ceil(_REPEATED[layout.remat][1])
        rows = self.training.global_batch_size / (layout.data * layout.fsdp)
        gradients = weights = tokens = 0.0
        for name, (learning, frozen) in self._passes.items():
            network = self.objective.roles[name].network
            trained = learning * count_parameters(self.holdings.trained_shapes.get(name, {}))
            gradients += trained * size
            weights += (frozen + learning * (1 + repeats)) * self._block_parameters[name] * size
            width = network.heads * network.head_dim * self.head_padding(name, layout.sequence)
            exchange = rows * self.patterns[name].tokens / layout.sequence * width * size
            tokens += (frozen + learning * (2 + repeats)) * network.layers * 4 * exchange  # q, k, v and the output
        return Traffic(
            data=layout.microbatches * 2 * gradients / layout.weight_ways * _sent(layout.data),
            fsdp=layout.microbatches * (weights + gradients) * _sent(layout.weight_ways),
            sequence=tokens * _sent(layout.sequence),
        )

    def seconds(self, layout: Layout, machine: Machine) -> float:
        """Of an average step, if nothing overlaps. An unknown chip counts as an A100, which serves to rank layouts."""
        chip, flops = machine.chip or CHIPS["a100"], self.flops
        for name, (learning, frozen) in self._passes.items():
            role, pattern, (attention_again, rest_again) = (
                self.objective.roles[name],
                self.patterns[name],
                _REPEATED[layout.remat],
            )
            attention = role.network.attention_flops(pattern)
            rest = role.network.forward_flops(pattern, self.family.text_length) - attention
            padded = (self.head_padding(name, layout.sequence) - 1) * (frozen + learning * (3 + attention_again))
            extra = attention * (learning * attention_again + padded) + rest * learning * rest_again
            flops += self.training.global_batch_size * extra
        slowdown = _FLOAT32_SLOWDOWN if self.objective.dtype.itemsize == 4 and chip.has_bfloat16 else 1

        def per_gigabyte(span: int, stride: int = 1) -> float:
            """Over every `stride`th of `span` neighbours. Those that share an island pool their ways out of it."""
            if machine.island % span == 0:
                return 1 / chip.link
            return 1 / min(chip.link, chip.network * max(1, machine.island // stride))

        traffic = self.traffic(layout)
        sending = (
            traffic.data * per_gigabyte(layout.devices, layout.weight_ways)
            + traffic.fsdp * per_gigabyte(layout.weight_ways)
            + traffic.sequence * per_gigabyte(layout.sequence, layout.sequence)
        )
        return (slowdown * flops / layout.devices / (chip.tflops * 1e12) + sending / 1e9) * chip.devices / SHARE_OF_PEAK

    def head_padding(self, role: str, sequence: int) -> float:
        """How many times as many heads attention computes, once they are evened out over `sequence` devices."""
        heads = self.objective.roles[role].network.heads
        return math.ceil(heads / sequence) * sequence / heads

    @functools.cached_property
    def flops(self) -> float:
        """Of an average step over all devices, without recomputation."""
        total = sum(self.objective.flops(turns, self.patterns, self.family.text_length) for turns in self._turns)
        return self.training.global_batch_size * total / len(self._turns)

    @functools.cached_property
    def _turns(self) -> list[dict[str, Any]]:
        return [self.objective.turns(0, step) for step in range(1, 1 + _STEPS_AVERAGED)]

    @functools.cached_property
    def _passes(self) -> dict[str, Passes]:
        taken = [turn for turns in self._turns for turn in turns.values()]
        return {
            name: Passes(
                learning=sum(name in turns for turns in self._turns) / len(self._turns),
                frozen=sum(turn.frozen_passes.get(name, 0) for turn in taken) / len(self._turns),
            )
            for name in self.objective.roles
        }

    @functools.cached_property
    def _block_parameters(self) -> dict[str, int]:
        """Of all a role's blocks."""
        return {
            name: sum(
                math.prod(shape)
                for tensor, shape in role.network.weight_shapes(gated=self.patterns[name].is_sparse).items()
                if STACKED in tensor
            )
            for name, role in self.objective.roles.items()
        }

    @functools.cached_property
    def _held(self) -> Any:
        """State, frozen weights and gradients by the number of shards. A tensor that does not divide stays whole."""

        @functools.cache
        def held(ways: int) -> tuple[int, int, int]:
            mesh: Any = abstract_mesh(1, ways, 1, "cpu", "cpu")
            state, bases = self.holdings.abstract_state(mesh), self.holdings.abstract_bases(mesh, self.objective.dtype)
            learning = [state[name].weights for name in self.holdings.trained_shapes]  # one expert at a time
            return shard_bytes(state), shard_bytes(bases), shard_bytes(learning)

        return held


def shard_bytes(tree: Any) -> int:
    """What each device holds of real or abstract arrays."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _sent(ways: int) -> float:
    """The share of an array that a device sends, when `ways` of them gather, scatter or exchange it."""
    return 1 - 1 / ways
