"""`fit`: check everything that can be checked, then train."""

import logging
import os
from dataclasses import dataclass
from typing import Any

from jaxvideo import cluster
from jaxvideo.attention import kernel_policy
from jaxvideo.data import Loader
from jaxvideo.errors import InputError
from jaxvideo.inference.pipeline import Pipeline
from jaxvideo.models.devices import require_accelerator
from jaxvideo.runs.checkpoints import TIMED_KEPT, Checkpoint
from jaxvideo.runs.export import export
from jaxvideo.runs.folder import RunFolder
from jaxvideo.storage import AnyPath, check_space, local, locate
from jaxvideo.storage.files import write_atomically
from jaxvideo.train.batches import open_loader
from jaxvideo.train.cast import open_cast
from jaxvideo.train.config import RunConfig
from jaxvideo.train.config_file import as_tree, as_yaml, load_config
from jaxvideo.train.loop import Loop
from jaxvideo.train.methods.base import Method, Setup
from jaxvideo.train.program import Program
from jaxvideo.train.resolve import check_same_run, resolve, with_roles
from jaxvideo.train.suitability import check_suited
from jaxvideo.train.trainer import Trainer
from jaxvideo.train.validation import Validator
from jaxvideo.train.watch import CollapseWatch

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A finished run. It reads its folder and holds no device memory."""

    path: AnyPath

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One dict for each step."""
        return RunFolder(self.path).read_metrics()

    def pipeline(self, dtype: str = "auto") -> Pipeline:
        return Pipeline.from_pretrained(self.path, dtype)

    def export(self, folder: str | os.PathLike[str], **options: Any) -> AnyPath:
        """Write a diffusers folder. The options are those of `jaxvideo.export`."""
        return export(self.path, folder, **options)


def fit(config: RunConfig, *, dataset: Any = None, method: Method | None = None) -> Run:
    """Train, or resume if the output folder holds this run.

    `dataset` replaces `data_path` with any random-access source of rows, and `method` replaces the file's method.
    """
    cluster.start()
    run = RunFolder(locate(config.training.checkpoint.output_dir).absolute())
    run.check_free()
    origin, checkpoint = _resume_point(config, run)
    earlier = load_config(local(origin.config_file)) if origin else None
    method = method or config.method
    config = with_roles(config, method)
    cast = open_cast(config, checkpoint.facts if checkpoint else None)
    require_accelerator(cast["student"].family)
    check_suited(config, method, cast)
    data = config.training.data.data_path if dataset is None else dataset
    loader = open_loader(config, method, cast["student"].family, data)
    config, record = resolve(config, method, cast, earlier, loader.latent_shapes)
    if origin and earlier:
        check_same_run(config, earlier, origin.path)
    if checkpoint:
        _check_continues(checkpoint, config, loader)

    def lay_out(method: Method, loader: Loader) -> tuple[Trainer, Validator | None]:
        trainer = Trainer(Program(config, method, cast, record, loader.latent_shapes))
        return trainer, Validator(config.callbacks.validation, trainer, run) if config.callbacks.validation else None

    trainer, validator = lay_out(method, loader)
    if run.steps()[-1:] != [config.training.loop.max_train_steps]:
        check_space(run.path, trainer.program.holdings.checkpoint_bytes * _new_checkpoints(config, run), "checkpoints")
    # A preparation can take hours, so it comes after every check.
    with kernel_policy(config.training.attention_kernel):
        prepared = method.prepare(Setup(config, {}), cast, loader.source)
    if prepared:
        loader = open_loader(config, prepared.method, trainer.family, prepared.rows, prepared.latents_per_row)
        trainer, validator = lay_out(prepared.method, loader)
    recorded = checkpoint.facts.attention_kernels if checkpoint else None
    with run.claimed(), kernel_policy(config.training.attention_kernel, recorded=recorded):
        if cluster.is_leader():
            write_atomically(run.config_file, as_yaml(as_tree(config)))
        logger.info("%s\nRun folder %s", trainer.program.summary(), run.path)
        try:
            if validator:
                validator.encode_prompts()
            if checkpoint:
                logger.info("Resuming after step %d.", checkpoint.facts.step)
            trainer.load(checkpoint, loader)
            watch = None
            if trainer.program.guidance and config.callbacks.collapse_watch.every_steps:
                watch = CollapseWatch(trainer, loader, run, healthy=checkpoint is None or checkpoint.facts.healthy)
            Loop(trainer, loader, run, validator, watch).run()
        finally:
            trainer.release()
    return Run(run.path)


def _resume_point(config: RunConfig, run: RunFolder) -> tuple[RunFolder | None, Checkpoint | None]:
    """The run that this one continues, if any, and its checkpoint, if any. The output folder's own comes first."""
    if run.steps():
        return run, Checkpoint.of(run)
    if (named := config.training.checkpoint.resume_from_checkpoint) not in ("latest", ""):
        path = locate(named).absolute()
        one_step = path.name.isdecimal() and path.parent.name == run.checkpoints.name
        origin = RunFolder(path.parent.parent if one_step else path)
        return origin, Checkpoint.of(origin, int(path.name) if one_step else None)
    return run if run.read_metrics() else None, None


def _check_continues(checkpoint: Checkpoint, config: RunConfig, loader: Loader) -> None:
    if checkpoint.facts.data_fingerprint != loader.fingerprint:
        raise InputError(
            f"The data has changed since {checkpoint.path} was saved, so its order cannot continue. Restore the data, "
            "or start a new run with models.student.init_from set to this run's folder."
        )
    if checkpoint.facts.step > (last_step := config.training.loop.max_train_steps):
        raise InputError(
            f"{checkpoint.path} is past training.loop.max_train_steps ({last_step}). Raise that to train on."
        )


def _new_checkpoints(config: RunConfig, run: RunFolder) -> int:
    """How many more checkpoints than now are on disk at the peak, counting the one being written."""
    saving, steps = config.training.checkpoint, run.steps()
    period, remaining = (
        saving.training_state_checkpointing_steps,
        config.training.loop.max_train_steps - max(steps, default=0),
    )
    scheduled = remaining // period if period else 0
    if saving.checkpoints_total_limit:
        scheduled = min(scheduled, saving.checkpoints_total_limit)
    return max(
        1, min(remaining, scheduled + (TIMED_KEPT if saving.every_minutes else 0) + 1 - min(len(steps), TIMED_KEPT))
    )
