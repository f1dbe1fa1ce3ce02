"""The models that play a run's roles, opened and checked against each other. No weights are read."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxvideo.errors import InputError, blaming
from jaxvideo.models.experts import Expert
from jaxvideo.models.families import outline_released
from jaxvideo.models.family import Family, latent_statistics
from jaxvideo.models.folder import ReleasedShapes
from jaxvideo.runs import open_model, reopen
from jaxvideo.runs.checkpoints import Facts
from jaxvideo.runs.record import SamplingRecord
from jaxvideo.storage import locate
from jaxvideo.train.config import RunConfig


class Player(NamedTuple):
    family: Family
    record: SamplingRecord
    """How its checkpoint samples, before any training."""


Cast = dict[str, Player]


def open_cast(config: RunConfig, resumed: Facts | None) -> Cast:
    """Roles that name one checkpoint get one `Player`. A resumed run gets the very frozen weights that it had."""
    sources = {role: (m.init_from, m.transformer_override_safetensor) for role, m in config.models.by_role.items()}
    pinned = {sources[role]: origin for role, origin in (resumed.origins if resumed else {}).items() if role in sources}
    opened: dict[tuple[str, str | None], Player] = {}
    cast = {}
    for role, source in sources.items():
        if source not in opened:
            with blaming(f"models.{role}"):
                revision = resumed.base_revision if resumed and role == "student" else None
                family, record = (
                    reopen(pinned[source]) if source in pinned else open_model(source[0], revision, override=source[1])
                )
                if cast:
                    _check_same_spaces(family, cast["student"].family)
            opened[source] = Player(family, record.keeping_gate(family))
        cast[role] = opened[source]
    return cast


def outline_cast(config: RunConfig) -> Cast:
    """The same from shapes alone: with no weights and, for released models, no network."""
    players: dict[tuple[str, str | None], Player] = {}
    cast = {}
    for role, model in config.models.by_role.items():
        if (source := (model.init_from, model.transformer_override_safetensor)) not in players:
            with blaming(f"models.{role}"):
                players[source] = _outlined(model.init_from)
                if cast:
                    _check_same_spaces(players[source].family, cast["student"].family)
        cast[role] = players[source]
    return cast


@dataclass(frozen=True)
class _Outline:
    """Stands in for stored weights, of which only the shapes are asked for."""

    shapes: dict[str, tuple[int, ...]]


def _outlined(model: str) -> Player:
    """A model is taken to have the gate of sparse attention if it samples sparsely."""
    if (family := outline_released(model)) and not locate(model).exists():
        record = SamplingRecord.of(family)
    else:
        family, record = open_model(model)
    outline: Any = _Outline(family.network.weight_shapes(gated=record.sparsity is not None))
    family.experts = [Expert(family.network, outline) for _ in family.experts]
    return Player(family, record)


def _check_same_spaces(other: Family, student: Family) -> None:
    """Roles hand latents and text to each other, which must mean the same to all of them."""
    has_statistics = not any(isinstance(family.folder, ReleasedShapes) for family in (other, student))

    def facts(family: Family) -> dict[str, object]:
        geometry = family.geometry
        statistics = np.round(latent_statistics(family), 4).ravel().tolist() if has_statistics else None
        return {
            f"{geometry.channels} latent channels": "latent space",
            f"a VAE stride of {geometry.frame_stride} x {geometry.pixel_stride}": "latent space",
            f"latent statistics {statistics}": "latent space",
            f"text {family.text_width} wide": "text encoder",
            "an image" if family.image_input == "channels" else "text alone": "input",
        }

    for (theirs, kind), ours in zip(facts(other).items(), facts(student), strict=True):
        if theirs != ours:
            raise InputError(
                f"'{other.folder.name}' has another {kind} than the student: {theirs:.60} against {ours:.60}. "
                "Use models that share a VAE, a text encoder and their inputs."
            )
