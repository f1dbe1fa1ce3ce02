"""The training loop: when to log, save and validate."""

import contextlib
import logging
import math
import time
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax

from jaxvideo import cluster
from jaxvideo.attention import chosen_kernels
from jaxvideo.data import Batch, Loader
from jaxvideo.errors import DivergenceError, InputError, ResourceError
from jaxvideo.hardware import peak_flops
from jaxvideo.runs.checkpoint_writer import CheckpointWriter
from jaxvideo.runs.checkpoints import Facts
from jaxvideo.runs.folder import RunFolder
from jaxvideo.train.interrupts import deferred_interrupts
from jaxvideo.train.profiling import ProfileWindow
from jaxvideo.train.reporting import Reporter
from jaxvideo.train.trainer import StartedStep, Trainer
from jaxvideo.train.validation import Validator
from jaxvideo.train.watch import CollapseWatch

logger = logging.getLogger(__name__)

_LONGEST_BAD_STREAK = 10


@dataclass(frozen=True)
class _Unreported:
    step: int
    ids: list[str]
    data_wait: float
    started: StartedStep


class Loop:
    def __init__(
        self,
        trainer: Trainer,
        loader: Loader,
        run: RunFolder,
        validator: Validator | None,
        watch: CollapseWatch | None,
        lasting_facts: Mapping[str, Any],
    ) -> None:
        """`lasting_facts` are the fields of `Facts` that do not change from save to save."""
        self._trainer, self._loader, self._lasting_facts = trainer, loader, lasting_facts
        self._validator, self._watch = validator, watch
        training = trainer.config.training
        self._saving, self._last_step = training.checkpoint, training.loop.max_train_steps
        device_peak = (training.performance.peak_tflops_per_gpu or 0) * 1e12 or peak_flops()
        self._peak_flops = device_peak and device_peak * trainer.mesh.size
        self._writer = CheckpointWriter(run, self._saving.checkpoints_total_limit)
        self._reporter = Reporter(trainer.config, run, trainer.step)
        steps_left = range(trainer.step + 1, self._last_step + 1)
        self._profile = ProfileWindow(training.performance.profile_steps, steps_left, run)
        self._unreported: _Unreported | None = None
        self._bad_streaks: dict[str, int] = {}
        """For each role or expert, how many of its latest updates in a row were not finite."""
        self._fault: Exception | None = None
        """What ends the run, once its steps are saved."""
        self._saved_step = trainer.step
        self._step_began = self._saved_at = time.monotonic()

    def run(self) -> None:
        batches = self._loader.batches(self._trainer.step, self._trainer.own_rows)
        with deferred_interrupts() as signals:
            with contextlib.ExitStack() as held:
                for part in (self._writer, self._reporter, self._profile, batches):
                    held.callback(part.close)
                if self._validator and self._validator.is_due() and not cluster.leader_says(self._validator.is_done()):
                    self._validate(self._validator, self._validator.losses())
                if self._trainer.step < self._last_step:
                    self._train(batches, signals)
            cluster.wait_for_all()  # no host may leave before the last save is complete
        if self._fault:
            raise self._fault

    def _train(self, batches: Iterator[Batch], signals: list[int]) -> None:
        """Go on to the last step, a signal or a fault, and save. Any one host can stop them all."""
        trainer, batch = self._trainer, next(batches)

        def wishes() -> tuple[int, int, bool]:
            overdue = 0 < self._saving.every_minutes * 60 < time.monotonic() - self._saved_at
            status = 0 if self._fault is None else 2 if isinstance(self._fault, InputError) else 1
            return max(signals, default=0), status, overdue

        while True:
            if self._profile.opens_at(trainer.step + 1):
                self._report()  # the devices finish the step before
                self._profile.open()
                self._step_began = time.monotonic()
            # Reading a batch ahead lets the hosts hear of a bad row before any of them waits for it.
            began, current = time.monotonic(), batch
            try:
                batch = next(batches) if trainer.step + 1 < self._last_step else batch
            except Exception as error:
                self._fault = error
            data_wait, agreed = time.monotonic() - began, cluster.vote(wishes)
            with jax.profiler.StepTraceAnnotation("train", step_num=trainer.step + 1):
                started = trainer.advance(current)
            self._report()  # the previous step, while the devices work on this one
            self._unreported = _Unreported(trainer.step, current.ids, data_wait, started)

            signal, status, overdue = agreed()
            if signal and not signals:
                signals.append(signal)
            if status and not self._fault:
                kind = InputError if status == 2 else ResourceError
                self._fault = kind("Another host could not read its rows. Its log names them.")
            self._finish_step(overdue=bool(overdue), stopping=bool(signal or self._fault))
            if signal or self._fault or trainer.step == self._last_step:
                return

    def _finish_step(self, *, overdue: bool, stopping: bool) -> None:
        """Save, watch and validate, as far as they are due. A stop has time only to save."""
        step, period = self._trainer.step, self._saving.training_state_checkpointing_steps
        periodic = period > 0 and step % period == 0 and step >= self._saving.checkpointing_start_step
        scheduled = periodic or step == self._last_step
        saving = scheduled or overdue or stopping
        validator = self._validator if not stopping and self._validator and self._validator.is_due() else None
        watch = self._watch if not stopping and self._watch and (saving or self._watch.is_due()) else None
        traced = self._profile.closes_after(step)
        if not (saving or validator or watch or traced):
            return
        losses = self._report(validator, watch)
        if traced:
            self._profile.close()
        if saving:
            self._save(timed=not scheduled)
        if validator and not self._fault:
            with self._keeping_steps():
                self._validate(validator, losses)
        if self._fault and self._saved_step < step:
            self._save(timed=True)
        if stopping or self._fault:
            logger.warning("Stopping, and saving step %d. The same command resumes from there.", step)
        self._step_began = time.monotonic()

    def _report(self, validator: Validator | None = None, watch: CollapseWatch | None = None) -> dict[str, float]:
        """Wait for the step that is not yet logged, and log it with the validator's losses, which it returns."""
        if (last := self._unreported) is None:
            return {}
        self._unreported = None
        values = {name: float(value) for name, value in jax.device_get(last.started.metrics).items()}
        seconds, self._step_began = time.monotonic() - self._step_began, time.monotonic()
        self._count_bad_updates(last, values)
        losses, vitals = {}, {}
        with self._keeping_steps():
            losses = validator.losses() if validator else {}
            vitals = watch.look() if watch else {}
        row = {"step": last.step, "loss": values.pop("loss")} | values | losses | vitals | last.started.known
        row |= {"step_time": seconds, "data_wait": last.data_wait, "tokens_per_second": last.started.tokens / seconds}
        if self._peak_flops:
            row["mfu"] = last.started.flops / seconds / self._peak_flops
        self._reporter.step(row)
        return losses

    def _count_bad_updates(self, last: _Unreported, values: Mapping[str, float]) -> None:
        """Each learner has its own count, or a healthy critic's steps would hide a student that never moves."""
        for role, learner in last.started.learners.items():
            own = (values.get(f"{role}_{name}", values[name]) for name in ("loss", "grad_norm"))
            if all(map(math.isfinite, own)):
                self._bad_streaks[learner] = 0
            else:
                self._bad_streaks[learner] = self._bad_streaks.get(learner, 0) + 1
                rows = ", ".join(last.ids)
                logger.error("Step %d was not finite for the %s and is skipped. Its rows: %s", last.step, learner, rows)
        for learner, streak in self._bad_streaks.items():
            in_vain = streak and last.step == self._last_step and not self._trainer.has_moved(learner)
            if (streak >= _LONGEST_BAD_STREAK or in_vain) and not self._fault:
                self._fault = DivergenceError(
                    f"{streak} steps in a row of the {learner} had a non-finite loss or gradient, and none of them "
                    "changed its weights. Check the rows named above and any teacher, or lower its learning rate."
                )

    @contextlib.contextmanager
    def _keeping_steps(self) -> Generator[None]:
        """Put off a failure of the work around a step until the run is saved."""
        try:
            yield
        except Exception as error:
            # A save needs every host. They run the same programs, so all lack device memory alike, but not all else.
            if jax.process_count() > 1 and "RESOURCE_EXHAUSTED" not in str(error):
                raise
            self._fault = self._fault or error

    def _validate(self, validator: Validator, losses: dict[str, float]) -> None:
        self._reporter.validation(self._trainer.step, losses, validator.sample(losses))
        self._step_began = time.monotonic()

    def _save(self, *, timed: bool) -> None:
        trainer = self._trainer
        facts = Facts(
            step=trainer.step,
            timed=timed,
            rows_consumed=trainer.step * trainer.config.training.global_batch_size,
            data_fingerprint=self._loader.fingerprint,
            ema_started=trainer.ema_started,
            sampling=trainer.record.stored(),
            healthy=self._watch is None or self._watch.healthy,
            attention_kernels=chosen_kernels(),
            **self._lasting_facts,
        )
        self._writer.save(trainer.stored_state(), facts)
        self._saved_step, self._saved_at = trainer.step, time.monotonic()
