"""The run folder: its layout and its metrics file."""

import contextlib
import functools
import itertools
import json
import math
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any

from jaxvideo import cluster
from jaxvideo.errors import InputError
from jaxvideo.runs.claims import LOCK, TOKEN, claimed
from jaxvideo.runs.outbox import Outbox
from jaxvideo.storage import AnyPath, check_space, in_parallel, make_folder
from jaxvideo.storage.files import write_atomically

COMMIT_MARKER = "commit_success.txt"
"""What orbax writes last."""


@dataclass(frozen=True)
class RunFolder:
    path: AnyPath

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
        return self.path / "checkpoints"

    def exists(self) -> bool:
        return self.config_file.is_file() and self.checkpoints.is_dir()

    def steps(self) -> list[int]:
        """The complete checkpoints, oldest first."""
        steps = numbered_entries(self.checkpoints)
        marked = in_parallel(lambda name: (self.checkpoints / name / COMMIT_MARKER).is_file(), map(str, steps))
        return list(itertools.compress(steps, marked))

    def check_free(self) -> None:
        """Refuse a path that holds anything but a run."""
        ours = self.checkpoints.name, LOCK
        is_new = all(entry.name in ours or entry.name.startswith(TOKEN) for entry in self.path.glob("*"))
        if self.path.is_file() or not (is_new or self.exists()):
            raise InputError(
                f"{self.path} holds files that are not a jaxvideo run, and is never overwritten. "
                "Set training.checkpoint.output_dir to a new folder."
            )

    @contextlib.contextmanager
    def claimed(self) -> Generator[None]:
        """Create the folder, keep other runs out of it, and make sure that every host sees the same one."""
        with claimed(self.path, "training in", "training.checkpoint.output_dir"), self.outbox.sending():
            if cluster.is_leader():
                make_folder(self.checkpoints)
            yield

    def read_metrics(self) -> list[dict[str, Any]]:
        if not self.metrics_file.exists():
            return []
        # What follows the last newline is empty, or a line that a kill cut short.
        return [json.loads(line) for line in self.metrics_file.read_text().split("\n")[:-1]]

    def append_metrics(self, metrics: Mapping[str, Any]) -> None:
        with (self.outbox.path / self.metrics_file.name).open("a") as file:
            file.write(_line(metrics))

    def rewind_metrics(self, step: int) -> None:
        """Drop the lines after `step`, which a resumed run is about to write again."""
        kept = "".join(_line(row) for row in self.read_metrics() if row["step"] <= step)
        write_atomically(self.outbox.path / self.metrics_file.name, kept)


def numbered_entries(folder: AnyPath) -> list[int]:
    return sorted(int(entry.name) for entry in folder.glob("*") if entry.name.isdecimal())


check_disk = check_space


def _line(metrics: Mapping[str, Any]) -> str:
    """JSON has no NaN, so a non-finite value is written as null."""
    finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in metrics.items()}
    return json.dumps(finite) + "\n"
