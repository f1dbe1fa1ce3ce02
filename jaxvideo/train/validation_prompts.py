"""What validation samples: each prompt of its file, with the settings that it gets."""

import itertools
from collections import defaultdict

from jaxvideo.errors import InputError
from jaxvideo.inference.prompts import Prompt, read_prompts
from jaxvideo.models.family import Family
from jaxvideo.runs.record import SamplingRecord
from jaxvideo.storage import local, locate
from jaxvideo.train.config import Validation

Requests = dict[tuple[SamplingRecord, bool], dict[str, Prompt]]
"""Prompts by file name, grouped by their settings and by whether they have an image."""


class ValidationPrompts:
    """Building one reads the file and checks it against the model. It needs no weights."""

    def __init__(self, settings: Validation, family: Family, seed: int) -> None:
        self._settings, self._family, self._seed = settings, family, seed
        self.file = local(locate(settings.dataset_file)) if settings.dataset_file else None
        media = settings.use_validation_media_conditioning
        self._listed = read_prompts(self.file, media=media) if self.file else []
        for prompt in self._listed:
            prompt.check(family)

    def requests(self, student: SamplingRecord) -> Requests:
        """A prompt's own settings win, then the callback's, then the student's."""
        settings = self._settings
        if student.timesteps is None and settings.sampling_timesteps:
            raise InputError("callbacks.validation.sampling_timesteps is for a distilled model. Use sampling_steps.")
        shared = student.changed("callbacks.validation", num_frames=settings.num_frames)
        requests: Requests = defaultdict(dict)
        for number, listed in enumerate(self._listed):
            first_seed = self._seed if listed.seed is None else listed.seed
            step_counts = [listed.steps] if listed.steps else settings.sampling_steps or [shared.steps]
            guidance = settings.guidance_scale if listed.guidance is None else listed.guidance
            if table := shared.timesteps:
                step_counts = [shared.steps if shared.has_fixed_steps else min(n, len(table)) for n in step_counts]
                guidance = shared.guidance
            if listed.timesteps:
                step_counts = [listed.steps or len(listed.timesteps)]
            for steps, offset in itertools.product(step_counts, range(settings.num_videos_per_prompt)):
                seed = (first_seed + offset) % 2**32
                prompt = listed.changed(listed.source, steps=steps, guidance=guidance, seed=seed)
                name = f"prompt{number:03}-steps{steps}-seed{seed}.mp4"
                requests[prompt.record(shared, self._family.geometry), prompt.image_path is not None][name] = prompt
        return requests
