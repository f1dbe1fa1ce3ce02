"""Writing weights out as a whole diffusers folder or as a LoRA."""

import json
import logging
import os
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from safetensors.numpy import save_file

from jaxvideo import cluster
from jaxvideo.errors import InputError
from jaxvideo.models.blueprint import Weights
from jaxvideo.models.experts import COMPONENTS, gate_names
from jaxvideo.models.families import open_family
from jaxvideo.models.family import Network
from jaxvideo.models.folder import INDEX, ModelFolder, read_json
from jaxvideo.models.lora_files import lora_tensors
from jaxvideo.models.tensors import count_parameters, write_tensors
from jaxvideo.runs.checkpoints import Checkpoint, WeightChoice
from jaxvideo.runs.fastvideo_settings import FASTVIDEO_FILE, fastvideo_advice, fastvideo_config
from jaxvideo.runs.loras import gate_name, lora_name
from jaxvideo.runs.opening import base_model, open_checkpoint
from jaxvideo.runs.record import RECORD_FILE, SCHEDULER_FILE, SamplingRecord
from jaxvideo.storage import UNFINISHED, AnyPath, check_space, locate, staged_folder

logger = logging.getLogger(__name__)

DTYPES = ("float32", "bfloat16", "float16")

Tensors = Iterable[tuple[str, np.ndarray]]


def export(
    run: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    step: int | None = None,
    weights: WeightChoice | None = None,
    dtype: str = "float32",
    merge_lora: bool = False,
) -> AnyPath:
    """Export a checkpoint, `RUN/checkpoints/N` or by default a run's newest, and its EMA once that exists.

    A LoRA run gives LoRA files or, with `merge_lora`, a whole model like any other run. Of several hosts, the first
    writes.
    """
    cluster.start()
    output = locate(output)
    with cluster.failing_together("write the export"):
        if cluster.is_leader():
            _export(locate(run), output, step, weights, dtype, merge_lora)
    return output


def _export(
    run: AnyPath, output: AnyPath, step: int | None, weights: WeightChoice | None, dtype: str, merge_lora: bool
) -> None:
    if dtype not in DTYPES:
        raise InputError(f"Cannot export as '{dtype}'. Use one of: {', '.join(DTYPES)}.")
    checkpoint = Checkpoint.at(run, step)
    facts, students = checkpoint.facts, checkpoint.student_weights(weights)
    if merge_lora and facts.lora_scale is None:
        raise InputError(f"The run {run} trained no LoRA, so there is none to merge. Export it without merging.")
    if facts.lora_scale is None or merge_lora:
        advice = _export_model(checkpoint, output, weights, dtype)
    else:
        base = _StoredConfigs(facts.base_model, Path(facts.base_model), configs=facts.base_configs)
        network = open_family(base if facts.base_configs else base_model(checkpoint)).network
        adapters = [dict(student.tensors()) for student in students]
        write_lora(output, network, adapters, facts.lora_scale, checkpoint.record, dtype)
        origin = facts.origins["student"]
        at_step = "" if origin.step is None else f" at step {origin.step}"
        advice = f"This LoRA goes on top of {origin.override or origin.model + at_step}."
    kind = "EMA" if students[0].part == "ema" else "live"
    logger.info("Exported the %s weights of step %d to %s.", kind, facts.step, output)
    if checkpoint.record.sparsity is not None:
        logger.info("This model uses sparse attention: sample it with jaxvideo or FastVideo. diffusers cannot.")
    logger.info("%s", advice)


def _export_model(checkpoint: Checkpoint, output: AnyPath, weights: WeightChoice | None, dtype: str) -> str:
    """Returns how to sample the export in FastVideo."""
    family = open_checkpoint(checkpoint, weights)
    if "student" in checkpoint.facts.origins:
        experts = [expert.tensors() for expert in family.experts]
    else:  # these need no device
        experts = [student.tensors() for student in checkpoint.student_weights(weights)]
    first, *second = (((name, array.astype(dtype, copy=False)) for name, array in one) for one in experts)
    write_model(output, family.folder, first, checkpoint.record, *second, dtype=dtype)
    return fastvideo_advice(output, family, checkpoint.record)


def write_model(
    output: AnyPath,
    base: ModelFolder,
    tensors: Tensors,
    record: SamplingRecord,
    tensors_2: Tensors | None = None,
    *,
    dtype: DTypeLike = np.float32,
) -> None:
    """Write `base` with other weights, of `dtype`, and another sampling record. `tensors_2` are the second expert's.

    The other components are copied. Through a link, a tool that rewrites the export would change the base too.
    """
    experts = {name: one for name, one in zip(COMPONENTS, (tensors, tensors_2), strict=True) if one is not None}
    index, scheduler, family = base.config(INDEX), record.scheduler_config(), open_family(base)
    copied = [name for name, entry in index.items() if isinstance(entry, list) and entry[0] is not None]
    shapes = family.network.weight_shapes(gated=record.sparsity is not None)
    with staged_folder(output, last=INDEX) as staged:
        files = [file for name in copied if name not in (*experts, "scheduler") for file in base.component_files(name)]
        size = len(experts) * count_parameters(shapes) * jnp.dtype(dtype).itemsize
        check_space(staged, size + sum(file.stat().st_size for file in files), f"the export to {output}")
        for name, expert in experts.items():
            spelt = ((getattr(family.network.spellings(tensor), family.naming), array) for tensor, array in expert)
            write_tensors(staged / name, spelt)
            _write_json(staged / name / "config.json", base.config(f"{name}/config.json"))
        for file in files:
            (copy := staged / file.relative_to(base.path)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        (staged / "scheduler").mkdir()
        _write_json(staged / SCHEDULER_FILE, scheduler)
        _write_json(staged / INDEX, index | {"scheduler": ["diffusers", scheduler["_class_name"]]})
        _write_json(staged / RECORD_FILE, record.stored())
        _write_json(staged / FASTVIDEO_FILE, fastvideo_config(record))


def write_lora(
    output: AnyPath,
    network: Network,
    adapters: Sequence[Weights],
    scale: float,
    record: SamplingRecord,
    dtype: DTypeLike,
) -> None:
    """Write each expert's adapter, from the host or the devices. The gate's goes apart, since other tools refuse it."""
    gates = tuple(name.removesuffix("weight") for name in gate_names(network))
    with staged_folder(output) as staged:
        for expert, adapter in enumerate(adapters):
            for file, of_gate in ((staged / lora_name(expert), False), (staged / gate_name(expert), True)):
                part = {name: np.asarray(array) for name, array in adapter.items() if name.startswith(gates) == of_gate}
                if tensors := lora_tensors(part, scale, network):
                    rounded = {key: np.ascontiguousarray(array, dtype) for key, array in tensors.items()}
                    save_file(rounded, file, metadata={"format": "pt"})
        _write_json(staged / RECORD_FILE, record.stored())


def export_names(folder: AnyPath) -> set[str]:
    """What an export wrote at the top of its folder, as against what was put there since."""
    names = {INDEX, RECORD_FILE, FASTVIDEO_FILE, *map(lora_name, (0, 1)), *map(gate_name, (0, 1))}
    if (folder / UNFINISHED).exists():
        return {entry.name for entry in folder.glob("*")}
    return names | set(read_json(folder / INDEX)) if (folder / INDEX).is_file() else names


@dataclass(frozen=True)
class _StoredConfigs(ModelFolder):
    """Stands in for a LoRA's base, which may be gone, with the config files that the checkpoint recorded."""

    configs: dict[str, Any] = field(default_factory=dict)

    def config(self, file: str) -> dict[str, Any]:
        return self.configs.get(file, {})


def _write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
