"""An LTX-2 or 2.3 folder, opened. It may be in diffusers' layout or in FastVideo's."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxvideo.diffusion.noise import LengthDensity
from jaxvideo.errors import InputError
from jaxvideo.models.audio import AudioGeometry
from jaxvideo.models.configs import parse_config
from jaxvideo.models.experts import Expert
from jaxvideo.models.family import Autoencoder, ImageInput, Naming, Network, Origin, TextLayer, Traits
from jaxvideo.models.folder import INDEX, ModelFolder
from jaxvideo.models.geometry import LatentGeometry
from jaxvideo.models.lora import Change
from jaxvideo.models.ltx2.audio import LtxAudioCodec, audio_geometry
from jaxvideo.models.ltx2.config import TransformerConfig
from jaxvideo.models.ltx2.names import LIGHTRICKS_CLASS, diffusers_settings
from jaxvideo.models.ltx2.network import LtxNetwork
from jaxvideo.models.ltx2.released import default_settings
from jaxvideo.models.ltx2.text import TEXT_LENGTH, LtxTextEncoder, adaptable_layers
from jaxvideo.models.ltx2.vae_clips import LtxAutoencoder
from jaxvideo.models.ltx2.vae_config import VaeConfig
from jaxvideo.models.signatures import Part

_CONFIG = "transformer/config.json"
_SLOPE = (2.05 - 0.95) / (4096 - 1024)  # the mean logit is 0.95 at 1,024 tokens and 2.05 at 4,096


class LtxFamily:
    traits = Traits(
        finetune_only=True, zero_padded_text=False, density=LengthDensity(0.95 - 1024 * _SLOPE, _SLOPE, 0.1)
    )
    image_input: ImageInput = "frame"
    boundary: float | None = None
    has_gate = False
    usual_sparsity = 0.0
    text_changes: Sequence[Change] = ()
    text_length: int = TEXT_LENGTH

    def __init__(self, folder: ModelFolder) -> None:
        stored = folder.config(_CONFIG)
        config = parse_config(TransformerConfig, diffusers_settings(stored), str(folder.path / _CONFIG))
        vae, audio = VaeConfig.from_json(folder.config("vae/config.json")), audio_geometry(folder)
        for kind, taken, made in (
            ("video", config.in_channels, vae.latent_channels),
            ("audio", config.audio_in_channels, audio.channels * audio.bins),
        ):
            if taken != made:
                raise InputError(
                    f"The transformer of '{folder.name}' takes {taken} {kind} channels and its VAE makes {made}. "
                    "Use the model's own VAE."
                )
        self.folder = folder
        self.naming: Naming = "original" if stored.get("_class_name") == LIGHTRICKS_CLASS else "diffusers"
        self.network: Network = LtxNetwork(config)
        self.experts: Sequence[Expert] = [Expert(self.network, (folder, "transformer"))]
        self.origin = Origin(folder.name, folder.revision)
        self.geometry = LatentGeometry(vae.latent_channels, vae.frame_stride, vae.pixel_stride, (1, 1, 1))
        self.audio: AudioGeometry | None = audio
        self.text_width, self.audio_text_width = config.text_width(config.video), config.text_width(config.audio)
        has_scheduler = "scheduler" in folder.config(INDEX)
        self.default_settings: Mapping[str, Any] = default_settings(folder.titles, config, has_scheduler)

    @property
    def text_layers(self) -> Mapping[str, TextLayer]:
        return adaptable_layers(self.folder)

    def encode_first_frame(self, autoencoder: Autoencoder, frame: np.ndarray, num_frames: int) -> Array:
        return autoencoder.encode(frame[None])

    def signature(self, part: Part) -> str:
        if part == "audio_vae":
            return self.load_audio_codec().signature()
        return (self.load_autoencoder if part == "vae" else self.load_text_encoder)(np.float32).signature()

    def normalise(self, stored: Array) -> Array:
        """Latents are stored normalised."""
        return stored

    def denormalise(self, latents: Array) -> Array:
        return latents

    def load_text_encoder(self, dtype: DTypeLike) -> LtxTextEncoder:
        return LtxTextEncoder(self.folder, dtype, changes=self.text_changes)

    def load_autoencoder(self, dtype: DTypeLike) -> LtxAutoencoder:
        return LtxAutoencoder(self.folder, dtype)

    def load_audio_codec(self) -> LtxAudioCodec:
        return LtxAudioCodec(self.folder)
