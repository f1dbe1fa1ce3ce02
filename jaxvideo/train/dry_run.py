"""Every check of a run that needs no weights, no data and no devices."""

import dataclasses
import logging
import math
import os
from pathlib import Path

from jaxvideo.errors import InputError
from jaxvideo.hardware import Machine
from jaxvideo.runs.folder import RunFolder
from jaxvideo.storage import locate
from jaxvideo.train.cast import Cast, outline_cast
from jaxvideo.train.config import DataPath, RunConfig
from jaxvideo.train.methods import Method
from jaxvideo.train.methods.custom import Custom
from jaxvideo.train.program import Program
from jaxvideo.train.resolve import as_begun, check_same_run, resolve, resolve_alone, with_roles
from jaxvideo.train.resuming import ResumePoint
from jaxvideo.train.suitability import check_suited
from jaxvideo.train.validation_prompts import ValidationPrompts

logger = logging.getLogger(__name__)


def dry_run(config: RunConfig) -> RunConfig:
    """The run with the defaults that follow from its file, or the `InputError` that `fit` would raise."""
    method, saving = config.method, config.training.checkpoint
    if isinstance(method, Custom):
        raise method.refusal()
    run = RunFolder(locate(saving.output_dir).absolute())
    if _is_here(run.path):
        run.check_free()
    is_in_reach = "://" not in f"{run.path} {saving.resume_from_checkpoint}"
    may_resume = _is_here(run.path) or saving.resume_from_checkpoint != "latest"
    start = ResumePoint.find(config, run) if is_in_reach and may_resume else ResumePoint()
    config = start.follow_moved_models(with_roles(as_begun(config, start.earlier), method))
    earlier = start.earlier
    cast = outline_cast(config)
    check_suited(config, method, cast)
    if config.training.data.data_path is None:
        raise InputError("training.data.data_path is not set. Give the folder that `jaxvideo preprocess` wrote.")
    shapes = _assumed_shapes(earlier or config, method, cast)
    resolved, record = resolve(config, method, cast, earlier, shapes)
    if earlier:
        check_same_run(resolved, earlier, start.folder or run.path)
    mesh = config.training.distributed.mesh
    machine = dataclasses.replace(Machine.named("h100-1"), count=math.prod(dict(mesh or {}).values()))
    student = Program(resolved, method, cast, record, shapes, machine).record(0)

    validation = config.callbacks.validation
    prompts = validation.dataset_file if validation else None
    files = [prompts, *(model.transformer_override_safetensor for model in config.models.by_role.values())]
    absent = [file for file in files if file and not _is_here(file)]
    if absent:
        _report_absent(absent, config.training.data.data_path)
    if validation:
        checked = validation.model_copy(update={"dataset_file": None} if prompts in absent else {})
        ValidationPrompts(checked, cast["student"].family, config.training.data.seed).requests(student)
    return resolve_alone(config, method, earlier)


def _report_absent(files: list[str], data_path: DataPath) -> None:
    """Where the data is, the run's other files must be too. Without the data, this is not the machine that trains."""
    on_disk = [file for file in files if "://" not in file]
    if on_disk and all(map(_is_here, [data_path] if isinstance(data_path, str) else data_path)):
        raise InputError(f"The run needs {' and '.join(on_disk)}, and there is nothing there. Correct the path.")
    logger.warning("The run needs these, which are not on this disk and were not checked: %s.", ", ".join(files))


def _is_here(path: str | os.PathLike[str]) -> bool:
    """A bucket is not asked: the machine that checks a run may lack the access of those that will train it."""
    return Path(locate(path)).exists()


def _assumed_shapes(config: RunConfig, method: Method, cast: Cast) -> list[tuple[int, ...]]:
    """The smallest latents that the data could hold, since longer ones only add reasons to refuse."""
    family = cast["student"].family
    if not method.latents_needed_by and family.image_input != "channels":
        return []
    return [(family.geometry.channels, config.training.data.num_latent_t or 1, *family.geometry.patch[1:])]
