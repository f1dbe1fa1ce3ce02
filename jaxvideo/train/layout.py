"""Fitting a run to the devices: the mesh, the microbatch and what the backward pass recomputes."""

import math
import typing
from collections.abc import Iterator

from jaxvideo.errors import InputError
from jaxvideo.hardware import Machine
from jaxvideo.models.family import Remat
from jaxvideo.train.config import Training
from jaxvideo.train.costs import Layout, Workload

_USABLE_MEMORY = 0.9  # the rest is for the estimate's error
_TOKENS_THAT_FILL_A_DEVICE = 2**15  # a larger microbatch costs memory and gains no speed


def choose_layout(work: Workload, machine: Machine) -> Layout:
    """The best layout that the file allows and that is estimated to fit; failing that, the most frugal."""
    candidates, wanted = list(_candidates(work, machine)), work.training.distributed
    replicas = wanted.hsdp_replicate_dim or 1
    shards = 1 if wanted.strategy == "ddp" else wanted.hsdp_shard_dim or max(1, machine.count // replicas)

    def rank(layout: Layout) -> tuple[bool, float, float]:
        """Tokens within a host, then weights sharded as the file asks (by default, all ways), then speed."""
        tokens_leave_host = machine.island % layout.sequence != 0
        return tokens_leave_host, abs(math.log(layout.weight_ways / shards)), work.seconds(layout, machine)

    if fitting := [layout for layout in candidates if fits(work, layout, machine)]:
        return min(fitting, key=rank)
    return min(candidates, key=lambda layout: sum(work.memory(layout)))


def fits(work: Workload, layout: Layout, machine: Machine) -> bool:
    return sum(work.memory(layout)) <= usable_bytes(machine)


def usable_bytes(machine: Machine) -> float:
    """The largest estimate that counts as fitting."""
    return _USABLE_MEMORY * machine.memory_bytes


def _candidates(work: Workload, machine: Machine) -> Iterator[Layout]:
    training, tokens = work.training, work.patterns["student"].tokens
    for data, fsdp, sequence in _meshes(training, machine):
        per_group = training.global_batch_size // (data * fsdp)
        most_rows = min(
            per_group // training.loop.gradient_accumulation_steps,
            training.data.train_batch_size or _TOKENS_THAT_FILL_A_DEVICE * sequence // tokens,
        )
        for rows in _divisors(per_group):
            if rows <= max(1, most_rows):
                for remat in _remats(training, sharded=fsdp * sequence > 1):
                    yield Layout(data, fsdp, sequence, per_group // rows, remat)


def _meshes(training: Training, machine: Machine) -> Iterator[tuple[int, int, int]]:
    wanted, batch_size, devices, slices = (
        training.distributed,
        training.global_batch_size,
        machine.count,
        machine.slices,
    )
    if mesh := wanted.mesh:
        if (size := mesh.data * mesh.fsdp * mesh.sequence) > devices:
            raise InputError(
                f"training.distributed.mesh needs {size} devices and there are {devices}. Remove it to refit."
            )
        if slices > 1 and (size < devices or mesh.data % slices):
            raise InputError(
                f"training.distributed.mesh must use all {devices} devices, with data a multiple of the {slices} "
                "slices: the network between slices is too slow for the other axes. Remove it to refit."
            )
        if batch_size % (mesh.data * mesh.fsdp):
            raise InputError(
                f"training.distributed.mesh splits the batch {mesh.data * mesh.fsdp} ways (data x fsdp), and the "
                f"global batch is {batch_size}. Make training.data.global_batch_size a multiple of that."
            )
        yield mesh.data, mesh.fsdp, mesh.sequence
        return
    if batch_size % slices:
        raise InputError(
            f"Each of the {slices} slices takes whole rows, and the global batch is {batch_size}. "
            f"Make training.data.global_batch_size a multiple of {slices}."
        )
    in_slice = devices // slices
    # The sequence axis takes the devices that the batch is not split over.
    for groups in _divisors(math.gcd(batch_size // slices, in_slice // math.gcd(in_slice, wanted.sp_size or 1))):
        for fsdp in _divisors(groups):
            yield slices * groups // fsdp, fsdp, in_slice // groups


def _remats(training: Training, sharded: bool) -> tuple[Remat, ...]:
    asked = training.model.enable_gradient_checkpointing_type
    if asked != "auto":
        return ("attention" if asked == "block_skip" else asked,)
    # With no remat the backward pass keeps each layer's gathered weights, which undoes their sharding.
    return typing.get_args(Remat)[sharded:]


def _divisors(number: int) -> list[int]:
    """Largest first."""
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)}, reverse=True)
