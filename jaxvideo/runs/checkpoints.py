"""Training checkpoints: orbax trees of {role: {part: {tensor name: array}}}, and a few facts beside them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxvideo.errors import InputError
from jaxvideo.models.blueprint import Weights
from jaxvideo.models.configs import parse_config
from jaxvideo.models.family import Origin
from jaxvideo.models.tensors import Shapes
from jaxvideo.runs.checkpoint_files import CheckpointFiles
from jaxvideo.runs.folder import RunFolder, is_checkpoint
from jaxvideo.runs.record import SamplingRecord, check_version
from jaxvideo.sharding import weight_sharding
from jaxvideo.storage import AnyPath

VERSION = 2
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
    # Version 1 has none of the rest.
    config: dict[str, Any] | None = None
    """The run's settings with every default filled in. Unlike config.yaml, nobody edits them."""
    resumed_from: str | None = None
    """The checkpoint that `resume_from_checkpoint` led to."""
    run_path: str | None = None
    """Where the run was, by which to find models that have moved together with it."""
    started_from: dict[str, Origin] = field(default_factory=dict)
    """Like `origins`, for the other roles. A run has no step or fingerprint here, since any of its steps serves."""
    base_configs: dict[str, Any] = field(default_factory=dict)
    """Of a LoRA, the config files of `base_model`, which are all that its export needs of that."""


class Checkpoint:
    """A complete checkpoint, for reading."""

    def __init__(self, path: AnyPath) -> None:
        self.path, self.run = path.resolve(), RunFolder(path.absolute().parent.parent)
        self.files = CheckpointFiles(self.path)
        stored = self.files.custom_metadata
        check_version(stored, VERSION, path)
        self.facts = parse_config(Facts, stored, str(path))
        self.record = SamplingRecord.from_stored(self.facts.sampling, path)

    @classmethod
    def find(cls, path: AnyPath, step: int | None = None) -> "Checkpoint | None":
        """Of a run, `RUN/checkpoints/N` or a copy of that folder. None if `path` is none of these."""
        if found := RunFolder.find(path):
            run, named = found
            checkpoint = cls.of(run, step if named is None else named)
        elif is_checkpoint(path):
            checkpoint = cls(path)
        else:
            return None
        if step not in (None, checkpoint.facts.step):
            raise InputError(f"{path} is step {checkpoint.facts.step}, not {step}. Give the run's folder with a step.")
        return checkpoint

    @classmethod
    def at(cls, path: AnyPath, step: int | None = None) -> "Checkpoint":
        return cls.find(path, step) or cls.of(RunFolder(path), step)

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

    def restore_onto(self, shardings: Mapping[str, Any]) -> Any:
        """Read the tensors that a tree of shardings names, each straight into its shards."""
        leaves, structure = jax.tree.flatten_with_path(shardings)
        named = {jax.tree_util.keystr(path, simple=True, separator="."): sharding for path, sharding in leaves}
        return structure.unflatten(self.files.load(named).values())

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
        loaded = self._files.load({self._prefix + name: weight_sharding(shapes[name], mesh) for name in shapes}, dtype)
        return dict(zip(shapes, loaded.values(), strict=True))

    def tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each in turn, on the host, without touching a device."""
        tensors = self._files.read(self._prefix + name for name in self.shapes)
        return ((name.removeprefix(self._prefix), array) for name, array in tensors)
