"""A role (student, teacher or critic) inside the jitted step: which weights make up each of its experts."""

from dataclasses import dataclass

from jaxvideo.diffusion.noise import HORIZON
from jaxvideo.models.blueprint import Weights
from jaxvideo.models.family import Network
from jaxvideo.models.lora import with_adapter
from jaxvideo.models.matrices import Quant
from jaxvideo.models.quantisation import in_eight_bits
from jaxvideo.train.optimiser import AdamW, RoleState

State = dict[str, RoleState]
"""By expert, for the roles that train."""

Bases = dict[str, tuple[Weights, ...]]
"""Weights that never train, for each expert. Roles that start from one checkpoint read one entry."""


@dataclass(frozen=True)
class Role:
    name: str
    network: Network
    optimiser: AdamW | None = None
    """None if the role is frozen."""
    base: str | None = None
    """Its entry of `Bases`, unless all its weights train."""
    lora_scale: float = 1.0
    boundary: float | None = None
    """With two experts, the noise level from which the first one serves."""
    quant: Quant | None = None

    @property
    def experts(self) -> tuple[str, ...]:
        """The names under which the state and checkpoints hold them."""
        return (self.name,) if self.boundary is None else (self.name, f"{self.name}_2")

    def expert_at(self, timestep: float | None) -> str:
        return self.experts_at(timestep)[0]

    def experts_at(self, timestep: float | None) -> tuple[str, ...]:
        """The one that serves a timestep; for None, all."""
        if timestep is None or self.boundary is None:
            return self.experts
        return (self.experts[float(timestep) < HORIZON * self.boundary],)

    def weights(self, state: State, bases: Bases, *, average: bool) -> list[Weights]:
        """The whole weights of each expert."""
        if self.optimiser is None:
            return list(bases[self.base or self.name])
        return [
            self.assemble(one, state[one].average if average else state[one].weights, bases) for one in self.experts
        ]

    def assemble(self, expert: str, trained: Weights, bases: Bases) -> Weights:
        """An expert's whole weights, given those that train."""
        if self.base is not None:
            trained = with_adapter(bases[self.base][self.experts.index(expert)], trained, self.lora_scale)
        return in_eight_bits(trained, self.quant)
