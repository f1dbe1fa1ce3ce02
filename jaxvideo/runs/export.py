"""Writing weights out as a whole diffusers folder or as a LoRA."""

import json
import logging
import os
import shutil
from collections.abc import Iterable, Sequence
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
from jaxvideo.models.folder import INDEX, ModelFolder
from jaxvideo.models.lora_files import lora_tensors
from jaxvideo.models.tensors import count_parameters, write_tensors
from jaxvideo.runs.checkpoints import Checkpoint, WeightChoice
from jaxvideo.runs.folder import RunFolder
from jaxvideo.runs.loras import gate_name, lora_name
from jaxvideo.runs.opening import open_checkpoint
from jaxvideo.runs.record import RECORD_FILE, SCHEDULER_FILE, SamplingRecord
from jaxvideo.storage import AnyPath, check_space, locate, staged_folder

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
    """Export a run's checkpoint: by default the newest, and its EMA once that exists.

    A LoRA run gives LoRA files or, with `merge_lora`, a whole model like any other run. Of several hosts, the first
    writes.
    """
    cluster.start()
    output = locate(output)
    if cluster.is_leader():
        _export(locate(run), output, step, weights, dtype, merge_lora)
    cluster.wait_for_all()
    return output


def _export(
    run: AnyPath, output: AnyPath, step: int | None, weights: WeightChoice | None, dtype: str, merge_lora: bool
) -> None:
    if dtype not in DTYPES:
        raise InputError(f"Cannot export as '{dtype}'. Use one of: {', '.join(DTYPES)}.")
    checkpoint = Checkpoint.of(RunFolder(run), step)
    students = checkpoint.student_weights(weights)
    scale, itemsize = checkpoint.facts.lora_scale, jnp.dtype(dtype).itemsize
    if merge_lora and scale is None:
        raise InputError(f"The run {run} trained no LoRA, so there is none to merge. Export it without merging.")
    if merge_lora or (scale is None and "student" in checkpoint.facts.origins):
        family = open_checkpoint(checkpoint, weights)
        shapes, experts = family.network.weight_shapes(gated=family.has_gate), [e.tensors() for e in family.experts]
    else:
        shapes, experts = students[0].shapes, [student.tensors() for student in students]
    check_space(output, len(experts) * count_parameters(shapes) * itemsize, "the export")
    base = checkpoint.base_model()
    if scale is None or merge_lora:
        first, *second = (((name, array.astype(dtype, copy=False)) for name, array in one) for one in experts)
        write_model(output, base, first, checkpoint.record, *second)
    else:
        write_lora(output, open_family(base).network, list(map(dict, experts)), scale, checkpoint.record, dtype)
    kind = "EMA" if students[0].part == "ema" else "live"
    logger.info("Exported the %s weights of step %d to %s.", kind, checkpoint.facts.step, output)
    if scale is not None and not merge_lora:
        origin = checkpoint.facts.origins["student"]
        at_step = "" if origin.step is None else f" at step {origin.step}"
        logger.info("This LoRA goes on top of %s.", origin.override or origin.model + at_step)
    if checkpoint.record.sparsity is not None:
        logger.info("This model uses sparse attention: sample it with jaxvideo or FastVideo. diffusers cannot.")


def write_model(
    output: AnyPath, base: ModelFolder, tensors: Tensors, record: SamplingRecord, tensors_2: Tensors | None = None
) -> None:
    """Write `base` with other weights and another sampling record. `tensors_2` are those of the second expert."""
    experts = {name: one for name, one in zip(COMPONENTS, (tensors, tensors_2), strict=True) if one is not None}
    index, scheduler = base.config(INDEX), record.scheduler_config()
    family = open_family(base)
    with staged_folder(output, last=INDEX) as staged:
        for name, expert in experts.items():
            spelt = ((getattr(family.network.spellings(tensor), family.naming), array) for tensor, array in expert)
            write_tensors(staged / name, spelt)
            _write_json(staged / name / "config.json", base.config(f"{name}/config.json"))
        for name, entry in index.items():
            if isinstance(entry, list) and entry[0] is not None and name not in (*experts, "scheduler"):
                shutil.copytree(base.component(name), staged / name, copy_function=_link_or_copy)
        (staged / "scheduler").mkdir()
        _write_json(staged / SCHEDULER_FILE, scheduler)
        _write_json(staged / INDEX, index | {"scheduler": ["diffusers", scheduler["_class_name"]]})
        _write_json(staged / RECORD_FILE, record.stored())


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


def _write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _link_or_copy(source: str, target: str) -> None:
    """Share weights with the base model where the file system allows. Configs are copied, since people edit them."""
    if source.endswith(".safetensors"):
        try:
            return os.link(os.path.realpath(source), target)
        except OSError:
            pass
    shutil.copyfile(source, target)
