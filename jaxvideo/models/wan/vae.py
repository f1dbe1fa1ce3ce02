"""The VAEs of Wan 2.1 and 2.2: the configuration and the two networks, as pure batched functions of their weights."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
from einops import rearrange
from flax import nnx

from jaxvideo.errors import InputError
from jaxvideo.models.blueprint import Blueprint
from jaxvideo.models.configs import PositiveFloat, PositiveInt, parse_config
from jaxvideo.models.convolutions import Conv, Video
from jaxvideo.models.wan.vae_layers import (
    CausalConv,
    ChannelNorm,
    Downsample,
    History,
    MidBlock,
    ResidualBlock,
    Upsample,
    average_down,
    repeat_up,
)

_RGB = 3
_RENAMES = {".resample.": ".resample.1."}


@dataclass(frozen=True)
class VaeConfig:
    """`vae/config.json`, under its own key names. The defaults are Wan 2.1's."""

    base_dim: PositiveInt = 96
    decoder_base_dim: PositiveInt | None = None
    z_dim: PositiveInt = 16
    dim_mult: tuple[PositiveInt, ...] = (1, 2, 4, 4)
    num_res_blocks: PositiveInt = 2
    temperal_downsample: tuple[bool, ...] = (False, True, True)
    is_residual: bool = False
    """Wan 2.2 adds a shortcut past each resolution."""
    patch_size: PositiveInt | None = None
    latents_mean: tuple[float, ...] = (
        -0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508,
        0.4134, -0.0715, 0.5517, -0.3632, -0.1922, -0.9497, 0.2503, -0.2921,
    )  # fmt: skip
    latents_std: tuple[PositiveFloat, ...] = (
        2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743,
        3.2687, 2.1526, 2.8652, 1.5579, 1.6382, 1.1253, 2.8251, 1.9160,
    )  # fmt: skip

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "VaeConfig":
        config = parse_config(cls, stored, "vae/config.json")
        channels = config.pixel_channels
        for key, supported in {"in_channels": channels, "out_channels": channels, "attn_scales": []}.items():
            if stored.get(key, supported) != supported:
                raise InputError(f"vae/config.json sets {key} to {stored[key]}, and only {supported} is supported.")
        lengths = {
            "latents_mean": config.z_dim,
            "latents_std": config.z_dim,
            "temperal_downsample": len(config.dim_mult) - 1,
        }
        for key, length in lengths.items():
            if len(getattr(config, key)) != length:
                raise InputError(f"vae/config.json needs {length} values in {key}, to match z_dim and dim_mult.")
        return config

    @property
    def frame_stride(self) -> int:
        return 2 ** sum(self.temperal_downsample)

    @property
    def pixel_stride(self) -> int:
        return self.patch * 2 ** len(self.temperal_downsample)

    @property
    def patch(self) -> int:
        """Squares of this many pixels a side are folded into channels before the first layer."""
        return self.patch_size or 1

    @property
    def pixel_channels(self) -> int:
        return _RGB * self.patch**2


class Encoder(nnx.Module):
    """Pixels in [-1, 1] to the posterior's mean.

    A chunk has a multiple of `frame_stride` frames, and one more if it starts the clip.
    """

    def __init__(self, config: VaeConfig, rngs: nnx.Rngs) -> None:
        self.encoder = _DownPath(config, rngs)
        self.quant_conv = Conv(2 * config.z_dim, 2 * config.z_dim, (1, 1, 1), rngs)
        self.patch = config.patch

    def __call__(self, pixels: Video, history: History) -> Video:
        pixels = rearrange(pixels, "b t (h dh) (w dw) c -> b t h w (c dw dh)", dh=self.patch, dw=self.patch)
        mean_and_log_variance = self.quant_conv.pointwise(self.encoder(pixels, history))
        return mean_and_log_variance[..., : mean_and_log_variance.shape[-1] // 2]


class Decoder(nnx.Module):
    """Any number of latent frames to pixels, which are not yet clipped to [-1, 1]."""

    def __init__(self, config: VaeConfig, rngs: nnx.Rngs) -> None:
        self.post_quant_conv = Conv(config.z_dim, config.z_dim, (1, 1, 1), rngs)
        self.decoder = _UpPath(config, rngs)
        self.patch = config.patch

    def __call__(self, latents: Video, history: History) -> Video:
        patches = self.decoder(self.post_quant_conv.pointwise(latents), history)
        return rearrange(patches, "b t h w (c dw dh) -> b t (h dh) (w dw) c", dh=self.patch, dw=self.patch)


@functools.cache
def encoder_blueprint(config: VaeConfig) -> Blueprint[Encoder]:
    return Blueprint(lambda: Encoder(config, nnx.Rngs(0)), _RENAMES)


@functools.cache
def decoder_blueprint(config: VaeConfig) -> Blueprint[Decoder]:
    return Blueprint(lambda: Decoder(config, nnx.Rngs(0)), _RENAMES)


class _DownPath(nnx.Module):
    def __init__(self, config: VaeConfig, rngs: nnx.Rngs) -> None:
        widths = [config.base_dim * multiple for multiple in (1, *config.dim_mult)]
        blocks: list[_ShortcutDownBlock | ResidualBlock | Downsample] = []
        for (fan_in, width), in_time in itertools.zip_longest(itertools.pairwise(widths), config.temperal_downsample):
            resnets = _residual_blocks(fan_in, width, config.num_res_blocks, rngs)
            downsampler = None if in_time is None else Downsample(width, in_time, rngs)
            if config.is_residual:
                blocks.append(_ShortcutDownBlock(resnets, downsampler))
            else:
                blocks += resnets if downsampler is None else [*resnets, downsampler]
        self.conv_in = CausalConv(config.pixel_channels, widths[0], rngs)
        self.down_blocks = nnx.List(blocks)
        self.mid_block = MidBlock(widths[-1], rngs)
        self.norm_out = ChannelNorm(widths[-1])
        self.conv_out = CausalConv(widths[-1], 2 * config.z_dim, rngs)

    def __call__(self, x: Video, history: History) -> Video:
        for layer in (self.conv_in, *self.down_blocks, self.mid_block):
            x = layer(x, history)
        return self.conv_out(jax.nn.silu(self.norm_out(x)), history)


class _UpPath(nnx.Module):
    def __init__(self, config: VaeConfig, rngs: nnx.Rngs) -> None:
        widths = [(config.decoder_base_dim or config.base_dim) * multiple for multiple in reversed(config.dim_mult)]
        narrowing = 1 if config.is_residual else 2  # Wan 2.1 halves the channels as it upsamples
        fan_ins = [widths[0], *(width // narrowing for width in widths[:-1])]
        blocks: list[_UpBlock | _ShortcutUpBlock] = []
        for fan_in, width, in_time in zip(fan_ins, widths, (*reversed(config.temperal_downsample), None), strict=True):
            resnets = _residual_blocks(fan_in, width, config.num_res_blocks + 1, rngs)
            upsampler = None if in_time is None else Upsample(width, width // narrowing, in_time, rngs)
            blocks.append((_ShortcutUpBlock if config.is_residual else _UpBlock)(resnets, upsampler))
        self.conv_in = CausalConv(config.z_dim, widths[0], rngs)
        self.mid_block = MidBlock(widths[0], rngs)
        self.up_blocks = nnx.List(blocks)
        self.norm_out = ChannelNorm(widths[-1])
        self.conv_out = CausalConv(widths[-1], config.pixel_channels, rngs)

    def __call__(self, x: Video, history: History) -> Video:
        for layer in (self.conv_in, self.mid_block, *self.up_blocks):
            x = layer(x, history)
        return self.conv_out(jax.nn.silu(self.norm_out(x)), history)


class _UpBlock(nnx.Module):
    """One resolution of the decoder. The last does not upsample."""

    def __init__(self, resnets: list[ResidualBlock], upsampler: Upsample | None) -> None:
        self.resnets = nnx.List(resnets)
        self.upsamplers = nnx.List([] if upsampler is None else [upsampler])

    def __call__(self, x: Video, history: History) -> Video:
        for layer in (*self.resnets, *self.upsamplers):
            x = layer(x, history)
        return x


class _ShortcutDownBlock(nnx.Module):
    def __init__(self, resnets: list[ResidualBlock], downsampler: Downsample | None) -> None:
        self.resnets = nnx.List(resnets)
        self.downsampler = downsampler

    def __call__(self, x: Video, history: History) -> Video:
        y = functools.reduce(lambda y, resnet: resnet(y, history), self.resnets, x)
        if self.downsampler is None:
            return y + average_down(x, y.shape[-1], in_time=False, in_space=False)
        in_time = self.downsampler.time_conv is not None
        return self.downsampler(y, history) + average_down(x, y.shape[-1], in_time, in_space=True)


class _ShortcutUpBlock(nnx.Module):
    def __init__(self, resnets: list[ResidualBlock], upsampler: Upsample | None) -> None:
        self.resnets = nnx.List(resnets)
        self.upsampler = upsampler

    def __call__(self, x: Video, history: History) -> Video:
        y = functools.reduce(lambda y, resnet: resnet(y, history), self.resnets, x)
        if self.upsampler is None:
            return y
        return self.upsampler(y, history) + repeat_up(x, y.shape[-1], self.upsampler.time_conv is not None, history)


def _residual_blocks(fan_in: int, width: int, count: int, rngs: nnx.Rngs) -> list[ResidualBlock]:
    return [ResidualBlock(width if number else fan_in, width, rngs) for number in range(count)]
