"""A run's view of a dataset."""

from collections.abc import Mapping
from typing import Any

from jaxvideo.data import Loader, open_dataset
from jaxvideo.data.schema import TEXT
from jaxvideo.errors import InputError
from jaxvideo.models.encoder_records import check_encoders
from jaxvideo.models.family import Family, latent_statistics
from jaxvideo.train.config import RunConfig
from jaxvideo.train.methods import Method


def open_loader(config: RunConfig, method: Method, family: Family, data: Any, latents_per_row: int = 0) -> Loader:
    """Batches of `data`, which is a `data_path` or a source of rows, checked against the model.

    `latents_per_row` is for the rows that a method has prepared.
    """
    if data is None:
        raise InputError("training.data.data_path is not set. Give the folder that `jaxvideo preprocess` wrote.")
    geometry, audio = family.geometry, family.audio if config.models.student.train_audio else None

    def audio_length(latent_frames: int, fps: float) -> int:
        assert audio is not None
        return audio.length(geometry.clip_size((latent_frames, 1, 1))[0], fps)

    settings = config.training.data
    is_path = isinstance(data, str | Mapping) or (
        isinstance(data, tuple | list) and bool(data) and all(isinstance(p, str) for p in data)
    )
    loader = Loader(
        open_dataset(data) if is_path else data,
        batch_size=config.training.global_batch_size,
        seed=settings.seed,
        latent_frames=settings.num_latent_t or None,
        max_text_length=family.text_length,
        threads=settings.dataloader_num_workers or 2,
        first_frames=family.image_input == "channels",
        text_only=not (method.latents_needed_by or latents_per_row or family.image_input == "channels"),
        audio_length=audio_length if audio else None,
        default_fps=family.default_settings["fps"],
    )
    if method.latents_needed_by and not loader.latent_shapes:
        raise InputError(
            f"{data if is_path else 'The dataset'} holds text and no latents. {method.latents_needed_by} needs them. "
            "Preprocess a folder of clips."
        )
    mean, deviation = (None, None) if latents_per_row else latent_statistics(family)
    loader.check(
        geometry.channels * (latents_per_row or 1),
        family.text_width,
        geometry.patch,
        model=family.folder.name,
        latents_mean=mean,
        latents_std=deviation,
        audio=(audio.channels, audio.bins, family.audio_text_width) if audio else None,
    )
    for part in loader.source.parts:
        recorded = dict(loader.source.encoders(part))
        if not loader.latent_shapes:  # only its text is read
            recorded = {name: value for name, value in recorded.items() if not name.endswith("vae")}
        check_encoders(recorded, family, part.name)
    if not family.traits.zero_padded_text:
        _check_text_is_whole(loader, family.text_length)
    return loader


def _check_text_is_whole(loader: Loader, length: int) -> None:
    for row, (own, _) in enumerate(loader.source.shapes[TEXT]):
        if own != length:
            raise InputError(
                f"{loader.source.locate(row)}: {TEXT} has {own} rows, and this model's text encoder always gives "
                f"{length}. Preprocess the clips with this model."
            )
