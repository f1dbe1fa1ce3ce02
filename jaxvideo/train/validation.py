"""Validation during training: sample videos, a held-out loss, and exports of the weights that made them."""

import contextlib
import itertools
import json
import logging
import statistics
from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxvideo import cluster
from jaxvideo.data import read_embeddings
from jaxvideo.data.embeddings import read_encoders
from jaxvideo.diffusion.streams import Streams
from jaxvideo.errors import InputError, ResourceError
from jaxvideo.inference.denoising import encode_image, encode_prompts
from jaxvideo.inference.video import Decoder, Video
from jaxvideo.media import write_video
from jaxvideo.models.encoder_records import check_encoders
from jaxvideo.runs.derived import SAMPLES_INDEX, keep_newest_exports
from jaxvideo.runs.export import write_lora, write_model
from jaxvideo.runs.folder import RunFolder
from jaxvideo.storage import AnyPath, check_writable, is_whole, locate, write_atomically
from jaxvideo.train.batches import open_loader
from jaxvideo.train.config import Validation
from jaxvideo.train.methods.finetune import Finetune
from jaxvideo.train.trainer import Trainer
from jaxvideo.train.validation_prompts import Requests, ValidationPrompts

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sample:
    caption: str
    path: AnyPath
    video: Video


class Validator:
    """Building one checks the prompts, their settings and the held-out rows. It loads no weights."""

    def __init__(self, settings: Validation, trainer: Trainer, run: RunFolder) -> None:
        self._settings, self._trainer, self._run = settings, trainer, run
        self.folder = locate(settings.output_dir).absolute() if settings.output_dir else run.path / "validation"
        self._held_out = None
        if settings.data_path:
            self._held_out = open_loader(trainer.config, trainer.program.method, trainer.family, settings.data_path)
        self._prompts = ValidationPrompts(settings, trainer.family, trainer.config.training.data.seed)
        self._texts: dict[str, np.ndarray] = {}
        self._images: dict[str, np.ndarray] = {}
        """By the prompt's `source`."""
        self._failures = 0
        self._requests()
        check_writable(self.folder / SAMPLES_INDEX)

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
        return (self.folder / str(self._trainer.step) / SAMPLES_INDEX).exists()

    def losses(self) -> dict[str, float]:
        """The same rows with the same noise every time, so that a change is the model's.

        Only finetuning's loss is called `validation_loss`. Another method's objective does not compare with it.
        """
        if not self._held_out:
            return {}
        trainer, values = self._trainer, []
        count = -(-self._settings.loss_rows // trainer.config.training.global_batch_size)
        with self._survived(), contextlib.closing(self._held_out.batches(0, trainer.own_rows)) as batches:
            for number in range(count):
                with cluster.failing_together("read its held-out rows"):
                    batch = next(batches)
                values.append(trainer.held_out_loss(batch, number))
            name = "validation_loss" if type(trainer.program.method) is Finetune else "validation_objective"
            return {name: statistics.fmean(values)}
        return {}

    def sample(self, losses: dict[str, float]) -> list[Sample]:
        """Write this step's videos and their index. The VAE is on the device only meanwhile."""
        trainer, folder = self._trainer, self.folder / str(self._trainer.step)
        decoder, failures = Decoder(trainer.family, trainer.dtype), self._failures
        samples, index = [], []
        for (record, from_images), prompts in self._requests().items():
            images = [self._images[prompt.source] for prompt in prompts.values()] if from_images else None
            made = trainer.sample("student", record, [*prompts.values()], self._texts, images, average=True)
            for (file, prompt), (latents, audio) in zip(prompts.items(), map(Streams.of, made), strict=True):
                if not cluster.is_leader() or self._failures > failures:
                    continue
                with self._survived():
                    video = decoder.stream([latents], audio, record.fps).collect()
                    write_video(folder / file, [video.frames], video.fps, video.sound)
                    samples.append(Sample(prompt.caption, folder / file, video))
                    index.append({"file": file, "caption": prompt.caption, "seed": prompt.seed} | record.stored())
        if trainer.config.training.checkpoint.save_inference_checkpoint_on_validation and trainer.step > 0:
            self._export()
        summary: dict[str, Any] = {"step": trainer.step, "weights": "ema" if trainer.ema_started else "live"}
        if cluster.is_leader() and self._failures == failures:  # with no index, a resume from this step does it again
            with self._survived():
                content = summary | losses | {"samples": index}
                write_atomically(folder / SAMPLES_INDEX, json.dumps(content, indent=2, ensure_ascii=False))
        return samples

    @contextlib.contextmanager
    def _survived(self) -> Generator[None]:
        """A full disk or a bad file costs this validation, and no steps of training."""
        try:
            yield
        except (InputError, ResourceError, OSError) as error:
            self._failures += 1
            logger.error("Validation at step %d is incomplete, and training goes on. %s", self._trainer.step, error)

    def _encode(self, prompts: Sequence[str]) -> list[np.ndarray]:
        """The text encoder loads only for what the prompt file does not hold encoded."""
        family = self._trainer.family
        known = read_embeddings(self._prompts.file or "", family.text_width + family.audio_text_width)
        if known and (file := self._prompts.file):
            check_encoders(read_encoders(file), family, str(file))
        if missing := [prompt for prompt in prompts if prompt not in known]:
            known |= zip(missing, family.load_text_encoder(self._trainer.dtype)(missing), strict=True)
        return [known[prompt] for prompt in prompts]

    def _requests(self) -> Requests:
        return self._prompts.requests(self._trainer.record)

    def _export(self) -> None:
        trainer, saving = self._trainer, self._trainer.config.training.checkpoint
        output, dtype = self._run.exports / str(trainer.step), jnp.dtype(saving.inference_checkpoint_dtype)
        # The run may have been killed between this export and the index.
        if trainer.step == trainer.first_step and cluster.leader_says(is_whole(output)):
            return
        role = trainer.program.holdings.roles["student"]
        first, *second = experts = [
            ((name, cluster.to_host(weight.astype(dtype))) for name, weight in trainer.state[expert].average.items())
            for expert in role.experts
        ]
        if cluster.is_leader():
            with self._survived():
                if role.base:
                    write_lora(output, role.network, list(map(dict, experts)), role.lora_scale, trainer.record, dtype)
                else:
                    idle = trainer.family.experts[0].tensors(trainer.program.holdings.idle_tensors("student"))
                    whole = itertools.chain(first, ((name, array.astype(dtype)) for name, array in idle))
                    write_model(output, trainer.family.folder, whole, trainer.record, *second, dtype=dtype)
                keep_newest_exports(self._run, saving.inference_checkpoints_total_limit)
        deque(itertools.chain(*experts), maxlen=0)  # every host takes part in gathering each tensor
