"""The training loop: when to log, save and validate."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

import jax

from jaxvideo import cluster
from jaxvideo.attention import chosen_kernels
from jaxvideo.data import Batch, Loader
from jaxvideo.errors import DivergenceError, InputError
from jaxvideo.hardware import peak_flops
from jaxvideo.runs.checkpoints import CheckpointWriter, Facts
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
        self, trainer: Trainer, loader: Loader, run: RunFolder, validator: Validator | None, watch: CollapseWatch | None
    ) -> None:
        self._trainer, self._loader = trainer, loader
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
        self._bad_streak = 0
        self._step_began = self._saved_at = time.monotonic()

    def run(self) -> None:
        batches = self._loader.batches(self._trainer.step, self._trainer.own_rows)
        with deferred_interrupts() as signals:
            with contextlib.ExitStack() as held:
                for part in (self._writer, self._reporter, self._profile, batches):
                    held.callback(part.close)
                if self._validator and self._validator.is_due() and not cluster.leader_says(self._validator.is_done()):
                    self._validate(self._validator, self._validator.losses())
                error = self._train(batches, signals) if self._trainer.step < self._last_step else None
            cluster.wait_for_all()  # no host may leave before the last save is complete
        if error:
            raise error

    def _train(self, batches: Iterator[Batch], signals: list[int]) -> Exception | None:
        """Go on to the last step, a signal or a fault, and save. Any one host can stop them all."""
        trainer, batch = self._trainer, next(batches)
        fault: Exception | None = None

        def wishes() -> tuple[int, bool, bool]:
            overdue = 0 < self._saving.every_minutes * 60 < time.monotonic() - self._saved_at
            return max(signals, default=0), fault is not None, overdue

        while True:
            if self._profile.opens_at(trainer.step + 1):
                self._report()  # the devices finish the step before
                self._profile.open()
                self._step_began = time.monotonic()
            # Reading a batch ahead lets the hosts hear of a bad row before any of them waits for it.
            began, current = time.monotonic(), batch
            try:
                batch = next(batches) if trainer.step + 1 < self._last_step else batch
            except InputError as error:
                fault = error
            data_wait, agreed = time.monotonic() - began, cluster.vote(wishes)
            with jax.profiler.StepTraceAnnotation("train", step_num=trainer.step + 1):
                started = trainer.advance(current)
            self._report()  # the previous step, while the devices work on this one
            self._unreported = _Unreported(trainer.step, current.ids, data_wait, started)

            signal, has_fault, overdue = agreed()
            if signal and not signals:
                signals.append(signal)
            if has_fault and not fault:
                fault = InputError("Another host could not read its rows. Its log names them.")
            if self._bad_streak >= _LONGEST_BAD_STREAK:
                fault = DivergenceError(
                    f"{self._bad_streak} steps in a row had a non-finite loss or gradient, and none of them changed "
                    "the weights. Check the rows named above, or lower training.optimizer.learning_rate."
                )
            self._finish_step(overdue=bool(overdue), stopping=bool(signal or fault))
            if signal or fault or trainer.step == self._last_step:
                return fault

    def _finish_step(self, *, overdue: bool, stopping: bool) -> None:
        """Save, watch and validate, as far as they are due. A stop has time only to save."""
        step, period = self._trainer.step, self._saving.training_state_checkpointing_steps
        periodic = period > 0 and step % period == 0 and step >= self._saving.checkpointing_start_step
        scheduled = periodic or step == self._last_step
        saving = scheduled or overdue or stopping
        validator = self._validator if not stopping and self._validator and self._validator.is_due() else None
        watch = self._watch if not stopping and self._watch and (saving or self._watch.is_due()) else None
        traced = self._profile.closes_after(step)
        if saving or validator or watch or traced:
            losses = self._report(validator, watch)
            if traced:
                self._profile.close()
            if saving:
                self._save(timed=not scheduled)
            if validator:
                self._validate(validator, losses)
            self._step_began = time.monotonic()
        if stopping:
            logger.warning("Stopping, and saving step %d. The same command resumes from there.", step)

    def _report(self, validator: Validator | None = None, watch: CollapseWatch | None = None) -> dict[str, float]:
        """Wait for the step that is not yet logged, and log it with the validator's losses, which it returns."""
        if (last := self._unreported) is None:
            return {}
        self._unreported = None
        values = {name: float(value) for name, value in jax.device_get(last.started.metrics).items()}
        seconds, self._step_began = time.monotonic() - self._step_began, time.monotonic()
        self._bad_streak = 0 if all(map(math.isfinite, values.values())) else self._bad_streak + 1
        if self._bad_streak:
            logger.error("Step %d was not finite and is skipped. Its rows: %s", last.step, ", ".join(last.ids))
        losses = validator.losses() if validator else {}
        row = {"step": last.step, "loss": values.pop("loss")} | values | losses | (watch.look() if watch else {})
        row |= last.started.known
        row |= {"step_time": seconds, "data_wait": last.data_wait, "tokens_per_second": last.started.tokens / seconds}
        if self._peak_flops:
            row["mfu"] = last.started.flops / seconds / self._peak_flops
        self._reporter.step(row)
        return losses

    def _validate(self, validator: Validator, losses: dict[str, float]) -> None:
        self._reporter.validation(self._trainer.step, losses, validator.sample(losses))
        self._step_began = time.monotonic()

    def _save(self, *, timed: bool) -> None:
        trainer = self._trainer
        facts = Facts(
            step=trainer.step,
            timed=timed,
            base_model=trainer.family.folder.name,
            base_revision=trainer.family.folder.revision,
            rows_consumed=trainer.step * trainer.config.training.global_batch_size,
            data_fingerprint=self._loader.fingerprint,
            ema_started=trainer.ema_started,
            sampling=trainer.record.stored(),
            healthy=self._watch is None or self._watch.healthy,
            attention_kernels=chosen_kernels(),
            **trainer.program.holdings.frozen_facts,
        )
        self._writer.save(trainer.stored_state(), facts)
        self._saved_at = time.monotonic()
