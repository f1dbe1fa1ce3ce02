"""Sound to LTX-2's audio latents and back. They are stored normalised, as FastVideo stores them."""

import functools

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxvideo.errors import InputError
from jaxvideo.media import Sound
from jaxvideo.models.audio import AudioGeometry
from jaxvideo.models.blueprint import Weights
from jaxvideo.models.folder import ModelFolder
from jaxvideo.models.ltx2 import part_names
from jaxvideo.models.ltx2.audio_mel import log_mel
from jaxvideo.models.ltx2.audio_vae import STEREO, AudioVaeConfig, audio_vae_blueprint
from jaxvideo.models.ltx2.vocoder import UNUSED_TENSOR, vocoder_blueprint
from jaxvideo.models.ltx2.vocoder_config import VocoderConfig
from jaxvideo.models.signatures import signature
from jaxvideo.models.tensors import TensorFiles
from jaxvideo.models.vae_checks import checked_latents
from jaxvideo.sharding import make_mesh


def audio_geometry(folder: ModelFolder) -> AudioGeometry:
    return _vae_config(folder).geometry


class LtxAudioCodec:
    """Runs in float32 on this process's first device, whatever mesh is set. Weights load on first use."""

    def __init__(self, folder: ModelFolder) -> None:
        self._config = _vae_config(folder)
        self._vocoder_config = VocoderConfig.from_json(folder.config("vocoder/config.json"))
        self._vae_files = TensorFiles(folder.component("audio_vae"), part_names.audio_vae)
        self._vae_files.check(audio_vae_blueprint(self._config).shapes, ignored=part_names.is_spare_statistic)
        self._vocoder_shapes = vocoder_blueprint(self._vocoder_config, self._config.mel_bins).shapes
        self._vocoder_files = TensorFiles(folder.component("vocoder"), part_names.vocoder)
        self._vocoder_files.check(self._vocoder_shapes, ignored=lambda name: name == UNUSED_TENSOR)
        self._mesh = make_mesh(devices=jax.local_devices())

    def signature(self) -> str:
        shapes = audio_vae_blueprint(self._config).shapes
        return signature(
            [(self._vae_files, {name: shapes[name] for name in shapes if not name.startswith("decoder.")})]
        )

    def encode(self, samples: Float[np.ndarray, "2 n"], length: int) -> Float[Array, "c t bins"]:
        """Stereo sound at the geometry's rate to its first `length` latents. Returns before the device is done."""
        config = self._config
        frames = 1 + config.stride * (length - 1)
        fewest = max(1, (frames - 1) * config.mel_hop_length)
        if samples.ndim != 2 or len(samples) != STEREO or samples.shape[1] < fewest or length < 1:
            raise InputError(f"{length} audio latents take samples [2, {fewest} or more], not {list(samples.shape)}.")
        mel = log_mel(samples, config.sample_rate, config.filter_length, config.mel_hop_length, config.mel_bins)
        with jax.set_mesh(self._mesh):
            return encode_mel(config, self._vae_weights, mel[:, :frames])

    def decode(self, latents: ArrayLike) -> Sound:
        """Normalised latents [C, T, bins] to stereo sound."""
        latents = checked_latents(latents, self._config.latent_channels, "T", self._config.geometry.bins)
        with jax.set_mesh(self._mesh):
            mel = decode_mel(self._config, self._vae_weights, latents)
            samples = vocode(self._vocoder_config, self._vocoder_weights, mel)
        return Sound(np.asarray(samples), self._vocoder_config.output_sampling_rate)

    @functools.cached_property
    def _vae_weights(self) -> Weights:
        return self._vae_files.load(audio_vae_blueprint(self._config).shapes, self._mesh, np.float32)

    @functools.cached_property
    def _vocoder_weights(self) -> Weights:
        return self._vocoder_files.load(self._vocoder_shapes, self._mesh, np.float32)


@functools.partial(jax.jit, static_argnames="config")
def encode_mel(config: AudioVaeConfig, weights: Weights, mel: Array) -> Array:
    return audio_vae_blueprint(config).assemble(weights).encode(mel)


@functools.partial(jax.jit, static_argnames="config")
def decode_mel(config: AudioVaeConfig, weights: Weights, latents: Array) -> Array:
    return audio_vae_blueprint(config).assemble(weights).decode(latents)


@functools.partial(jax.jit, static_argnames="config")
def vocode(config: VocoderConfig, weights: Weights, mel: Array) -> Float[Array, "2 n"]:
    return vocoder_blueprint(config, mel.shape[-1]).assemble(weights)(mel).T


def _vae_config(folder: ModelFolder) -> AudioVaeConfig:
    return AudioVaeConfig.from_json(folder.config("audio_vae/config.json"))
