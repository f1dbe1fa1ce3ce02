"""The pipeline from text, or text and an image, to video."""

import difflib
import functools
import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike
from PIL.Image import Image

from jaxvideo import cluster
from jaxvideo.attention import check_kernel_name
from jaxvideo.diffusion.streams import Latents, Streams
from jaxvideo.errors import InputError
from jaxvideo.hardware import compute_dtype
from jaxvideo.inference.denoising import Denoising, denoise, encode_image, encode_prompts, latent_shapes
from jaxvideo.inference.prompts import SYNONYMS, Prompt
from jaxvideo.inference.residence import ExpertsOnDemand
from jaxvideo.inference.video import Decoder, Stream, Video
from jaxvideo.media import read_image, write_image
from jaxvideo.models.blueprint import Weights
from jaxvideo.models.devices import require_accelerator
from jaxvideo.models.family import Family, TextEncoder
from jaxvideo.runs import open_model
from jaxvideo.runs.loras import Lora, add_loras
from jaxvideo.runs.record import SamplingRecord
from jaxvideo.sharding import make_mesh
from jaxvideo.storage import on_disk

_PROMPTS_PER_ENCODING = 64


class Settings(TypedDict, total=False):
    """What a call may set. The rest, and any None, comes from the model's record."""

    num_frames: int | None
    height: int | None
    width: int | None
    fps: float | None
    steps: int | None
    solver: str | None
    shift: float | None
    timesteps: Sequence[float] | None
    """As the network sees them, falling. The shift does not move them."""
    guidance: float | None
    guidance_2: float | None
    negative_prompt: str | None
    seed: int
    image: str | os.PathLike[str] | ArrayLike | Image | None
    """The first frame: a file, uint8 [H, W, 3] or a PIL image. It is cropped and resized to the video."""
    latents: ArrayLike | None
    """The starting noise [C, T, H, W], whose size then is the default."""
    audio_latents: ArrayLike | None
    """Beside `latents`, the starting noise [C, T, bins] of the sound."""
    local_attn_size: int | None
    sink_size: int | None


class Pipeline:
    """Turns prompts into videos. Weights load on first use, so that a wrong setting is refused at once."""

    def __init__(
        self, family: Family, record: SamplingRecord, dtype: np.dtype, mesh: Mesh, attention_kernel: str = "auto"
    ) -> None:
        self.family = family
        self.record = record
        """The settings that a call uses unless it gives its own."""
        self.dtype = dtype
        self.mesh = mesh
        self._attention_kernel = check_kernel_name(attention_kernel, has_sparse=record.sparsity is not None)
        self._decoder = Decoder(family, dtype)

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        dtype: str = "auto",
        *,
        loras: Sequence[Lora] = (),
        loras_2: Sequence[Lora] = (),
        quant: str | None = None,
        attention_kernel: str = "auto",
    ) -> "Pipeline":
        """Open a hub id, a diffusers folder, a run folder or `tiny-wan`. Accelerators share each video's tokens.

        Each of `loras` is a file or an exported folder, or a pair of that and a scale. With two experts, files in
        `loras` are for the high-noise one and those in `loras_2` for the other.

        `quant` is `fp8` or `int8` for matrix products in 8 bits, or `none`. By default it is as the model was trained.
        `attention_kernel` names an attention backend, in place of the fastest one that passes its check.
        """
        cluster.start()
        family, record = open_model(model)
        require_accelerator(family)
        record = add_loras(family, record, loras, loras_2)
        if quant is not None:
            record = record.parse(record.model_dump() | {"quant": None if quant == "none" else quant}, "The options")
        mesh = sampling_mesh()
        return cls(family, record.keeping_gate(family), compute_dtype(dtype), mesh, attention_kernel)

    def __call__(self, prompt: str, **settings: Unpack[Settings]) -> Video:
        """Generate one video."""
        return self.stream(prompt, **settings).collect()

    def stream(self, prompt: str, **settings: Unpack[Settings]) -> Stream:
        """The same video as consecutive uint8 [frames, H, W, 3] pieces, which a causal model makes as they are read."""
        _check_names(settings)
        own: dict[str, Any] = dict(settings)
        latents, image = own.pop("latents", None), own.pop("image", None)
        if latents is not None and np.ndim(latents) == 4:
            implied = self.family.geometry.clip_size(np.shape(latents))
            own |= {
                name: own.get(name) or size
                for name, size in zip(("num_frames", "height", "width"), implied, strict=True)
            }
        if (audio := own.pop("audio_latents", None)) is not None:
            if latents is None or self.family.audio is None:
                raise InputError("audio_latents go beside latents, for a model with sound. Remove them.")
            latents = Streams(latents, audio)
        with tempfile.TemporaryDirectory() as folder:
            own |= {"caption": prompt, "image_path": _as_file(image, Path(folder))}
            return next(self.streams([Prompt.parse(own, "Cannot generate")], latents))

    def generate(self, prompts: Sequence[Prompt], latents: Latents | None = None) -> Iterator[Video]:
        """Yield the video of each prompt. Quicker than a call for each, since the prompts are encoded together."""
        return (stream.collect() for stream in self.streams(prompts, latents))

    def streams(self, prompts: Sequence[Prompt], latents: Latents | None = None) -> Iterator[Stream]:
        jobs = [(prompt, prompt.record(self.record, self.family.geometry)) for prompt in prompts]
        for prompt, record in jobs:
            prompt.check(self.family)
            shapes = Streams.of(latent_shapes(self.family, record))
            for name, given, shape in zip(("latents", "audio_latents"), Streams.of(latents), shapes, strict=True):
                if given is not None and np.shape(given) != shape:
                    raise InputError(f"{name} have shape {list(np.shape(given))}, and this video needs {list(shape)}.")
        as_noise = functools.partial(np.asarray, dtype=np.float32)
        noise = jax.tree.map(as_noise, latents, is_leaf=lambda x: x is not None and not isinstance(x, Streams))
        for start in range(0, len(jobs), _PROMPTS_PER_ENCODING):
            group = jobs[start : start + _PROMPTS_PER_ENCODING]
            texts = encode_prompts(self._text_encoder, group)
            for (record, _), alike in itertools.groupby(group, lambda job: (job[1], bool(job[0].image_path))):
                for blocks, audio in self._latents(record, [prompt for prompt, _ in alike], texts, noise):
                    yield self._decoder.stream(blocks, audio, record.fps)

    def _latents(
        self, record: SamplingRecord, prompts: list[Prompt], texts: dict[str, np.ndarray], noise: Latents | None
    ) -> Iterator[tuple[Iterable[np.ndarray], np.ndarray | None]]:
        """The blocks of each prompt's video, and any audio. Several hosts make their videos in step, and so whole."""
        model = self.family, self.experts, record
        if record.causal and jax.process_count() == 1:
            for prompt in prompts:
                blocks = Denoising(*model, [prompt], texts, self.mesh, self.dtype, None, self._attention_kernel).blocks(
                    None if noise is None else noise[None]
                )
                yield (block[0] for block in blocks), None
        else:
            images = (
                [encode_image(self.family, prompt, record) for prompt in prompts] if prompts[0].image_path else None
            )
            made = denoise(*model, prompts, texts, self.mesh, self.dtype, noise, images, self._attention_kernel)
            yield from (([video], audio) for video, audio in map(Streams.of, made))

    @property
    def weights(self) -> Weights:
        """The denoiser's; with two experts, those of the high-noise one."""
        return self.experts[0]

    @functools.cached_property
    def experts(self) -> Sequence[Weights]:
        return ExpertsOnDemand(self.family, self.mesh, self.dtype, self.record)

    @functools.cached_property
    def _text_encoder(self) -> TextEncoder:
        return self.family.load_text_encoder(self.dtype)


def sampling_mesh() -> Mesh:
    """Each host makes a video of its own. The weights are spread over all hosts, or on TPUs over each slice."""
    hosts = jax.process_count()
    devices = [device for host in range(hosts) for device in cluster.devices_of(host)]
    slices = len({getattr(device, "slice_index", 0) for device in devices}) if devices[0].platform == "tpu" else 1
    return make_mesh(slices, hosts // slices, len(devices) // hosts, devices)


def _check_names(settings: Iterable[str]) -> None:
    known = list(Settings.__annotations__)
    for name in (name for name in settings if name not in known):
        close = difflib.get_close_matches(SYNONYMS.get(name, name), known, n=1)
        advice = f"Did you mean '{close[0]}'?" if close else f"The settings are: {', '.join(known)}."
        raise InputError(f"Cannot generate: there is no setting '{name}'. {advice}")


def _as_file(image: Any, folder: Path) -> Path | None:
    """Pixels go through a lossless file, and so are cropped and resized exactly as files are."""
    if image is None:
        return None
    if isinstance(image, str | os.PathLike):
        return on_disk(image, "An image")
    pixels = read_image(image) if isinstance(image, Image) else np.asarray(image)
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
        raise InputError(f"image must be a file or uint8 [height, width, 3], not {pixels.dtype} {list(pixels.shape)}.")
    write_image(folder / "image.png", pixels)
    return folder / "image.png"
