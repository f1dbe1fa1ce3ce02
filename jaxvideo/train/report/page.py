"""The page, kept current as one of a run's trackers. Its size and cost do not grow with the run."""

import base64
import hashlib
import math
import string
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

from jaxvideo.runs.folder import RunFolder
from jaxvideo.storage import locate, write_atomically
from jaxvideo.train.config import RunConfig
from jaxvideo.train.config_file import as_tree, as_yaml
from jaxvideo.train.report.curves import Curve, chart
from jaxvideo.train.report.gallery import Gallery

_SECONDS_BETWEEN_WRITES = 15
_SPEED = ("step_time", "tokens_per_second", "mfu", "data_wait")

# Videos load only once their step is opened. The page's policy lets no other script run.
_SCRIPT = """
for (const step of document.querySelectorAll("details"))
  (step.ontoggle = () => {
    for (const video of step.querySelectorAll("video")) step.open ? video.play().catch(() => {}) : video.pause();
  })();
"""


class Report:
    def __init__(self, config: RunConfig, run: RunFolder, resumed_step: int) -> None:
        self._config, self._run, self._step = config, run, resumed_step
        self._template = string.Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
        elsewhere = config.callbacks.validation and config.callbacks.validation.output_dir
        self._gallery = Gallery(locate(elsewhere) if elsewhere else run.path / "validation", run.path, resumed_step)
        self._curves: dict[str, Curve] = defaultdict(Curve)
        start = self._gallery.index(0)  # the metrics have no line for step 0
        self._add(0, {name: value for name, value in start.items() if name.startswith("validation_")})
        for row in run.read_metrics():
            if row["step"] <= resumed_step:
                self._add(row["step"], row)
        self._write()
        self._written_at = -math.inf  # so that the first step shows at once

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._step = step
        self._add(step, values)
        if time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES:
            self._write()

    def videos(self, step: int, samples: Sequence[object]) -> None:
        self._gallery.add(step)
        self._write()

    def close(self) -> None:
        self._write()

    def _add(self, step: int, values: Mapping[str, float | None]) -> None:
        for name, value in values.items():
            if name != "step":
                self._curves[name].add(step, value)

    def _write(self) -> None:
        self._written_at, config = time.monotonic(), self._config
        learning = sorted(self._curves.keys() - _SPEED, key=lambda name: (name != "loss", "loss" not in name, name))
        method = getattr(config.method, "name", config.method.target)  # a user's own has a name
        page = self._template.substitute(
            name=escape(self._run.path.name),
            about=escape(f"{method} of {config.models.student.init_from}"),
            step=self._step,
            last_step=(last_step := config.training.loop.max_train_steps),
            progress=f"{self._step:,} of {last_step:,}",
            written=time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime()),
            learning=self._charts("Learning", learning),
            gallery=self._gallery.html(),
            speed=self._charts("Speed", [name for name in _SPEED if name in self._curves]),
            settings=escape(as_yaml(as_tree(config))),
            script=_SCRIPT,
            script_hash=base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode(),
        )
        # A folder's name need not be UTF-8.
        write_atomically(self._run.outbox.path / "report.html", page.encode(errors="replace").decode())

    def _charts(self, title: str, names: Sequence[str]) -> str:
        charts = "".join(chart(name, self._curves[name], self._step) for name in names)
        return f'<h2>{title}</h2><div class="grid">{charts}</div>' if names else ""
