"""The run folder: its layout and its metrics file."""

import contextlib
import functools
import itertools
import json
import math
import os
import secrets
import threading
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ruamel.yaml import YAML, YAMLError

from jaxvideo import cluster
from jaxvideo.errors import DamageError, InputError
from jaxvideo.runs.claims import LOCK, TOKEN, claimed
from jaxvideo.runs.outbox import Outbox
from jaxvideo.storage import AnyPath, in_parallel, make_folder, reporting_full_disk, write_atomically

COMMIT_MARKER = "commit_success.txt"
"""What orbax writes last."""
METADATA = "_CHECKPOINT_METADATA"
"""Orbax's file that holds a checkpoint's facts."""

_CHECKPOINTS = "checkpoints"
_NOT_THE_USERS = (LOCK, TOKEN, ".id", ".partial-", ".keep", "lost+found")


@dataclass(frozen=True)
class RunFolder:
    path: AnyPath
    _lock_lost: list[threading.Event] = field(default_factory=list, compare=False, repr=False)

    @classmethod
    def find(cls, path: AnyPath) -> tuple["RunFolder", int | None] | None:
        """The run that `path` names, with the step if it is `RUN/checkpoints/N`. None if it names no run."""
        if (run := cls(path)).exists():
            return run, None
        path = path.absolute()
        if path.name == _CHECKPOINTS and (run := cls(path.parent)).exists():
            return run, None
        if _is_step(path.name) and path.parent.name == _CHECKPOINTS and (run := cls(path.parent.parent)).exists():
            return run, int(path.name)
        return None

    @functools.cached_property
    def outbox(self) -> Outbox:
        """For the metrics and the trackers' files, while the folder is claimed."""
        return Outbox(self.path)

    @property
    def config_file(self) -> AnyPath:
        return self.path / "config.yaml"

    @property
    def metrics_file(self) -> AnyPath:
        return self.path / "metrics.jsonl"

    @property
    def checkpoints(self) -> AnyPath:
        return self.path / _CHECKPOINTS

    @property
    def exports(self) -> AnyPath:
        """Those that validation makes, by step."""
        return self.path / "inference"

    @functools.cached_property
    def id(self) -> str:
        """Tells this run from any other, wherever it is moved. Ask on the leader, while the folder is claimed."""
        if not (file := self.path / ".id").is_file():
            write_atomically(file, secrets.token_hex(8))
        return file.read_text()

    def exists(self) -> bool:
        """Other tools keep a config.yaml and checkpoints/ too, so one of the two must be in our own format."""
        if not self.checkpoints.is_dir():
            return False
        return self._has_our_config() or any(is_checkpoint(self.checkpoints / str(step)) for step in self.steps())

    def stored_settings(self) -> dict[str, Any]:
        """config.yaml as it is now, which the user may have edited. Empty if it is gone or is no mapping."""
        try:
            tree = YAML(typ="safe").load(self.config_file.read_bytes())
        except (OSError, YAMLError, ValueError, RecursionError):
            return {}
        return tree if isinstance(tree, dict) else {}

    def steps(self) -> list[int]:
        """The complete checkpoints, oldest first."""
        steps = numbered_entries(self.checkpoints)
        marked = in_parallel(lambda name: (self.checkpoints / name / COMMIT_MARKER).is_file(), map(str, steps))
        return list(itertools.compress(steps, marked))

    def check_free(self) -> None:
        """Refuse a path that holds anything but a run."""
        entries = [entry for entry in self.path.glob("*") if entry.name != _CHECKPOINTS or entry.is_file()]
        is_new = all(entry.name.startswith(_NOT_THE_USERS) for entry in [*entries, *self.checkpoints.glob("*")])
        if self.path.is_file() or not (is_new or self.exists()):
            raise InputError(
                f"{self.path} holds files that are not a jaxvideo run, and is never overwritten. "
                "Set training.checkpoint.output_dir to a new folder."
            )

    @contextlib.contextmanager
    def claimed(self) -> Generator[None]:
        """Create the folder, keep other runs out of it, and make sure that every host sees the same one."""
        with claimed(self.path, "training in", "training.checkpoint.output_dir") as lost, self.outbox.sending():
            self._lock_lost[:] = [lost]
            if cluster.is_leader():
                make_folder(self.checkpoints)
            yield

    def check_claim(self) -> None:
        if any(event.is_set() for event in self._lock_lost):
            raise InputError(
                f"Another process has taken {self.path} over, while this one was suspended or cut off from the bucket. "
                "This one stops, and the other goes on."
            )

    def read_metrics(self) -> list[dict[str, Any]]:
        if not self.metrics_file.exists():
            return []
        *lines, last = self.metrics_file.read_bytes().split(b"\n")
        rows = [self._row(number, line) for number, line in enumerate(lines, 1) if line.strip()]
        with contextlib.suppress(DamageError):  # it is empty, or a kill cut it short, or an editor dropped its newline
            rows.append(self._row(len(lines) + 1, last))
        return rows

    def append_metrics(self, *rows: Mapping[str, Any]) -> None:
        """All of the lines are added, or none."""
        path = self.outbox.path / self.metrics_file.name
        with reporting_full_disk(path):
            size = path.stat().st_size if path.exists() else 0
            try:
                with path.open("a") as file:
                    file.write(_lines(rows))
            except OSError:
                os.truncate(path, size)
                raise

    def rewind_metrics(self, step: int) -> None:
        """Drop the lines after `step`, which a resumed run is about to write again."""
        kept = _lines([row for row in self.read_metrics() if row["step"] <= step])
        write_atomically(self.outbox.path / self.metrics_file.name, kept)

    def _has_our_config(self) -> bool:
        """A run writes every default, which a run file, ours or another tool's, does not."""
        match self.stored_settings():
            case {"training": {"checkpoint": {"every_minutes": _}}, "callbacks": {"collapse_watch": _}}:
                return True
        return False

    def _row(self, number: int, line: bytes) -> dict[str, Any]:
        with contextlib.suppress(ValueError, RecursionError):
            match row := json.loads(line):
                case {"step": int()}:
                    return row
        raise DamageError(f"{self.metrics_file}, line {number}, is not the metrics of a step. Delete that line.")


def is_checkpoint(path: AnyPath) -> bool:
    """Whether jaxvideo saved it, and not another program that uses orbax."""
    return (path / METADATA).is_file() and b'"data_fingerprint"' in (path / METADATA).read_bytes()


def numbered_entries(folder: AnyPath) -> list[int]:
    return sorted(int(entry.name) for entry in folder.glob("*") if _is_step(entry.name))


def _is_step(name: str) -> bool:
    return name.isdecimal() and name == str(int(name))


def _lines(rows: Sequence[Mapping[str, Any]]) -> str:
    """JSON has no NaN, so a non-finite value is written as null."""
    finite = ({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()} for row in rows)
    return "".join(json.dumps(row) + "\n" for row in finite)
