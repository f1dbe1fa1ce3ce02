"""`fit`: check everything that can be checked, then train."""

import contextlib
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
from jaxvideo.runs.checkpoint_writer import TIMED_KEPT
from jaxvideo.runs.derived import claim_validation_folder, remove_later_steps
from jaxvideo.runs.export import export
from jaxvideo.runs.folder import RunFolder
from jaxvideo.storage import AnyPath, check_space, locate, storage_of, write_atomically
from jaxvideo.train.batches import open_loader
from jaxvideo.train.cast import open_cast
from jaxvideo.train.config import RunConfig
from jaxvideo.train.config_file import as_tree, as_yaml, load_config
from jaxvideo.train.loop import Loop
from jaxvideo.train.methods import METHODS
from jaxvideo.train.methods.base import Method, Setup
from jaxvideo.train.methods.custom import Custom
from jaxvideo.train.program import Program
from jaxvideo.train.resolve import as_begun, resolve, with_roles
from jaxvideo.train.resuming import ResumePoint, check_hosts_agree, lasting_facts, protect_sources
from jaxvideo.train.suitability import check_suited
from jaxvideo.train.trainer import Trainer
from jaxvideo.train.validation import Validator
from jaxvideo.train.watch import CollapseWatch

logger = logging.getLogger(__name__)


@dataclass(frozen=True, init=False)
class Run:
    """A run's folder. It holds no device memory."""

    path: AnyPath

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not RunFolder(found := locate(path).absolute()).exists():
            raise InputError(f"{found} is not a run folder. Give the training.checkpoint.output_dir of a run.")
        object.__setattr__(self, "path", found)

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
    storage_of(run.path).orbax_path(run.checkpoints.resolve())  # refuses a name now, and not at the first save
    run.check_free()
    with contextlib.ExitStack() as held:
        # A run's checkpoints are looked at only under its lock. A new folder is made only once the checks have passed.
        if is_claimed := cluster.leader_says(run.exists()):
            held.enter_context(run.claimed())
        job = _Job(config, run, dataset, method)
        job.prepare()
        if not is_claimed:
            held.enter_context(run.claimed())
            if cluster.leader_says(run.exists()):
                raise InputError(f"Another process has started a run in {run.path}. Run this again to resume it.")
        job.train()
    return Run(run.path)


class _Job:
    """Building one makes every check, and writes nothing."""

    def __init__(self, config: RunConfig, run: RunFolder, dataset: Any, method: Method | None) -> None:
        self._run, self._start = run, (start := ResumePoint.find(config, run))
        config = as_begun(config, start.earlier)
        if method is not None:
            recorded = method if type(method) in METHODS.values() else Custom.describing(method)
            section = recorded.model_dump(mode="json", by_alias=True, exclude_none=True)
            config = load_config(as_tree(config) | {"method": section})
            start.assume_method(section)
        self._method = method = method or config.method
        if isinstance(method, Custom):
            raise method.refusal()
        config = start.follow_moved_models(with_roles(config, method))
        self._cast = cast = open_cast(config, start.facts)
        check_hosts_agree(cast)
        require_accelerator(cast["student"].family)
        check_suited(config, method, cast)
        data = config.training.data.data_path if dataset is None else dataset
        self._loader = loader = open_loader(config, method, cast["student"].family, data)
        config, self._record = resolve(config, method, cast, start.earlier, loader.latent_shapes, loader.clip_settings)
        self._config = config
        start.check_continues(config, loader)
        self._trainer, self._validator = self._lay_out(method, loader)
        if run.steps()[-1:] != [config.training.loop.max_train_steps]:
            needed = self._trainer.program.holdings.checkpoint_bytes * _new_checkpoints(config, run)
            check_space(run.checkpoints, needed, "checkpoints")

    def prepare(self) -> None:
        """This can take hours, so it follows the checks. It may refuse too, so a new run has no folder yet."""
        config, family = self._config, self._trainer.family
        with kernel_policy(config.training.attention_kernel):
            prepared = self._method.prepare(Setup(config, {}), self._cast, self._loader.source)
        if prepared:
            self._loader = open_loader(config, prepared.method, family, prepared.rows, prepared.latents_per_row)
            self._trainer, self._validator = self._lay_out(prepared.method, self._loader)

    def train(self) -> None:
        """Call with the run folder claimed."""
        config, run, checkpoint = self._config, self._run, self._start.checkpoint
        trainer, validator, loader = self._trainer, self._validator, self._loader
        frozen = trainer.program.holdings.frozen_facts
        videos = validator.folder if validator else run.path / "validation"
        with cluster.failing_together("set up the run folder"):
            if cluster.is_leader():
                if videos != run.path / "validation":
                    claim_validation_folder(videos, run, inherited=self._start.validated_in(videos, run))
                protect_sources(config, self._cast, frozen, run)
        facts = lasting_facts(config, self._cast, frozen, run) | {"resumed_from": self._start.resumed_from}
        recorded = checkpoint.facts.attention_kernels if checkpoint else None
        with kernel_policy(config.training.attention_kernel, recorded=recorded), contextlib.ExitStack() as held:
            held.callback(trainer.release)
            if cluster.is_leader():
                write_atomically(run.config_file, as_yaml(as_tree(config)))
            logger.info("%s\nRun folder %s", trainer.program.summary(), run.path)
            if validator:
                validator.encode_prompts()
            if checkpoint:
                logger.info("Resuming after step %d.", checkpoint.facts.step)
            trainer.load(checkpoint, loader)
            if cluster.is_leader():
                remove_later_steps(run, videos, trainer.step)
            watch = None
            if trainer.program.guidance and config.callbacks.collapse_watch.every_steps:
                watch = CollapseWatch(trainer, loader, run, healthy=checkpoint is None or checkpoint.facts.healthy)
            Loop(trainer, loader, run, validator, watch, facts).run()

    def _lay_out(self, method: Method, loader: Loader) -> tuple[Trainer, Validator | None]:
        trainer = Trainer(Program(self._config, method, self._cast, self._record, loader.latent_shapes))
        settings = self._config.callbacks.validation
        return trainer, Validator(settings, trainer, self._run) if settings else None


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
