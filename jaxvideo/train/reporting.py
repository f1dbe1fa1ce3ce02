"""Where a step's numbers go: the metrics file, the trackers and the progress bar. One host does it all."""

import logging
import math
import statistics
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm.auto import tqdm

from jaxvideo import cluster
from jaxvideo.errors import InputError
from jaxvideo.runs.folder import RunFolder
from jaxvideo.train.config import RunConfig
from jaxvideo.train.tracking import Trackers
from jaxvideo.train.validation import Sample

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOG_LINES = 30


class Reporter:
    def __init__(self, config: RunConfig, run: RunFolder, step: int) -> None:
        """Reports go on from `step`, and replace any that an earlier attempt made after it."""
        self._run, self._last_step = run, config.training.loop.max_train_steps
        trackers = ("report.html", *config.training.tracker.trackers) if cluster.is_leader() else ()
        self._trackers = Trackers(config, run, step, trackers)
        # With no terminal or notebook the bar is off, and plain log lines take its place.
        hidden = cluster.progress_is_hidden()
        self._bar = tqdm(desc="Training", initial=step, total=self._last_step, unit="step", disable=hidden)
        self._logged_at = -math.inf
        self._unwritten: list[Mapping[str, Any]] = []
        self._step_times: deque[float] = deque(maxlen=20)  # steps that update more roles take longer
        if cluster.is_leader():
            run.rewind_metrics(step)

    def step(self, row: Mapping[str, Any]) -> None:
        if cluster.is_leader():
            self._unwritten.append(row)
            try:
                self._write()
            except (InputError, OSError) as error:
                if len(self._unwritten) == 1:
                    logger.warning("Training goes on, and its metrics wait until they can be written. %s", error)
        self._trackers.scalars(row["step"], row)
        self._show(row)

    def validation(self, step: int, losses: Mapping[str, float], samples: Sequence[Sample]) -> None:
        if step == 0:  # later steps carry these in their own line
            self._trackers.scalars(0, losses)
        self._trackers.videos(step, samples)

    def close(self) -> None:
        self._bar.close()
        self._trackers.close()
        self._write()
        self._run.outbox.flush()

    def _write(self) -> None:
        if self._unwritten:
            self._run.append_metrics(*self._unwritten)
            self._unwritten.clear()

    def _show(self, row: Mapping[str, Any]) -> None:
        status = f"loss {row['loss']:.4f}, {row['tokens_per_second']:,.0f} tokens/s, data wait {row['data_wait']:.2f} s"
        status += f", MFU {row['mfu']:.0%}" if "mfu" in row else ""
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update()
        self._step_times.append(row["step_time"])
        is_last = row["step"] == self._last_step
        if self._bar.disable and (is_last or time.monotonic() - self._logged_at > _SECONDS_BETWEEN_LOG_LINES):
            self._logged_at = time.monotonic()
            if len(self._step_times) == self._step_times.maxlen:
                left = (self._last_step - row["step"]) * statistics.fmean(self._step_times)
                status += f", {tqdm.format_interval(left)} left"
            logger.info("Step %d/%d: %s", row["step"], self._last_step, status)
