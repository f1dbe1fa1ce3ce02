"""Training checkpoints: orbax trees of {role: {part: {tensor name: array}}}, and a few facts beside them."""

import contextlib
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from orbax.checkpoint import v1 as ocp

from jaxvideo import cluster
from jaxvideo.errors import InputError, blaming
from jaxvideo.models.blueprint import Weights
from jaxvideo.models.configs import parse_config
from jaxvideo.models.family import Origin
from jaxvideo.models.folder import ModelFolder
from jaxvideo.models.tensors import Shapes
from jaxvideo.runs import retention
from jaxvideo.runs.checkpoint_files import CheckpointFiles
from jaxvideo.runs.folder import RunFolder
from jaxvideo.runs.record import SamplingRecord, check_version
from jaxvideo.sharding import weight_sharding
from jaxvideo.storage import AnyPath

VERSION = 1
TIMED_KEPT = 2
STUDENTS = ("student", "student_2")
"""The roles that hold the trained model's experts."""

WeightChoice = Literal["ema", "live"]


@dataclass(frozen=True)
class Facts:
    """What a checkpoint records besides tensors."""

    step: int
    timed: bool
    """Saved by the clock or an interrupt, not by the schedule, and so replaced by newer ones."""
    base_model: str
    base_revision: str | None
    rows_consumed: int
    data_fingerprint: str
    ema_started: bool
    sampling: dict[str, Any]
    healthy: bool = True
    """False if the collapse watch's alarm was on. The newest healthy checkpoint is always kept."""
    lora_scale: float | None = None
    """Alpha over rank, if the student's parts hold only an adapter. `origins["student"]` is then its base."""
    int8_base: bool = False
    origins: dict[str, Origin] = field(default_factory=dict)
    """`runs.pin(family)` of each role whose frozen weights the checkpoint leaves out."""
    attention_kernels: dict[str, str] = field(default_factory=dict)
    """The backend that ran each attention call on an accelerator, so that a resume takes the same ones."""


class Checkpoint:
    """A complete checkpoint, for reading."""

    def __init__(self, path: AnyPath) -> None:
        self.path = path.resolve()
        self.files = CheckpointFiles(self.path)
        stored = self.files.custom_metadata
        check_version(stored, VERSION, path)
        self.facts = parse_config(Facts, stored, str(path))
        self.record = SamplingRecord.from_stored(self.facts.sampling, path)

    @classmethod
    def of(cls, run: RunFolder, step: int | None = None) -> "Checkpoint":
        """The checkpoint of `step`, or the newest."""
        if not run.exists():
            raise InputError(f"{run.path} is not a run folder. Give the training.checkpoint.output_dir of a run.")
        if not (steps := run.steps()):
            raise InputError(f"The run {run.path} has no checkpoint yet.")
        if step is not None and step not in steps:
            raise InputError(f"The run {run.path} has no checkpoint of step {step}. It has: {steps}.")
        return cls(run.checkpoints / str(steps[-1] if step is None else step))

    def base_model(self) -> ModelFolder:
        with blaming(f"{self.path} needs the VAE and text encoder of the model that it began from"):
            return ModelFolder.find(self.facts.base_model, self.facts.base_revision)

    def restore_onto(self, shardings: Mapping[str, Any]) -> Any:
        """Read the tensors that a tree of shardings names, each straight into its shards."""
        return jax.tree.map_with_path(
            lambda path, sharding: self.files.load(jax.tree_util.keystr(path, simple=True, separator="."), sharding),
            shardings,
        )

    def student_weights(self, choice: WeightChoice | None = None) -> list["CheckpointWeights"]:
        """Each expert of the trained model. By default its average once that exists, as in validation."""
        if choice not in (None, "ema", "live"):
            raise InputError(f"weights must be 'ema' or 'live', not {choice!r}.")
        if choice == "ema" and not self.facts.ema_started:
            raise InputError(
                f"{self.path} has no EMA: callbacks.ema is unset or had not started. Use the live weights."
            )
        part = "ema" if choice != "live" and self.facts.ema_started else "weights"
        return [expert for role in STUDENTS if (expert := CheckpointWeights(self.files, role, part)).shapes]


class CheckpointWeights:
    """One set of the student's weights in a checkpoint, as a `WeightSource`."""

    def __init__(self, files: CheckpointFiles, role: str, part: str) -> None:
        self._files, self._prefix, self.part = files, f"{role}.{part}.", part
        self.fingerprint = f"{role} {part} {files.saved_at}"
        own = (name for name in files.shapes if name.startswith(self._prefix))
        self.shapes = {name.removeprefix(self._prefix): files.shapes[name] for name in own}

    def load(self, shapes: Shapes, mesh: Mesh, dtype: DTypeLike) -> Weights:
        for name, shape in shapes.items():
            if self.shapes.get(name) != shape:
                raise InputError(
                    f"{self._files.path} has no {name} of shape {list(shape)}, which its base model's config.json "
                    "asks for. Restore the model that the run began from."
                )
        return {
            name: self._files.load(self._prefix + name, weight_sharding(shape, mesh), dtype)
            for name, shape in shapes.items()
        }

    def tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each in turn, on the host, without touching a device."""
        return ((name, self._files.read(self._prefix + name)) for name in self.shapes)


class CheckpointWriter:
    """Saves in the background, on every host. An old checkpoint goes only once a newer one is complete."""

    def __init__(self, run: RunFolder, scheduled_kept: int) -> None:
        self._folder, self._scheduled_kept = run.checkpoints.resolve(), scheduled_kept
        self._run = run
        self._facts = {step: Checkpoint(self._folder / str(step)).facts for step in run.steps()}
        self._finisher = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None
        if cluster.is_leader():
            retention.refuse_foreign(self._folder, list(self._facts))
        self._remove_leftovers()
        cluster.wait_for_all()

    def save(self, tree: Any, facts: Facts) -> None:
        """Returns once the tensors are copied to the host, so the next step may donate them."""
        self._wait()
        stored: dict[str, Any] = {"version": VERSION} | asdict(facts)
        with self._failure_explained(facts.step):
            if cluster.is_leader():
                self._run.outbox.flush(self._run.metrics_file.name)  # or a resume would leave a gap in them
                retention.announce(self._folder / str(facts.step))
            written = ocp.save_async(str(self._folder / str(facts.step)), tree, custom_metadata=stored)
        self._saving = self._finisher.submit(self._finish, written, facts)

    def close(self) -> None:
        with self._finisher:
            self._wait()

    def _wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _finish(self, written: Any, facts: Facts) -> None:
        with self._failure_explained(facts.step):
            written.result()
        self._facts[facts.step] = facts
        steps = sorted(self._facts)
        kept = [step for step in steps if self._facts[step].timed][-TIMED_KEPT:]
        kept += [step for step in steps if not self._facts[step].timed][-self._scheduled_kept :]  # 0 keeps them all
        kept += [step for step in steps if self._facts[step].healthy][-1:]
        for step in set(steps) - set(kept):
            del self._facts[step]
            if cluster.is_leader():
                retention.retire(self._folder / str(step), newest=self._folder / str(facts.step))
        self._remove_leftovers()

    @contextlib.contextmanager
    def _failure_explained(self, step: int) -> Generator[None]:
        try:
            yield
        except Exception as error:  # orbax re-raises write failures as bare Exception
            with contextlib.suppress(InputError):  # the bucket may be out of reach
                self._remove_leftovers()
            cause = str(error).strip().partition("\n")[0].partition(" [")[0]
            raise InputError(
                f"Cannot save step {step} to {self._folder} ({cause}). The checkpoints before it are intact. "
                "If the disk is full, free some space; the same command then resumes."
            ) from error

    def _remove_leftovers(self) -> None:
        if cluster.is_leader():
            retention.remove_leftovers(self._folder)
