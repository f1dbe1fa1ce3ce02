"""A Wan 2.1 or 2.2 folder, opened."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxvideo.errors import InputError
from jaxvideo.models.audio import AudioGeometry
from jaxvideo.models.configs import parse_config
from jaxvideo.models.experts import COMPONENTS, Expert
from jaxvideo.models.family import Autoencoder, ImageInput, Naming, Network, Origin, TextLayer, Traits
from jaxvideo.models.folder import INDEX, ModelFolder
from jaxvideo.models.geometry import LatentGeometry
from jaxvideo.models.lora import Change
from jaxvideo.models.signatures import Part
from jaxvideo.models.text import T5TextEncoder
from jaxvideo.models.wan.autoencoder import WanAutoencoder
from jaxvideo.models.wan.network import WanNetwork
from jaxvideo.models.wan.released import default_settings, usual_sparsity
from jaxvideo.models.wan.transformer import TEXT_LENGTH, TransformerConfig
from jaxvideo.models.wan.vae import VaeConfig


class WanFamily:
    traits = Traits()
    naming: Naming = "diffusers"
    audio: AudioGeometry | None = None
    audio_text_width = 0
    text_changes: Sequence[Change] = ()

    def __init__(self, folder: ModelFolder) -> None:
        self.boundary = _boundary(folder)
        components = COMPONENTS[: 1 if self.boundary is None else 2]
        config = _transformer_config(folder, components)
        self._vae = VaeConfig.from_json(folder.config("vae/config.json"))
        self.image_input: ImageInput = _image_input(folder, config, self._vae)
        self.folder = folder
        self.network: Network = WanNetwork(config)
        self.experts: Sequence[Expert] = [Expert(self.network, (folder, component)) for component in components]
        self.origin = Origin(folder.name, folder.revision)
        self.geometry = LatentGeometry(
            self._vae.z_dim, self._vae.frame_stride, self._vae.pixel_stride, config.patch_size
        )
        self.text_width = config.text_dim
        self.text_length: int = TEXT_LENGTH
        self.default_settings: Mapping[str, Any] = default_settings(folder, config)
        self.usual_sparsity = usual_sparsity(folder, config)

    @property
    def has_gate(self) -> bool:
        return any(expert.has_gate for expert in self.experts)

    @property
    def text_layers(self) -> Mapping[str, TextLayer]:
        return {}

    def encode_first_frame(self, autoencoder: Autoencoder, frame: np.ndarray, num_frames: int) -> Array:
        return self.normalise(autoencoder.encode(frame[None], num_frames - 1 if self.image_input == "channels" else 0))

    def signature(self, part: Part) -> str:
        return {"vae": self.load_autoencoder, "text_encoder": self.load_text_encoder}[part](np.float32).signature()

    def normalise(self, stored: Array) -> Array:
        return (stored - _per_channel(self._vae.latents_mean)) / _per_channel(self._vae.latents_std)

    def denormalise(self, latents: Array) -> Array:
        return latents * _per_channel(self._vae.latents_std) + _per_channel(self._vae.latents_mean)

    def load_text_encoder(self, dtype: DTypeLike) -> T5TextEncoder:
        encoder, tokenizer = self.folder.component("text_encoder"), self.folder.component("tokenizer")
        return T5TextEncoder(encoder, tokenizer, dtype, TEXT_LENGTH)

    def load_autoencoder(self, dtype: DTypeLike) -> WanAutoencoder:
        return WanAutoencoder(self.folder.component("vae"), self._vae, dtype)

    def load_audio_codec(self) -> NoReturn:
        raise NotImplementedError("Wan has no sound.")


def _boundary(folder: ModelFolder) -> float | None:
    ratio = folder.config(INDEX).get("boundary_ratio")
    if ratio is not None and not (isinstance(ratio, float) and 0 < ratio < 1):
        raise InputError(f"{folder.path / INDEX}: boundary_ratio is {ratio!r}. It must lie between 0 and 1.")
    return ratio


def _transformer_config(folder: ModelFolder, components: Sequence[str]) -> TransformerConfig:
    configs = set()
    for file in (f"{component}/config.json" for component in components):
        stored = folder.config(file)
        if stored.get("image_dim") or stored.get("added_kv_proj_dim"):
            raise InputError(
                f"'{folder.name}' is a Wan 2.1 image-to-video model, which needs CLIP features and is not supported. "
                "Use Wan2.2-I2V-A14B or Wan2.2-TI2V-5B."
            )
        configs.add(parse_config(TransformerConfig, stored, str(folder.path / file)))
    if len(configs) > 1:
        raise InputError(f"The two experts of '{folder.name}' have different config.json files. They must be alike.")
    return configs.pop()


def _image_input(folder: ModelFolder, config: TransformerConfig, vae: VaeConfig) -> ImageInput:
    if config.in_channels == vae.z_dim:
        return "frame" if folder.config(INDEX).get("expand_timesteps") else "none"
    if config.in_channels == 2 * vae.z_dim + vae.frame_stride:  # the latents, the condition and a mask
        return "channels"
    raise InputError(
        f"The transformer of '{folder.name}' takes {config.in_channels} channels and its VAE makes {vae.z_dim}. "
        "Use the model's own VAE."
    )


def _per_channel(values: tuple[float, ...]) -> np.ndarray:
    return np.asarray(values, np.float32).reshape(-1, 1, 1, 1)
