"""Where a run goes on from, whether it may, and what its checkpoints record so that it can."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from jaxvideo import cluster
from jaxvideo.data import Loader
from jaxvideo.errors import InputError, blaming
from jaxvideo.models.family import Origin
from jaxvideo.models.folder import ModelFolder
from jaxvideo.runs import pin, retention
from jaxvideo.runs.checkpoints import Checkpoint, Facts
from jaxvideo.runs.folder import RunFolder
from jaxvideo.runs.opening import find_again, is_gone
from jaxvideo.storage import AnyPath, is_whole, local, locate
from jaxvideo.train.cast import Cast
from jaxvideo.train.config import RunConfig
from jaxvideo.train.config_file import as_tree, load_config, overridden
from jaxvideo.train.resolve import check_same_run

_KEY = "training.checkpoint.resume_from_checkpoint"
_OWN = ("latest", "")


@dataclass
class ResumePoint:
    """Every host has the same one. A new run has none of its fields."""

    checkpoint: Checkpoint | None = None
    earlier: RunConfig | None = None
    """The settings that the run has had so far."""
    folder: AnyPath | None = None
    """Where those come from."""
    resumed_from: str | None = None
    """The checkpoint that `resume_from_checkpoint` led to, now or at an earlier start."""

    @classmethod
    def find(cls, config: RunConfig, run: RunFolder) -> "ResumePoint":
        """The folder's own checkpoints come first, so that the same command can be run again."""
        named = config.training.checkpoint.resume_from_checkpoint
        if newest := cluster.leader_says(max(run.steps(), default=0)):
            point = cls._at(Checkpoint.of(run, newest))
            if named not in _OWN:
                point._check_source(named, run)
            return point
        if named in _OWN or locate(named).resolve() == run.path.resolve():
            if not cluster.leader_says(bool(run.read_metrics())):
                return cls()
            earlier = load_config(local(run.config_file))
            if is_whole(run.exports / str(earlier.training.loop.max_train_steps)):  # a new start would remove it
                raise InputError(
                    f"{run.path} holds a finished run with no checkpoint left, and its exports in {run.exports.name}/. "
                    "Set training.checkpoint.output_dir to a new folder."
                )
            return cls(None, earlier, run.path)
        with blaming(_KEY):
            checkpoint = Checkpoint.at(path := locate(named))
            if (step := cluster.leader_says(checkpoint.facts.step)) != checkpoint.facts.step:  # it is still training
                checkpoint = Checkpoint.at(path, step)
        return dataclasses.replace(cls._at(checkpoint), resumed_from=str(checkpoint.path))

    @property
    def facts(self) -> Facts | None:
        return self.checkpoint.facts if self.checkpoint else None

    def validated_in(self, folder: AnyPath, run: RunFolder) -> bool:
        """Whether an earlier start of this very run wrote its validation there."""
        settings = self.earlier.callbacks.validation if self.earlier and self.folder == run.path else None
        return bool(settings and settings.output_dir and locate(settings.output_dir).absolute() == folder)

    def assume_method(self, section: dict[str, Any]) -> None:
        """Version 1 recorded the run file's method, even if `fit` was given another."""
        if self.earlier and self.facts and self.facts.config is None:
            self.earlier = load_config(as_tree(self.earlier) | {"method": section})

    def follow_moved_models(self, config: RunConfig) -> RunConfig:
        """A model that has moved is still the run's own. Returns `config` with no path that is known to be gone."""
        if not (self.checkpoint and self.earlier):
            return config
        moves, stale, origins = {}, {}, dict(self.checkpoint.facts.origins)
        for role, before in self.earlier.models.by_role.items():
            then = before.init_from, before.transformer_override_safetensor
            if role not in config.models.by_role or not any(is_gone(path) for path in then if path):
                continue
            now = (model := config.models.by_role[role]).init_from, model.transformer_override_safetensor
            with blaming(f"models.{role}"):
                found = find_again(self.checkpoint, role, now, default=Origin(then[0], override=then[1]))
            if role in origins:
                origins[role] = found
            old = locate(then[0])
            place = f"{found.model}/checkpoints/{old.name}" if old.parent.name == "checkpoints" else found.model
            keys = f"models.{role}.init_from", f"models.{role}.transformer_override_safetensor"
            for key, was, given, moved in zip(keys, then, now, (place, found.override), strict=True):
                if was and is_gone(was):
                    moves[key] = moved
                    if given and str(locate(given).resolve()) == was:
                        stale[key] = moved
        self.checkpoint.facts = dataclasses.replace(self.checkpoint.facts, origins=origins)
        self.earlier = overridden(self.earlier, moves) if moves else self.earlier
        return overridden(config, stale) if stale else config

    def check_continues(self, config: RunConfig, loader: Loader) -> None:
        if self.earlier and self.folder:
            check_same_run(config, self.earlier, self.folder)
        if not (checkpoint := self.checkpoint):
            return
        if not loader.continues(checkpoint.facts.data_fingerprint):
            raise InputError(
                f"The data has changed since {checkpoint.path} was saved, so its order cannot continue. Put the clips "
                "and captions back and preprocess again, or start a run in a new folder with "
                f"models.student.init_from set to {self.folder}."
            )
        if checkpoint.facts.step > (last_step := config.training.loop.max_train_steps):
            raise InputError(
                f"{checkpoint.path} is past training.loop.max_train_steps ({last_step}). Raise that to train on."
            )

    @classmethod
    def _at(cls, checkpoint: Checkpoint) -> "ResumePoint":
        facts = checkpoint.facts
        earlier = load_config(facts.config or local(checkpoint.run.config_file))
        return cls(checkpoint, earlier, checkpoint.run.path, facts.resumed_from)

    def _check_source(self, named: str, run: RunFolder) -> None:
        assert self.checkpoint and self.earlier
        path, began = locate(named).resolve(), locate(self.resumed_from) if self.resumed_from else None
        if path == self.checkpoint.path:  # after a rollback, and so the source at the next start too
            self.resumed_from = str(path)
            return
        sources = [run.path.resolve(), *([began, began.parent, began.parent.parent] if began else [])]
        if path in sources or named == self.earlier.training.checkpoint.resume_from_checkpoint:
            return
        step = self.checkpoint.facts.step
        raise InputError(
            f"{_KEY} is {named}, but {run.path} has trained to step {step}, and did not begin from there. To go on "
            "from that step, remove the key. To roll back, set training.checkpoint.output_dir to a new folder, or "
            f"move the later checkpoints out of {run.checkpoints}."
        )


def check_hosts_agree(cast: Cast) -> None:
    """A run that is still training can save between two hosts' looks at it."""
    steps = cluster.gather([player.family.origin.step or 0 for player in cast.values()])
    for role, seen in zip(cast, steps.T.tolist(), strict=True):
        if len(set(seen)) > 1:
            raise InputError(
                f"models.{role}.init_from is a run whose newest step is {min(seen)} on one host and {max(seen)} on "
                f"another. Name one, as in RUN/checkpoints/{max(seen)}."
            )


def lasting_facts(config: RunConfig, cast: Cast, frozen: dict[str, Any], run: RunFolder) -> dict[str, Any]:
    """The fields of `Facts` that every checkpoint of this start shares. `frozen` are those about frozen weights."""
    base = cast["student"].family.folder
    started_from = {
        role: pin(family) if family.origin.step is None else dataclasses.replace(family.origin, step=None)
        for role, (family, _) in cast.items()
        if role not in frozen["origins"]
    }
    return frozen | {
        "base_model": base.name,
        "base_revision": base.revision,
        "config": as_tree(config),
        "run_path": str(run.path.resolve()),
        "started_from": started_from,
        "base_configs": {} if frozen["lora_scale"] is None else _configs(base),
    }


def protect_sources(config: RunConfig, cast: Cast, frozen: dict[str, Any], run: RunFolder) -> None:
    """Keep other runs' retention from removing a checkpoint or an export that this run must open again."""
    for role, (family, _) in cast.items():
        origin = family.origin
        if origin.step is not None and (source := RunFolder(locate(origin.model))).exists():
            named = RunFolder.find(locate(config.models.by_role[role].init_from))
            if role in frozen["origins"] or (named and named[1] is not None):
                retention.protect(source.checkpoints / str(origin.step), run)
        for path in map(locate, filter(None, (family.folder.name, origin.override))):
            for folder in (path, path.parent, path.parent.parent):
                if folder.parent == (source := RunFolder(folder.parent.parent)).exports and source.exists():
                    retention.protect(folder, run)


def _configs(base: ModelFolder) -> dict[str, Any]:
    files = [*base.path.glob("model_index.json"), *base.path.glob("*/config.json")]
    return {name: base.config(name) for name in (file.relative_to(base.path).as_posix() for file in files)}
