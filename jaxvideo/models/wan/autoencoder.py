"""Whole clips through the Wan VAE, one latent frame at a time, so that memory does not grow with their length."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Real, UInt8

from jaxvideo import cluster
from jaxvideo.models.blueprint import Weights
from jaxvideo.models.convolutions import laid_out
from jaxvideo.models.signatures import signature
from jaxvideo.models.tensors import TensorFiles
from jaxvideo.models.vae_checks import check_frames, checked_latents
from jaxvideo.models.wan.vae import VaeConfig, decoder_blueprint, encoder_blueprint
from jaxvideo.models.wan.vae_layers import History
from jaxvideo.sharding import make_mesh


class WanAutoencoder:
    """Splits each frame over this host's devices, whatever mesh is set. Each half's weights load on first use."""

    def __init__(self, directory: Path, config: VaeConfig, dtype: DTypeLike) -> None:
        self._files = TensorFiles(directory)
        self._files.check(encoder_blueprint(config).shapes | decoder_blueprint(config).shapes)
        self._config = config
        self._dtype = np.dtype(dtype)
        devices = cluster.devices_of()
        self._mesh = make_mesh(data=len(devices), devices=devices)

    def signature(self) -> str:
        return signature([(self._files, encoder_blueprint(self._config).shapes)])

    def encode(self, frames: np.ndarray, blank: int = 0) -> Float[Array, "c t h w"]:
        """uint8 [F, H, W, 3] to the posterior's mean, not normalised. Returns before the device is done.

        `blank` frames of exact mid-grey follow the clip.
        """
        check_frames(frames, self._config.frame_stride, self._config.pixel_stride)
        stride = self._config.frame_stride
        grey = np.broadcast_to(np.float32(127.5), (stride, *frames.shape[1:]))
        latents, past = [], None
        with jax.set_mesh(self._mesh):
            for chunk in np.split(frames, range(1, len(frames), stride)) + [grey] * (blank // stride):
                latent, past = encode_chunk(self._config, self._dtype, self._encoder_weights, chunk, past)
                latents.append(latent)
            return jnp.concatenate(latents, axis=1)

    def decode(self, latents: ArrayLike) -> Iterator[np.ndarray]:
        """Latents [C, T, H, W], not normalised, to consecutive uint8 [frames, H, W, 3] pieces of the clip."""
        return self.decode_stream([self._checked(latents)])

    def decode_stream(self, blocks: Iterable[ArrayLike]) -> Iterator[np.ndarray]:
        """The same for a clip that comes in consecutive blocks. Each is decoded whole before the next is asked for."""
        past = None
        for block in map(self._checked, blocks):
            waiting = None
            for chunk in np.split(block, block.shape[1], axis=1):
                with jax.set_mesh(self._mesh):  # left before each yield, or the caller would run under it
                    piece, past = decode_chunk(self._config, self._dtype, self._decoder_weights, chunk, past)
                if waiting is not None:
                    yield np.asarray(waiting)  # the device works on `piece` meanwhile
                waiting = piece
            yield np.asarray(waiting)

    def _checked(self, latents: ArrayLike) -> np.ndarray:
        return checked_latents(latents, self._config.z_dim, "T", "H", "W")

    @functools.cached_property
    def _encoder_weights(self) -> Weights:
        return laid_out(self._files.load(encoder_blueprint(self._config).shapes, self._mesh, self._dtype))

    @functools.cached_property
    def _decoder_weights(self) -> Weights:
        return laid_out(self._files.load(decoder_blueprint(self._config).shapes, self._mesh, self._dtype))


@functools.partial(jax.jit, static_argnames=("config", "dtype"), donate_argnames="past")
def encode_chunk(
    config: VaeConfig, dtype: np.dtype, weights: Weights, frames: Real[Array, "f H W 3"], past: list[Array] | None
) -> tuple[Float[Array, "c t h w"], list[Array]]:
    history = History(past)
    pixels = (frames.astype(jnp.float32) / 127.5 - 1).astype(dtype)
    latents = encoder_blueprint(config).assemble(weights)(pixels[None], history)
    return rearrange(latents, "1 t h w c -> c t h w").astype(jnp.float32), history.kept


@functools.partial(jax.jit, static_argnames=("config", "dtype"), donate_argnames="past")
def decode_chunk(
    config: VaeConfig, dtype: np.dtype, weights: Weights, latents: Float[Array, "c t h w"], past: list[Array] | None
) -> tuple[UInt8[Array, "f H W 3"], list[Array]]:
    history = History(past)
    decoder = decoder_blueprint(config).assemble(weights)
    pixels = decoder(rearrange(latents, "c t h w -> 1 t h w c").astype(dtype), history)[0].astype(jnp.float32)
    return jnp.round(jnp.clip(pixels / 2 + 0.5, 0, 1) * 255).astype(jnp.uint8), history.kept
