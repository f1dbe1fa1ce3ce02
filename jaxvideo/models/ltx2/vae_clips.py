"""Whole clips through LTX-2's video VAE. Latents are stored normalised, as FastVideo stores them."""

import functools
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Real, UInt8

from jaxvideo import cluster
from jaxvideo.models.blueprint import Blueprint
from jaxvideo.models.convolutions import Video, in_strips
from jaxvideo.models.folder import ModelFolder
from jaxvideo.models.ltx2 import part_names
from jaxvideo.models.ltx2.vae import Decoder, Encoder, decoder_blueprint, encoder_blueprint
from jaxvideo.models.ltx2.vae_config import VaeConfig
from jaxvideo.models.ltx2.vae_convolution import to_kernel
from jaxvideo.models.signatures import signature
from jaxvideo.models.tensors import TensorFiles
from jaxvideo.models.vae_checks import check_frames, checked_latents
from jaxvideo.sharding import make_mesh


class LtxAutoencoder:
    """Splits each frame over this host's devices, whatever mesh is set. Each half's weights load on first use."""

    def __init__(self, folder: ModelFolder, dtype: DTypeLike) -> None:
        self._config = config = VaeConfig.from_json(folder.config("vae/config.json"))
        rename = functools.partial(part_names.video_vae, levels=len(config.downsample_type))
        self._files = TensorFiles(folder.component("vae"), rename)
        statistics = dict.fromkeys(part_names.STATISTICS, (config.latent_channels,))
        shapes = encoder_blueprint(config).shapes | decoder_blueprint(config).shapes | statistics
        self._files.check(shapes, ignored=part_names.is_spare_statistic)
        self._mean, deviation = (self._files.read(name).astype(np.float32) for name in part_names.STATISTICS)
        self._scale = deviation / np.float32(config.scaling_factor)
        self._dtype = np.dtype(dtype)
        devices = cluster.devices_of()
        self._mesh = make_mesh(data=len(devices), devices=devices)

    def signature(self) -> str:
        statistics = dict.fromkeys(part_names.STATISTICS, self._mean.shape)
        return signature([(self._files, encoder_blueprint(self._config).shapes | statistics)])

    def encode(self, frames: np.ndarray, blank: int = 0) -> Float[Array, "c t h w"]:
        """uint8 [F, H, W, 3] to the posterior's mean, normalised. Returns before the device is done.

        `blank` frames of exact mid-grey follow the clip.
        """
        stride = self._config.frame_stride
        check_frames(frames, stride, self._config.pixel_stride)
        grey = np.broadcast_to(np.float32(127.5), (stride, *frames.shape[1:]))
        chunks = np.split(frames, range(1, len(frames), stride)) + [grey] * (blank // stride)
        with jax.set_mesh(self._mesh):
            pieces = self._encoder(_to_patches(chunk, self._config.patch_size, self._dtype) for chunk in chunks)
            return _normalised(list(pieces), self._mean, self._scale)

    def decode(self, latents: ArrayLike) -> Iterator[np.ndarray]:
        """Normalised latents [C, T, H, W] to consecutive uint8 [frames, H, W, 3] pieces of the clip."""
        return self.decode_stream([self._checked(latents)])

    def decode_stream(self, blocks: Iterable[ArrayLike]) -> Iterator[np.ndarray]:
        """The same for a clip that comes in consecutive blocks. Frames depend on later blocks, so they come late."""
        raw = [rearrange(self._checked(block), "c t h w -> 1 t h w c") * self._scale + self._mean for block in blocks]
        with jax.set_mesh(self._mesh):
            pieces = self._decoder(jnp.asarray(block, self._dtype) for block in raw)
        pictures, waiting = (_to_frames(piece, self._config.patch_size) for piece in pieces), None
        while True:
            with jax.set_mesh(self._mesh):  # left before each yield, or the caller would run under it
                following = next(pictures, None)
            if waiting is not None:
                yield np.asarray(waiting)  # the device works on `following` meanwhile
            if (waiting := following) is None:
                return

    def _checked(self, latents: ArrayLike) -> np.ndarray:
        return checked_latents(latents, self._config.latent_channels, "T", "H", "W")

    @functools.cached_property
    def _encoder(self) -> Encoder:
        return self._load(encoder_blueprint(self._config))["encoder"]

    @functools.cached_property
    def _decoder(self) -> Decoder:
        return self._load(decoder_blueprint(self._config))["decoder"]

    def _load(self, half: Blueprint[nnx.Dict]) -> nnx.Dict:
        def load(name: str) -> Array:
            tensor = self._files.load({name: half.shapes[name]}, self._mesh, self._dtype)[name]
            return to_kernel(tensor).block_until_ready() if tensor.ndim > 1 else tensor

        return half.assemble({name: load(name) for name in half.shapes})


@functools.partial(jax.jit, static_argnames=("patch", "dtype"))
def _to_patches(frames: Real[Array, "f H W 3"], patch: int, dtype: np.dtype) -> Video:
    pixels = (frames.astype(jnp.float32) / 127.5 - 1).astype(dtype)
    return in_strips(rearrange(pixels, "t (h dh) (w dw) c -> 1 t h w (c dw dh)", dh=patch, dw=patch))


@functools.partial(jax.jit, static_argnames="patch")
def _to_frames(patches: Video, patch: int) -> UInt8[Array, "f H W 3"]:
    levels = jnp.round(jnp.clip(patches.astype(jnp.float32) / 2 + 0.5, 0, 1) * 255).astype(jnp.uint8)
    return rearrange(levels, "1 t h w (c dw dh) -> t (h dh) (w dw) c", dh=patch, dw=patch)


@jax.jit
def _normalised(pieces: list[Video], mean: Array, scale: Array) -> Float[Array, "c t h w"]:
    latents = jnp.concatenate(pieces, axis=1)[..., :-1].astype(jnp.float32)
    return rearrange((latents - mean) / scale, "1 t h w c -> c t h w")
