"""LTX-2's audio VAE, between log-mel spectrograms and latents that are not normalised. It is causal in time."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxvideo.models.audio import AudioGeometry
from jaxvideo.models.blueprint import Blueprint
from jaxvideo.models.configs import PositiveInt, parse_config
from jaxvideo.models.convolutions import Conv
from jaxvideo.models.ltx2.vae_layers import activate
from jaxvideo.models.matrices import precision_for

Spectrum = Float[Array, "b time bins c"]

STEREO = 2
_EPS = 1e-6
_LIGHTRICKS_KEYS = {"ch": "base_channels", "z_channels": "latent_channels", "out_ch": "output_channels"}


@dataclass(frozen=True)
class AudioVaeConfig:
    """`audio_vae/config.json`, under diffusers' key names and with its defaults."""

    base_channels: PositiveInt = 128
    ch_mult: tuple[PositiveInt, PositiveInt, PositiveInt] = (1, 2, 4)
    num_res_blocks: PositiveInt = 2
    latent_channels: PositiveInt = 8
    mel_bins: PositiveInt = 64
    sample_rate: PositiveInt = 16000
    mel_hop_length: PositiveInt = 160
    filter_length: PositiveInt = 1024
    """Of the spectrogram's windows. Only Lightricks' files state it."""
    in_channels: Literal[2] = STEREO
    output_channels: Literal[2] = STEREO
    norm_type: Literal["pixel"] = "pixel"
    causality_axis: Literal["height"] = "height"

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "AudioVaeConfig":
        stored = stored.get("audio_vae", stored)
        if model := stored.get("model", {}).get("params"):
            stft = stored.get("preprocessing", {}).get("stft", {})
            stored = {_LIGHTRICKS_KEYS.get(key, key): value for key, value in model.get("ddconfig", {}).items()} | {
                "sample_rate": model.get("sampling_rate", cls.sample_rate),
                "mel_hop_length": stft.get("hop_length", cls.mel_hop_length),
                "filter_length": stft.get("filter_length", cls.filter_length),
            }
        return parse_config(cls, stored, "audio_vae/config.json")

    @property
    def stride(self) -> int:
        """In time and in frequency."""
        return 2 ** (len(self.ch_mult) - 1)

    @property
    def geometry(self) -> AudioGeometry:
        bins, samples = self.mel_bins // self.stride, self.mel_hop_length * self.stride
        return AudioGeometry(self.latent_channels, bins, self.sample_rate, samples)


class AudioVae(nnx.Module):
    def __init__(self, config: AudioVaeConfig, rngs: nnx.Rngs) -> None:
        self.encoder, self.decoder = _Encoder(config, rngs), _Decoder(config, rngs)
        self.latents_mean = nnx.Param(jnp.zeros(config.latent_channels * config.geometry.bins))
        self.latents_std = nnx.Param(jnp.ones(config.latent_channels * config.geometry.bins))

    def encode(self, mel: Float[Array, "2 frames mels"]) -> Float[Array, "c t bins"]:
        """The posterior's mean, normalised. `1 + 4n` frames give `1 + n` latents."""
        mean, _ = jnp.split(jnp.moveaxis(self.encoder(jnp.moveaxis(mel, 0, -1)[None])[0], -1, 0), 2)
        centre, deviation = self._statistics(len(mean))
        return (mean - centre) / deviation

    def decode(self, latents: Float[Array, "c t bins"]) -> Float[Array, "2 frames mels"]:
        centre, deviation = self._statistics(len(latents))
        return jnp.moveaxis(self.decoder(jnp.moveaxis(latents * deviation + centre, 0, -1)[None])[0], -1, 0)

    def _statistics(self, channels: int) -> tuple[Array, Array]:
        return self.latents_mean[...].reshape(channels, 1, -1), self.latents_std[...].reshape(channels, 1, -1)


@functools.cache
def audio_vae_blueprint(config: AudioVaeConfig) -> Blueprint[AudioVae]:
    return Blueprint(lambda: AudioVae(config, nnx.Rngs(0)), {".upsample.": ".upsample.conv."})


class _Encoder(nnx.Module):
    def __init__(self, config: AudioVaeConfig, rngs: nnx.Rngs) -> None:
        widths = [config.base_channels * multiple for multiple in (1, *config.ch_mult)]
        self.conv_in = _CausalConv(STEREO, widths[0], rngs)
        self.down = nnx.List()
        for level, width in enumerate(widths[1:]):
            halve = _CausalConv(width, width, rngs, stride=2) if level < len(config.ch_mult) - 1 else None
            self.down.append(_Level(widths[level], width, config.num_res_blocks, rngs, down=halve))
        self.mid = _Middle(widths[-1], rngs)
        self.conv_out = _CausalConv(widths[-1], 2 * config.latent_channels, rngs)

    def __call__(self, x: Spectrum) -> Spectrum:
        for layer in (self.conv_in, *self.down, self.mid):
            x = layer(x)
        return self.conv_out(activate(x, _EPS))


class _Decoder(nnx.Module):
    def __init__(self, config: AudioVaeConfig, rngs: nnx.Rngs) -> None:
        widths = [config.base_channels * multiple for multiple in (*config.ch_mult, config.ch_mult[-1])]
        self.conv_in = _CausalConv(config.latent_channels, widths[-1], rngs)
        self.mid = _Middle(widths[-1], rngs)
        self.up = nnx.List()
        for level, width in enumerate(widths[:-1]):
            double = _CausalConv(width, width, rngs) if level else None
            self.up.append(_Level(widths[level + 1], width, config.num_res_blocks + 1, rngs, up=double))
        self.conv_out = _CausalConv(widths[0], STEREO, rngs)

    def __call__(self, x: Spectrum) -> Spectrum:
        for layer in (self.conv_in, self.mid, *reversed(self.up)):
            x = layer(x)
        return self.conv_out(activate(x, _EPS))


class _CausalConv(nnx.Module):
    def __init__(self, fan_in: int, fan_out: int, rngs: nnx.Rngs, *, size: int = 3, stride: int = 1) -> None:
        self.conv = Conv(fan_in, fan_out, (size, size), rngs)
        self.stride = stride

    def __call__(self, x: Spectrum) -> Spectrum:
        kernel = self.conv.kernel(x)
        margin = len(kernel) // 2
        padding = (2 * margin, 0), (margin if self.stride == 1 else 0, margin)
        layout = ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(
            x, kernel, (self.stride,) * 2, padding, dimension_numbers=layout, precision=precision_for(x)
        )
        return self.conv.add_bias(y)


class _ResidualBlock(nnx.Module):
    def __init__(self, fan_in: int, fan_out: int, rngs: nnx.Rngs) -> None:
        self.conv1, self.conv2 = _CausalConv(fan_in, fan_out, rngs), _CausalConv(fan_out, fan_out, rngs)
        self.nin_shortcut = _CausalConv(fan_in, fan_out, rngs, size=1) if fan_in != fan_out else None

    def __call__(self, x: Spectrum) -> Spectrum:
        y = self.conv2(activate(self.conv1(activate(x, _EPS)), _EPS))
        return y + (x if self.nin_shortcut is None else self.nin_shortcut(x))


class _Middle(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.block_1, self.block_2 = _ResidualBlock(width, width, rngs), _ResidualBlock(width, width, rngs)

    def __call__(self, x: Spectrum) -> Spectrum:
        return self.block_2(self.block_1(x))


class _Level(nnx.Module):
    """The residual blocks of one resolution, and the way down or up from it."""

    def __init__(
        self,
        fan_in: int,
        width: int,
        depth: int,
        rngs: nnx.Rngs,
        *,
        down: _CausalConv | None = None,
        up: _CausalConv | None = None,
    ) -> None:
        self.block = nnx.List([_ResidualBlock(width if number else fan_in, width, rngs) for number in range(depth)])
        self.downsample, self.upsample = down, up

    def __call__(self, x: Spectrum) -> Spectrum:
        for block in self.block:
            x = block(x)
        if self.upsample is not None:
            return self.upsample(x.repeat(2, axis=1).repeat(2, axis=2))[:, 1:]  # the first step stays one step
        return x if self.downsample is None else self.downsample(x)
