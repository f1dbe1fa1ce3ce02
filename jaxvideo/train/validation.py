"""Validation during training: sample videos, a held-out loss, and exports of the weights that made them."""

import contextlib
import itertools
import json
import logging
import statistics
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxvideo import cluster
from jaxvideo.data import read_embeddings
from jaxvideo.diffusion.streams import Streams
from jaxvideo.errors import InputError
from jaxvideo.inference.denoising import encode_image, encode_prompts
from jaxvideo.inference.prompts import Prompt, read_prompts
from jaxvideo.inference.video import Decoder, Video
from jaxvideo.media import write_video
from jaxvideo.runs.export import write_lora, write_model
from jaxvideo.runs.folder import RunFolder, numbered_entries
from jaxvideo.runs.record import SamplingRecord
from jaxvideo.runs.retention import remove_export
from jaxvideo.storage import AnyPath, is_whole, local, locate
from jaxvideo.storage.files import write_atomically
from jaxvideo.train.batches import open_loader
from jaxvideo.train.config import Validation
from jaxvideo.train.trainer import Trainer

logger = logging.getLogger(__name__)

_INDEX = "samples.json"

_Requests = dict[tuple[SamplingRecord, bool], dict[str, Prompt]]
"""Prompts by file name, grouped by their settings and by whether they have an image."""


@dataclass(frozen=True)
class Sample:
    caption: str
    path: AnyPath
    video: Video


class Validator:
    """Building one checks the prompts, their settings and the held-out rows. It loads no weights."""

    def __init__(self, settings: Validation, trainer: Trainer, run: RunFolder) -> None:
        self._settings, self._trainer, self._run = settings, trainer, run
        self._folder = locate(settings.output_dir) if settings.output_dir else run.path / "validation"
        self._held_out = None
        if settings.data_path:
            self._held_out = open_loader(trainer.config, trainer.program.method, trainer.family, settings.data_path)
        self._prompt_file = local(locate(settings.dataset_file)) if settings.dataset_file else None
        media = settings.use_validation_media_conditioning
        self._listed = read_prompts(self._prompt_file, media=media) if self._prompt_file else []
        self._texts: dict[str, np.ndarray] = {}
        self._images: dict[str, np.ndarray] = {}
        """By the prompt's `source`."""
        for prompt in self._listed:
            prompt.check(trainer.family)
        if trainer.record.timesteps is None and settings.sampling_timesteps:
            raise InputError("callbacks.validation.sampling_timesteps is for a distilled model. Use sampling_steps.")
        self._requests()

    def encode_prompts(self) -> None:
        """Call before the training state loads: the text encoder is then gone for the rest of the run."""
        family, requests = self._trainer.family, self._requests()
        if self._trainer.record.timesteps and requests:
            logger.info("Validation samples a distilled model as it trains: on its own timesteps, with no guidance.")
        if jobs := [(prompt, record) for (record, _), named in requests.items() for prompt in named.values()]:
            self._texts = encode_prompts(self._encode, jobs)
        with_images = {prompt.source: (prompt, record) for prompt, record in jobs if prompt.image_path}
        self._images = {source: encode_image(family, *job) for source, job in with_images.items()}

    def is_due(self) -> bool:
        step, period = self._trainer.step, self._settings.every_steps
        if period == 0:
            return False
        if step == 0:
            return self._settings.run_at_start
        return step % period == 0 or step == self._trainer.config.training.loop.max_train_steps

    def is_done(self) -> bool:
        return (self._folder / str(self._trainer.step) / _INDEX).exists()

    def losses(self) -> dict[str, float]:
        """The same rows with the same noise every time, so that a change is the model's."""
        if not self._held_out:
            return {}
        count = -(-self._settings.loss_rows // self._trainer.config.training.global_batch_size)
        with contextlib.closing(self._held_out.batches(0, self._trainer.own_rows)) as batches:
            first = enumerate(itertools.islice(batches, count))
            return {"validation_loss": statistics.fmean(self._trainer.held_out_loss(b, number) for number, b in first)}

    def sample(self, losses: dict[str, float]) -> list[Sample]:
        """Write this step's videos and their index. The VAE is on the device only meanwhile."""
        trainer, folder = self._trainer, self._folder / str(self._trainer.step)
        decoder = Decoder(trainer.family, trainer.dtype)
        samples, index = [], []
        for (record, from_images), prompts in self._requests().items():
            images = [self._images[prompt.source] for prompt in prompts.values()] if from_images else None
            made = trainer.sample("student", record, [*prompts.values()], self._texts, images, average=True)
            for (file, prompt), (latents, audio) in zip(prompts.items(), map(Streams.of, made), strict=True):
                if not cluster.is_leader():
                    continue
                video = decoder.stream([latents], audio, record.fps).collect()
                write_video(folder / file, [video.frames], video.fps, video.sound)
                samples.append(Sample(prompt.caption, folder / file, video))
                index.append({"file": file, "caption": prompt.caption, "seed": prompt.seed} | record.stored())
        if trainer.config.training.checkpoint.save_inference_checkpoint_on_validation and trainer.step > 0:
            self._export()
        summary: dict[str, Any] = {"step": trainer.step, "weights": "ema" if trainer.ema_started else "live"}
        if cluster.is_leader():
            content = summary | losses | {"samples": index}
            write_atomically(folder / _INDEX, json.dumps(content, indent=2, ensure_ascii=False))
        return samples

    def _encode(self, prompts: Sequence[str]) -> list[np.ndarray]:
        """The text encoder loads only for what the prompt file does not hold encoded."""
        family = self._trainer.family
        known = read_embeddings(self._prompt_file or "", family.text_width + family.audio_text_width)
        if missing := [prompt for prompt in prompts if prompt not in known]:
            known |= zip(missing, family.load_text_encoder(self._trainer.dtype)(missing), strict=True)
        return [known[prompt] for prompt in prompts]

    def _requests(self) -> _Requests:
        """A prompt's own settings win, then the callback's, then the model's."""
        settings, trainer = self._settings, self._trainer
        shared = trainer.record.changed("callbacks.validation", num_frames=settings.num_frames)
        requests: _Requests = defaultdict(dict)
        for number, listed in enumerate(self._listed):
            first_seed = trainer.config.training.data.seed if listed.seed is None else listed.seed
            step_counts = [listed.steps] if listed.steps else settings.sampling_steps or [shared.steps]
            guidance = settings.guidance_scale if listed.guidance is None else listed.guidance
            if table := shared.timesteps:
                step_counts = [shared.steps if shared.has_fixed_steps else min(n, len(table)) for n in step_counts]
                guidance = shared.guidance
            for steps, offset in itertools.product(step_counts, range(settings.num_videos_per_prompt)):
                seed = (first_seed + offset) % 2**32
                prompt = listed.changed(listed.source, steps=steps, guidance=guidance, seed=seed)
                name = f"prompt{number:03}-steps{steps}-seed{seed}.mp4"
                requests[prompt.record(shared, trainer.family.geometry), prompt.image_path is not None][name] = prompt
        return requests

    def _export(self) -> None:
        trainer, saving = self._trainer, self._trainer.config.training.checkpoint
        folder, dtype = self._run.path / "inference", jnp.dtype(saving.inference_checkpoint_dtype)
        if is_whole(output := folder / str(trainer.step)):  # a resumed run repeats steps, with the same weights
            return
        role = trainer.program.holdings.roles["student"]
        first, *second = experts = [
            ((name, cluster.to_host(weight.astype(dtype))) for name, weight in trainer.state[expert].average.items())
            for expert in role.experts
        ]
        if not cluster.is_leader():
            deque(itertools.chain(*experts), maxlen=0)  # the leader needs this host's share of each tensor
            return
        if role.base:
            write_lora(output, role.network, list(map(dict, experts)), role.lora_scale, trainer.record, dtype)
        else:
            idle = trainer.family.experts[0].tensors(trainer.program.holdings.idle_tensors("student"))
            whole = itertools.chain(first, ((name, array.astype(dtype)) for name, array in idle))
            write_model(output, trainer.family.folder, whole, trainer.record, *second)
        if limit := saving.inference_checkpoints_total_limit:
            for step in numbered_entries(folder)[:-limit]:
                remove_export(folder / str(step), newest=output)
