"""Putting LoRA files and exported LoRA folders on an opened model."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import pydantic

from jaxvideo.errors import InputError
from jaxvideo.models.family import Family
from jaxvideo.models.json_files import read_json
from jaxvideo.models.lora_files import read_lora
from jaxvideo.runs.folder import RunFolder
from jaxvideo.runs.record import RECORD_FILE, SamplingRecord
from jaxvideo.storage import AnyPath, local, locate

logger = logging.getLogger(__name__)

Location: TypeAlias = str | os.PathLike[str]
Lora: TypeAlias = Location | tuple[Location, float]
"""A file or folder, alone or with its scale."""

_SCHEDULE = {"solver", "shift", "steps", "timesteps", "guidance", "guidance_2"}
_ATTENTION = {"sparsity", "tile", "causal"}


def lora_name(expert: int) -> str:
    return "lora_2.safetensors" if expert else "lora.safetensors"


def gate_name(expert: int) -> str:
    return lora_name(expert).replace(".", ".gate.")


def add_loras(family: Family, record: SamplingRecord, loras: Sequence[Lora], loras_2: Sequence[Lora]) -> SamplingRecord:
    """Change the experts of `family`, and return how to sample the result.

    Files in `loras` are for the first expert and those in `loras_2` for the second. An export brings its own for each.
    """
    experts, records, changed = list(family.experts), {}, set()
    for first, given in enumerate((loras, loras_2)):
        for path, scale in _with_scales(given):
            copy = local(path, lambda name: "/" not in name)
            for offset, file in _files(copy):
                if (number := first + offset) >= len(experts):
                    raise InputError(f"{file} is for expert {number + 1}, and this model has {len(experts)}.")
                text_layers, folder = family.text_layers, path.parent if copy.is_file() else path
                changes = read_lora(file, family.network, scale, text_layers, folder)
                of_network = (change for change in changes if change.name not in text_layers)
                experts[number] = replace(experts[number], changes=(*experts[number].changes, *of_network))
                family.text_changes = *family.text_changes, *(one for one in changes if one.name in text_layers)
                changed.add(number)
            if scale and (file := copy / RECORD_FILE).exists():
                records[copy] = SamplingRecord.from_stored(read_json(file), file)
    if 0 < len(changed) < len(experts):
        logger.warning("Only the %s-noise expert has a LoRA.", "high" if 0 in changed else "low")
    family.experts = experts
    distilled = {path: one for path, one in records.items() if one.timesteps is not None}
    attending = {path: one for path, one in records.items() if one.sparsity is not None or one.causal}
    rounding = {path: one for path, one in records.items() if one.quant}
    return _adopt(_adopt(_adopt(record, distilled, _SCHEDULE), attending, _ATTENTION), rounding, {"quant"})


def _with_scales(loras: Sequence[Lora]) -> list[tuple[AnyPath, float]]:
    try:
        listed = pydantic.TypeAdapter(list[Path | tuple[Path, pydantic.FiniteFloat]]).validate_python(loras)
    except pydantic.ValidationError:
        raise InputError(f"LoRAs are a list of paths, or of (path, finite scale), not {loras!r:.200}.") from None
    pairs = (lora if isinstance(lora, tuple) else (lora, 1.0) for lora in listed)
    return [(_checked(locate(path)), scale) for path, scale in pairs]


def _checked(path: AnyPath) -> AnyPath:
    if not path.exists():
        raise InputError(f"There is no LoRA at {path}. Give a .safetensors file or an exported LoRA folder.")
    if RunFolder.find(path):
        raise InputError(f"{path} is a run. Give it as the model, or export it and give the export as a LoRA.")
    return path


def _files(path: Path) -> list[tuple[int, Path]]:
    """Each file of a LoRA, with the expert that it is for."""
    if path.is_file():
        return [(0, path)]
    ours = [(expert, path / name(expert)) for expert in (0, 1) for name in (lora_name, gate_name)]
    if exported := [(expert, file) for expert, file in ours if file.exists()]:
        return exported
    if len(files := list(path.glob("[!.]*.safetensors"))) != 1:
        raise InputError(f"{path} holds {len(files)} .safetensors files. Give the LoRA's own file.")
    return [(0, files[0])]


def _adopt(record: SamplingRecord, offers: dict[Path, SamplingRecord], fields: set[str]) -> SamplingRecord:
    """A LoRA that was distilled, or trained sparse or causal, works only with its own settings."""
    settings = [offer.model_dump(include=fields) for offer in offers.values()]
    if any(other != settings[0] for other in settings):
        names = " and ".join(map(str, offers))
        raise InputError(f"{names} need different settings ({', '.join(sorted(fields))}). Use one of them.")
    if not settings:
        return record
    logger.info("Sampling with the settings of %s: %s.", next(iter(offers)), settings[0])
    return record.parse(record.model_dump() | settings[0], next(iter(offers)))
