"""A teacher's stored trajectories, ours or FastVideo's, as the rows of ODE initialisation."""

from collections.abc import Collection, Sequence
from typing import Any, SupportsIndex

import numpy as np

from jaxvideo.data.schema import LATENT, TEXT
from jaxvideo.data.source import IndexedSource
from jaxvideo.diffusion.noise import HORIZON
from jaxvideo.errors import InputError
from jaxvideo.train.methods.kd import Kd

STATES, TIMESTEPS = "trajectory_latents", "trajectory_timesteps"
_LARGEST_GAP = 1.5  # FastVideo's lists hold truncated timesteps


class Trajectories(IndexedSource):
    """Rows whose latents are the chosen states and then the result, stacked along the channels."""

    def __init__(self, rows: IndexedSource, method: Kd, fingerprint: str) -> None:
        """`fingerprint` is that of the prompts that the teacher made `rows` from, or else their own."""
        self._rows, self.fingerprint, self.parts = rows, fingerprint, rows.parts
        states, self._stored_timesteps = self._read_states(0, rows.read(0))
        self._chosen = [*choose_states(self._stored_timesteps[:-1], method), -1]
        self.timesteps: list[float] = self._stored_timesteps[self._chosen[:-1]].tolist()
        self.shapes = rows.shapes | {LATENT: [(len(self._chosen) * states.shape[1], *states.shape[2:])] * len(rows)}

    def read(self, index: SupportsIndex, tensors: Collection[str] | None = None) -> dict[str, Any]:
        row = self._rows.read(index, (TEXT, STATES, TIMESTEPS))
        states, timesteps = self._read_states(index, row)
        if not np.array_equal(timesteps, self._stored_timesteps):
            raise InputError(f"{self.locate(index)}: {TIMESTEPS} differs from the first row's. Use one teacher's data.")
        return row | {LATENT: np.concatenate(states[self._chosen])}

    def order(self) -> Sequence[int]:
        """The teacher stores its trajectories in the order of their prompts."""
        return self._rows.order() if self._rows.fingerprint == self.fingerprint else range(len(self))

    def locate(self, index: SupportsIndex) -> str:
        return self._rows.locate(index)

    def _read_states(self, index: SupportsIndex, row: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        """The states, and the timestep of each. The last is the result, at 0."""
        states, timesteps = np.asarray(row.get(STATES, ())), np.ravel(row.get(TIMESTEPS, ())).astype(np.float64)
        if states.ndim < 5 or states.shape[:-4] not in (timesteps.shape, (1, *timesteps.shape)) or len(timesteps) < 2:
            raise InputError(f"{self.locate(index)}: {STATES} must be [steps, C, T, H, W], with as many {TIMESTEPS}.")
        # FastVideo stores the state after each step beside the timestep before it.
        return states.reshape(states.shape[-5:]), np.append(timesteps[1:], 0) if timesteps[-1] else timesteps


def choose_states(timesteps: np.ndarray, method: Kd) -> list[int]:
    """Which of a trajectory's noisy states the student learns from."""
    if method.t_list is None:
        # Counted from the clean end, since FastVideo's trajectories lack their first state.
        steps = len(timesteps) + (timesteps[0] < HORIZON)
        chosen = np.maximum(0, len(timesteps) - steps + np.arange(method.step_count) * steps // method.step_count)
    else:
        chosen = np.abs(timesteps - np.array(method.t_list[:-1])[:, None]).argmin(1)
        for asked, nearest in zip(method.t_list, timesteps[chosen], strict=False):
            if abs(asked - nearest) > _LARGEST_GAP:
                raise InputError(f"method.t_list: the trajectories have no state at {asked:g}. Use {nearest:.0f}.")
    if len(set(chosen)) < len(chosen):
        raise InputError(f"The trajectories have too few states ({len(timesteps)}) for {len(chosen)} distinct steps.")
    return chosen.tolist()
