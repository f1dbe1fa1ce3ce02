"""Opening whatever a user calls a model: a hub id, a diffusers folder, an export or a run."""

import contextlib
import hashlib
import logging
import os
from collections.abc import Iterator
from dataclasses import replace

from jaxvideo.errors import InputError, blaming
from jaxvideo.models.experts import Expert, TrainedAdapter
from jaxvideo.models.families import open_family
from jaxvideo.models.family import Family, Origin
from jaxvideo.models.folder import INDEX, ModelFolder
from jaxvideo.runs.checkpoints import Checkpoint, WeightChoice
from jaxvideo.runs.folder import RunFolder
from jaxvideo.runs.loras import lora_name
from jaxvideo.runs.record import SamplingRecord
from jaxvideo.storage import AnyPath, local, locate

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
    if checkpoint := Checkpoint.find(path) if step is None else Checkpoint.at(path, step):
        family, record = open_checkpoint(checkpoint), checkpoint.record
        folder = checkpoint.run.path if checkpoint.run.exists() else path
        family.origin = Origin(str(folder.resolve()), step=checkpoint.facts.step)
    elif (path / lora_name(0)).exists():
        raise InputError(f"{path} is a LoRA, not a whole model. Give its base as the model, and this folder as a LoRA.")
    else:
        family = open_family(ModelFolder.find(model, revision))
        record = SamplingRecord.of(family)
    if override is not None:
        _replace_weights(family, locate(override).resolve())
    return family, record


def open_checkpoint(checkpoint: Checkpoint, choice: WeightChoice | None = None) -> Family:
    """The trained model. A LoRA, or a part that trained alone, comes on top of the very weights that it began from."""
    facts, students = checkpoint.facts, checkpoint.student_weights(choice)
    if facts.lora_scale is None and "student" in facts.origins:
        with blaming(f"{checkpoint.path} holds no weights for sound, and needs the model that it began from"):
            family, _ = reopen(find_again(checkpoint, "student"))
        experts = [base.overlaid(student) for base, student in zip(family.experts, students, strict=False)]
    elif facts.lora_scale is None:
        family = open_family(base_model(checkpoint))
        experts = [Expert(family.network, student) for student in students]
    else:
        with blaming(f"{checkpoint.path} is a LoRA and needs the model that it was trained on"):
            family, _ = reopen(find_again(checkpoint, "student"))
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


def base_model(checkpoint: Checkpoint) -> ModelFolder:
    """Where a run's VAE, text encoder and configs are."""
    facts = checkpoint.facts
    with blaming(f"{checkpoint.path} needs the VAE and text encoder of the model that it began from"):
        if not is_gone(facts.base_model):
            return ModelFolder.find(facts.base_model, facts.base_revision)
        origin = find_again(checkpoint, "student")
        return open_model(origin.model, origin.revision, step=origin.step)[0].folder


def find_again(
    checkpoint: Checkpoint, role: str, named: tuple[str | None, str | None] | None = None, default: Origin | None = None
) -> Origin:
    """Where the model that a role began from is now. One that has moved must have the same weights.

    `named` are the role's `init_from` and replacement weights in a run file, by default the run's config.yaml.
    `default` stands for the origin of a role that version 1 did not record.
    """
    facts = checkpoint.facts
    origin = (facts.started_from | facts.origins).get(role) or default or Origin(facts.base_model, facts.base_revision)
    if not (gone := [path for path in (origin.model, origin.override) if path and is_gone(path)]):
        return origin
    named = named or _named_in(checkpoint.run, role)
    for model in _places(origin.model, named[0], checkpoint, search=origin.fingerprint is not None):
        for override in _places(origin.override, named[1], checkpoint, search=False) if origin.override else [None]:
            with contextlib.suppress(InputError):
                family, _ = open_model(model, origin.revision, override=override, step=origin.step)
                if origin.fingerprint in (None, pin(family).fingerprint):
                    logger.info("%s is gone. Using the same model at %s.", gone[0], override or model)
                    found = family.origin
                    return replace(origin, model=found.model, revision=found.revision, override=found.override)
    key = "init_from" if gone[0] == origin.model else "transformer_override_safetensor"
    raise InputError(
        f"{gone[0]} is gone, and no model with its weights is at hand. If it has moved, set models.{role}.{key} to its "
        f"new place: in your run file to resume, or in {checkpoint.run.config_file} to export or sample."
    )


def is_gone(model: str) -> bool:
    """Hub ids and built-in names do not move."""
    return (path := locate(model)) == path.absolute() and not path.exists()


def _named_in(run: RunFolder, role: str) -> tuple[str | None, str | None]:
    try:
        model = run.stored_settings()["models"][role]
        return str(model["init_from"]), model.get("transformer_override_safetensor")
    except (KeyError, TypeError):
        return None, None


def _places(recorded: str, named: str | None, checkpoint: Checkpoint, *, search: bool) -> Iterator[str]:
    """Where to look: as the user says, as far from the run as it was, and, for a renamed one, beside its old place."""
    if not is_gone(recorded):
        yield recorded
        return
    if named:
        yield named
    if then := checkpoint.facts.run_path:
        yield os.path.normpath(checkpoint.run.path / os.path.relpath(recorded, then))
    for folder in dict.fromkeys([locate(recorded).parent, checkpoint.run.path.parent]) if search else ():
        for entry in sorted(folder.glob("*"), key=str):
            with contextlib.suppress(PermissionError):
                if entry != checkpoint.run.path and ((entry / INDEX).is_file() or RunFolder(entry).exists()):
                    yield str(entry)


def _replace_weights(family: Family, path: AnyPath) -> None:
    if not path.exists():
        raise InputError(f"There are no replacement weights at {path}. Give a .safetensors file or a folder of them.")
    if family.boundary is not None:
        logger.warning("%s replaces the high-noise expert only.", path)
    family.experts = [Expert.from_files(family.network, local(path)), *family.experts[1:]]
    family.origin = replace(family.origin, override=str(path))
