"""Opening whatever a user calls a model: a hub id, a diffusers folder, an export or a run."""

import hashlib
import logging
import os
from dataclasses import replace
from typing import TYPE_CHECKING

from jaxvideo.errors import InputError, blaming
from jaxvideo.models.experts import Expert, TrainedAdapter
from jaxvideo.models.families import open_family
from jaxvideo.models.family import Family, Origin
from jaxvideo.models.folder import ModelFolder
from jaxvideo.runs.folder import RunFolder
from jaxvideo.runs.loras import lora_name
from jaxvideo.runs.record import SamplingRecord
from jaxvideo.storage import AnyPath, local, locate

if TYPE_CHECKING:
    from jaxvideo.runs.checkpoints import Checkpoint, WeightChoice

logger = logging.getLogger(__name__)


def open_model(
    model: str | os.PathLike[str],
    revision: str | None = None,
    *,
    override: str | os.PathLike[str] | None = None,
    step: int | None = None,
) -> tuple[Family, SamplingRecord]:
    """The model and how to sample it. A run opens at `step` or its newest, with its average once there is one.

    `override` is a safetensors file, or a folder of them, that replaces the weights of the first expert.
    """
    path = locate(model)
    if (run := RunFolder(path)).exists() or step is not None:
        from jaxvideo.runs.checkpoints import Checkpoint  # orbax is slow to import, and only runs need it

        checkpoint = Checkpoint.of(run, step)
        family, record = open_checkpoint(checkpoint), checkpoint.record
        family.origin = Origin(str(path.resolve()), step=checkpoint.facts.step)
    elif (path / lora_name(0)).exists():
        raise InputError(f"{path} is a LoRA, not a whole model. Give its base as the model, and this folder as a LoRA.")
    else:
        family = open_family(ModelFolder.find(model, revision))
        record = SamplingRecord.of(family)
    if override is not None:
        _replace_weights(family, locate(override).resolve())
    return family, record


def open_checkpoint(checkpoint: "Checkpoint", choice: "WeightChoice | None" = None) -> Family:
    """The trained model. A LoRA, or a part that trained alone, comes on top of the very weights that it began from."""
    facts, students = checkpoint.facts, checkpoint.student_weights(choice)
    if facts.lora_scale is None and "student" in facts.origins:
        with blaming(f"{checkpoint.path} holds no weights for sound, and needs the model that it began from"):
            family, _ = reopen(facts.origins["student"])
        experts = [base.overlaid(student) for base, student in zip(family.experts, students, strict=False)]
    elif facts.lora_scale is None:
        family = open_family(checkpoint.base_model())
        experts = [Expert(family.network, student) for student in students]
    else:
        with blaming(f"{checkpoint.path} is a LoRA and needs the model that it was trained on"):
            family, _ = reopen(facts.origins["student"])
        adapters = [TrainedAdapter(dict(one.tensors()), facts.lora_scale, facts.int8_base) for one in students]
        experts = [replace(base.merged(), adapter=one) for base, one in zip(family.experts, adapters, strict=False)]
    if len(students) != len(family.experts):
        raise InputError(
            f"{checkpoint.path} holds {len(students)} expert(s), and '{family.folder.name}' now has "
            f"{len(family.experts)}. Restore the model that the run began from."
        )
    family.experts = experts
    return family


def pin(family: Family) -> Origin:
    """What `reopen` needs to get these very weights again."""
    fingerprints = " ".join(expert.fingerprint for expert in family.experts)
    return replace(family.origin, fingerprint=hashlib.sha256(fingerprints.encode()).hexdigest()[:16])


def reopen(origin: Origin) -> tuple[Family, SamplingRecord]:
    """Open a pinned model, or refuse if its weights are gone or have changed."""
    family, record = open_model(origin.model, origin.revision, override=origin.override, step=origin.step)
    if pin(family).fingerprint != origin.fingerprint:
        raise InputError(f"The weights in {origin.override or origin.model} have changed. Put the earlier ones back.")
    return family, record


def _replace_weights(family: Family, path: AnyPath) -> None:
    if not path.exists():
        raise InputError(f"There are no replacement weights at {path}. Give a .safetensors file or a folder of them.")
    if family.boundary is not None:
        logger.warning("%s replaces the high-noise expert only.", path)
    family.experts = [Expert.from_files(family.network, local(path)), *family.experts[1:]]
    family.origin = replace(family.origin, override=str(path))
