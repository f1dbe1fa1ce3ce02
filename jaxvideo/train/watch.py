"""The collapse watch: a distilled student can turn flat, discoloured, still or repetitive while its loss looks fine."""

import contextlib
import json
import logging
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxvideo import cluster
from jaxvideo.data import Loader
from jaxvideo.inference.prompts import Prompt
from jaxvideo.models.folder import read_json
from jaxvideo.runs.folder import RunFolder
from jaxvideo.runs.record import SamplingRecord
from jaxvideo.storage import write_atomically
from jaxvideo.train.trainer import Trainer

logger = logging.getLogger(__name__)

_PROMPTS, _SEEDS = 2, 3
_TEACHER_STEPS = 16
_LARGEST_COLOUR_SHIFT = 0.75  # in standard deviations of the latents
_SYMPTOMS = {"variance": "flat", "motion": "still", "diversity": "the same for every seed"}


class Vitals(NamedTuple):
    """Mean squares of normalised latents: about each frame's mean, between frames, and between seeds."""

    variance: float
    motion: float
    diversity: float
    channel_means: list[float]

    @classmethod
    def of(cls, samples: Float[np.ndarray, "prompts seeds c t h w"]) -> "Vitals":
        # The first latent frame encodes one picture, and so differs from the rest even in a still clip.
        changes = np.diff(samples[:, :, :, 1:], axis=3)
        return cls(
            variance=float(samples.var(axis=(4, 5)).mean()),
            motion=float(np.mean(changes**2)) if changes.size else 0.0,
            diversity=float(samples.var(axis=1).mean()),
            channel_means=samples.mean(axis=(0, 1, 3, 4, 5)).tolist(),
        )

    def against(self, teacher: "Vitals") -> dict[str, float]:
        ratios = {name: getattr(self, name) / getattr(teacher, name) for name in _SYMPTOMS if getattr(teacher, name)}
        shift = np.sqrt(np.mean(np.subtract(self.channel_means, teacher.channel_means) ** 2))
        return ratios | {"colour_shift": float(shift)}


def symptoms(now: dict[str, float], at_start: dict[str, float], least_ratio: float) -> list[str]:
    """An undistilled model is blurred at few steps, so the student need only keep up with the weaker of the two."""
    found = [
        f"{symptom} ({name} is {now[name]:.0%} of the teacher's)"
        for name, symptom in _SYMPTOMS.items()
        if name in now and not now[name] >= least_ratio * min(1, at_start[name])
    ]
    if not now["colour_shift"] <= at_start["colour_shift"] + _LARGEST_COLOUR_SHIFT:
        found.append(f"discoloured (latent means are {now['colour_shift']:.2f} from the teacher's)")
    return found


class CollapseWatch:
    """Samples the live student on the first prompts of the data, and compares it with the teacher on the same seeds."""

    def __init__(self, trainer: Trainer, loader: Loader, run: RunFolder, *, healthy: bool) -> None:
        self._trainer, self._settings = trainer, trainer.config.callbacks.collapse_watch
        self.healthy = healthy
        rows = np.arange(_PROMPTS).repeat(_SEEDS)
        positions = np.arange(_PROMPTS) % trainer.config.training.global_batch_size
        with contextlib.closing(loader.batches(0, positions.tolist())) as batches:
            first = next(batches)
        self._prompts = [Prompt(caption=str(row), seed=seed) for seed, row in enumerate(rows)]
        self._texts: dict[str, Any] = {str(row): first.text[row] for row in rows}
        self._images = None if first.first_frames is None else list(first.first_frames[rows])
        self._shape = trainer.program.largest_shape if first.latents is None else first.latents.shape
        self._texts["negative"] = trainer.negative_text

        stored: dict[str, Any]
        if cluster.leader_says((file := run.path / "collapse_watch.json").exists()) and trainer.step:
            stored = read_json(file)
        else:
            logger.info("Sampling the teacher once, for the collapse watch to compare with.")
            teacher, start = self._teacher_vitals(), self._measure("student", trainer.record)
            stored = {"version": 1, "teacher": teacher._asdict(), "start": start._asdict()}
            if cluster.is_leader():
                write_atomically(file, json.dumps(stored))
        self._teacher = Vitals(**stored["teacher"])
        self._at_start = Vitals(**stored["start"]).against(self._teacher)

    def is_due(self) -> bool:
        return self._trainer.step % self._settings.every_steps == 0

    def look(self) -> dict[str, float]:
        """Update `healthy`, and return the values to log."""
        now = self._measure("student", self._trainer.record).against(self._teacher)
        if found := symptoms(now, self._at_start, self._settings.least_ratio):
            logger.warning(
                "Collapse alarm at step %d: the student's samples are %s. The last healthy checkpoint is kept. "
                "If this lasts, go on from it with a lower learning rate.",
                *(self._trainer.step, " and ".join(found)),
            )
        self.healthy = not found
        return {f"watch_{name}": value for name, value in now.items()} | {"watch_alarm": float(bool(found))}

    def _teacher_vitals(self) -> Vitals:
        record, guidance = self._trainer.program.cast["teacher"].record, self._trainer.program.guidance
        assert guidance is not None
        steps = record.steps if record.has_fixed_steps else min(record.steps, _TEACHER_STEPS)
        guided = record.changed(
            "The teacher", steps=steps, guidance=guidance.scale, guidance_2=guidance.scale, negative_prompt="negative"
        )
        return self._measure("teacher", guided)

    def _measure(self, role: str, record: SamplingRecord) -> Vitals:
        trainer = self._trainer
        frames, height, width = trainer.family.geometry.clip_size(self._shape)
        record = record.changed("The collapse watch", num_frames=frames, height=height, width=width)
        stored: Any = np.stack(
            list(trainer.sample(role, record, self._prompts, self._texts, self._images, average=False))
        )
        return Vitals.of(np.asarray(trainer.family.normalise(stored)).reshape(_PROMPTS, _SEEDS, *stored.shape[1:]))
