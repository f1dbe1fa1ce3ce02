"""The warpgroups of one block: which tokens each owns, and how their partners reach them through shared memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxvideo.attention.kernels.schedule import ROWS, Schedule, Visit

# The last axis varies fastest, so the blocks that run together read one head and find it in L2.
_GRID = ("batch", "head", "block")
_MEMBER = "member"
_MEMBER_REGISTERS, _LOADER_REGISTERS = 240, 24


def members_for(volume: int, shared: bool) -> int:
    return 2 if shared or volume > ROWS else 1


def launch(
    body: Callable, schedule: Schedule, members: int, outputs: Sequence[Any], scratch: Sequence, interpret: Any
) -> Callable:
    """A kernel that runs `body(team, *inputs, *outputs, *scratch)`, with results shaped like `outputs`."""

    def with_team(visits: Any, counts: Any, *refs: Any) -> None:
        body(Team(visits, counts, members), *refs)

    with_team.__name__ = getattr(body, "func", body).__name__  # what profilers show
    kernel = plgpu.kernel(
        with_team,
        out_type=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs),
        scratch_types=tuple(scratch),
        grid=schedule.counts.shape,
        grid_names=_GRID,
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=interpret,
        num_threads=members + 1 if members > 1 else None,
        thread_name=_MEMBER if members > 1 else None,
    )
    return lambda *inputs: kernel(*schedule, *inputs)


def buffer(x: Any, count: int, rows: int = ROWS) -> Any:
    """Shared memory for `count` parts of a [B, tokens, heads, D] or [B, heads, tokens] array."""
    if len(x.shape) == 3:
        return plgpu.SMEM((count, rows), x.dtype)
    swizzled = (plgpu.TilingTransform((8, 128 // x.dtype.itemsize)), plgpu.SwizzleTransform(128))
    return plgpu.SMEM((count, rows, x.shape[-1]), x.dtype, transforms=swizzled)


def buffers(count: int, *arrays: Array, rows: int = ROWS) -> tuple:
    """Room for `count` parts of each array, and a barrier that says when each has come."""
    return [buffer(x, count, rows) for x in arrays], plgpu.Barrier(num_arrivals=len(arrays), num_barriers=count)


def ring(members: int, stages: int, *arrays: Array, rows: int = ROWS) -> tuple:
    """The scratch of a `Stream`."""
    emptied = [plgpu.Barrier(num_arrivals=members, num_barriers=stages)] if members > 1 else []
    return *buffers(stages, *arrays, rows=rows), *emptied


class Team:
    """A lone member issues its own copies. A pair has a third warpgroup that does nothing else."""

    def __init__(self, visits: Any, counts: Any, members: int) -> None:
        self._place = tuple(jax.lax.axis_index(axis) for axis in _GRID)
        self._visits, self.members = visits, members
        self.count = counts[self._place]
        self.member: Any = jax.lax.axis_index(_MEMBER) if members > 1 else 0
        self.sample, self.part = self._place[0], self._place[2] * members + self.member

    def visit(self, step: Array | int) -> Visit:
        return Visit.unpacked(self._visits[(*self._place, step)])

    def rows_of(self, ref: Any, first: Array, count: int = ROWS) -> Any:
        """Tokens of this block's head, from [B, tokens, heads, D] or from [B, heads, tokens]."""
        (batch, head, _), rows = self._place, pl.ds(first, count)
        return ref.at[batch, rows, head] if len(ref.shape) == 4 else ref.at[batch, head, rows]

    def run(self, streams: Sequence["Stream"], work: Callable[[], None]) -> None:
        """Have each member `work` while `streams` flow."""
        if self.members == 1:
            for stream in streams:
                for step in range(stream.stages):
                    stream.fetch_if_due(step)
            return work()

        def be_member() -> None:
            plgpu.set_max_registers(_MEMBER_REGISTERS, action="increase")
            work()

        def be_loader() -> None:
            plgpu.set_max_registers(_LOADER_REGISTERS, action="decrease")

            @pl.loop(0, self.count)
            def _(step: Array) -> None:
                for stream in streams:
                    stream.fetch_when_free(step)

        pl.when(self.member < self.members)(be_member)
        pl.when(self.member == self.members)(be_loader)

    def load_own(self, sources: Sequence, scratch: tuple) -> list:
        """This member's part of each array. The last of an odd number of parts has a neighbour that owns none."""
        rooms, barrier = [room.at[self.member] for room in scratch[0]], scratch[1].at[self.member]
        first = jnp.minimum(self.part * ROWS, sources[0].shape[1] - ROWS)
        for source, room in zip(sources, rooms, strict=True):
            plgpu.copy_gmem_to_smem(self.rows_of(source, first), room, barrier)
        plgpu.barrier_wait(barrier)
        return rooms

    def store_own(self, *results: tuple[Array, Any, Any]) -> None:
        """Write each (value, shared buffer, output) to this member's part of the output."""
        for value, staging, _ in results:
            staging[...] = value.astype(staging.dtype)
        plgpu.commit_smem()

        @pl.when(self.part * ROWS < results[0][2].shape[1])
        def _() -> None:
            for _, staging, output in results:
                plgpu.copy_smem_to_gmem(staging, self.rows_of(output, self.part * ROWS))

        plgpu.wait_smem_to_gmem(0)

    def walk(self, streams: Sequence["Stream"], step: Callable[[Array, Visit, Any], Any], carry: Any) -> Any:
        """Fold `step(number, visit, carry)` over this member's visits. It must wait for and release each stream."""

        def one(number: Array, carry: Any) -> Any:
            visit = self.visit(number)
            take = functools.partial(step, number, visit)

            def let_pass(carry: Any) -> Any:
                for stream in streams:
                    stream.wait(number)
                    stream.release(number)
                return carry

            if self.members == 1:
                return take(carry)
            return jax.lax.cond((visit.members >> self.member) & 1 == 1, take, let_pass, carry)

        return jax.lax.fori_loop(0, self.count, one, carry)


class Stream:
    """Copies the parts that a team visits through a ring of buffers, ahead of use."""

    def __init__(self, team: Team, sources: Sequence, scratch: tuple) -> None:
        self._team, self._sources = team, sources
        self._rings, self._filled, *self._emptied = scratch
        self.stages, self._rows = self._rings[0].shape[:2]

    def wait(self, step: Array | int) -> list:
        stage = self._stage(step)
        plgpu.barrier_wait(self._filled.at[stage])
        return [ring.at[stage] for ring in self._rings]

    def release(self, step: Array | int) -> None:
        """Let the buffers of `step` be refilled. Every matmul that reads them must have finished."""
        if self._emptied:
            is_needed = step + self.stages < self._team.count
            pl.when(is_needed)(lambda: plgpu.barrier_arrive(self._emptied[0].at[self._stage(step)]))
        else:
            self.fetch_if_due(step + self.stages)

    def fetch_if_due(self, step: Array | int) -> None:
        pl.when(step < self._team.count)(lambda: self._fetch(step))

    def fetch_when_free(self, step: Array) -> None:
        pl.when(step >= self.stages)(lambda: plgpu.barrier_wait(self._emptied[0].at[self._stage(step)]))
        self._fetch(step)

    def _fetch(self, step: Array | int) -> None:
        first, stage = self._team.visit(step).part * self._rows, self._stage(step)
        for source, ring in zip(self._sources, self._rings, strict=True):
            part = self._team.rows_of(source, first, self._rows)
            plgpu.copy_gmem_to_smem(part, ring.at[stage], self._filled.at[stage])

    def _stage(self, step: Array | int) -> Array | int:
        return step % self.stages if isinstance(step, int) else jax.lax.rem(step, self.stages)
