"""The configuration of LTX-2's video VAE, in diffusers' spelling or in Lightricks'."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from jaxvideo.errors import InputError
from jaxvideo.models.configs import PositiveFloat, PositiveInt, parse_config

Resampling = Literal["spatial", "temporal", "spatiotemporal"]
Padding = Literal["zeros", "reflect"]

STRIDES = {"spatial": (1, 2), "temporal": (2, 1), "spatiotemporal": (2, 2)}
"""In time and in space."""
_FILE = "vae/config.json"
_BLOCKS = {"compress_space": "spatial", "compress_time": "temporal", "compress_all": "spatiotemporal"}


@dataclass(frozen=True)
class VaeConfig:
    """`vae/config.json`, under diffusers' key names and with its defaults.

    The decoder's lists run from pixels to latents, except for `upsample_type`.
    """

    latent_channels: PositiveInt = 128
    patch_size: PositiveInt = 4
    scaling_factor: PositiveFloat = 1.0
    block_out_channels: tuple[PositiveInt, ...] = (256, 512, 1024, 2048)
    layers_per_block: tuple[PositiveInt, ...] = (4, 6, 6, 2, 2)
    downsample_type: tuple[Resampling, ...] = ("spatial", "temporal", "spatiotemporal", "spatiotemporal")
    encoder_spatial_padding_mode: Padding = "zeros"
    decoder_block_out_channels: tuple[PositiveInt, ...] = (256, 512, 1024)
    decoder_layers_per_block: tuple[PositiveInt, ...] = (5, 5, 5, 5)
    upsample_type: tuple[Resampling, ...] = ("spatiotemporal",) * 3
    upsample_residual: tuple[bool, ...] | bool = True
    upsample_factor: tuple[PositiveInt, ...] = (2, 2, 2)
    decoder_causal: bool = True
    decoder_spatial_padding_mode: Padding = "reflect"
    encoder_causal: Literal[True] = True
    timestep_conditioning: Literal[False] = False
    patch_size_t: Literal[1] = 1

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "VaeConfig":
        stored = stored.get("vae", stored)
        config = parse_config(cls, _from_lightricks(stored) if "encoder_blocks" in stored else stored, _FILE)
        down, up = len(config.block_out_channels), len(config.decoder_block_out_channels)
        lengths = {"layers_per_block": down + 1, "downsample_type": down}
        lengths |= {"decoder_layers_per_block": up + 1, "upsample_type": up, "upsample_factor": up}
        lengths |= {} if isinstance(config.upsample_residual, bool) else {"upsample_residual": up}
        for key, length in lengths.items():
            if len(getattr(config, key)) != length:
                raise InputError(f"{_FILE} needs {length} values in {key}, to match its widths.")
        return config

    @property
    def frame_stride(self) -> int:
        return math.prod(STRIDES[kind][0] for kind in self.downsample_type)

    @property
    def pixel_stride(self) -> int:
        return self.patch_size * math.prod(STRIDES[kind][1] for kind in self.downsample_type)


@dataclass(frozen=True)
class _Options:
    num_layers: PositiveInt = 1
    multiplier: PositiveInt | None = None
    residual: bool = False


@dataclass(frozen=True)
class _Lightricks:
    """Each half is a list, from pixels to latents, in which residual blocks and resamplers alternate."""

    encoder_blocks: tuple[tuple[str, _Options], ...]
    decoder_blocks: tuple[tuple[str, _Options], ...]
    latent_channels: PositiveInt = 128
    decoder_base_channels: PositiveInt = 128
    causal_decoder: bool = False
    norm_layer: Literal["pixel_norm"] = "pixel_norm"


def _from_lightricks(stored: Mapping[str, Any]) -> dict[str, Any]:
    config = parse_config(_Lightricks, stored, _FILE)
    down, up = config.encoder_blocks[1::2], config.decoder_blocks[1::2]
    growth, factors = [options.multiplier or 2 for _, options in down], [options.multiplier or 1 for _, options in up]
    translated = dict(stored) | {
        "block_out_channels": _widths(config.latent_channels, growth),
        "layers_per_block": [options.num_layers for _, options in config.encoder_blocks[::2]],
        "downsample_type": [_BLOCKS.get(kind.removesuffix("_res"), kind) for kind, _ in down],
        "decoder_block_out_channels": _widths(config.decoder_base_channels, factors),
        "decoder_layers_per_block": [options.num_layers for _, options in config.decoder_blocks[::2]],
        "upsample_type": [_BLOCKS.get(kind, kind) for kind, _ in reversed(up)],
        "upsample_residual": [options.residual for _, options in up],
        "upsample_factor": factors,
        "decoder_causal": config.causal_decoder,
    }
    if both := stored.get("spatial_padding_mode"):
        translated |= {"encoder_spatial_padding_mode": both, "decoder_spatial_padding_mode": both}
    return translated


def _widths(base: int, factors: list[int]) -> list[int]:
    return [base * math.prod(factors[: level + 1]) for level in range(len(factors))]
