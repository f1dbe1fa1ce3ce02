"""The configuration of LTX-2's vocoder, in diffusers' spelling or in Lightricks'."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from jaxvideo.errors import InputError
from jaxvideo.models.configs import PositiveInt, parse_config

_FILE = "vocoder/config.json"
_LIGHTRICKS_KEYS = {
    "upsample_initial_channel": "hidden_channels",
    "upsample_rates": "upsample_factors",
    "resblock_kernel_sizes": "resnet_kernel_sizes",
    "resblock_dilation_sizes": "resnet_dilations",
    "use_bias_at_final": "final_bias",
    "n_fft": "filter_length",
    "win_size": "window_length",
    "num_mels": "num_mel_channels",
}


@dataclass(frozen=True)
class GeneratorConfig:
    """A network from spectrograms to samples, under diffusers' key names. The defaults are LTX-2.0's."""

    hidden_channels: PositiveInt = 1024
    upsample_kernel_sizes: tuple[PositiveInt, ...] = (16, 15, 8, 4, 4)
    upsample_factors: tuple[PositiveInt, ...] = (6, 5, 2, 2, 2)
    resnet_kernel_sizes: tuple[PositiveInt, ...] = (3, 7, 11)
    resnet_dilations: tuple[tuple[PositiveInt, ...], ...] = ((1, 3, 5),) * 3
    act_fn: Literal["leaky_relu", "snakebeta"] = "leaky_relu"
    leaky_relu_negative_slope: float = 0.1
    antialias_ratio: Literal[2] = 2
    antialias_kernel_size: Literal[12] = 12
    final_act_fn: Literal["tanh", "clamp"] | None = "tanh"
    final_bias: bool = True


@dataclass(frozen=True)
class VocoderConfig:
    generator: GeneratorConfig
    extension: GeneratorConfig | None = None
    """LTX-2.3 adds the high frequencies with a second network, which hears the first one's result."""
    output_sampling_rate: PositiveInt = 24000
    input_sampling_rate: PositiveInt = 16000
    """This and the rest describe what the extension hears."""
    filter_length: PositiveInt = 512
    window_length: PositiveInt = 512
    hop_length: PositiveInt = 80
    num_mel_channels: PositiveInt = 64

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "VocoderConfig":
        if "vocoder" in stored and "bwe" not in stored:
            stored = stored["vocoder"]
        if "bwe" in stored:
            extension = _from_lightricks(stored["bwe"])
            parts = extension | {"generator": _from_lightricks(stored.get("vocoder", {})), "extension": extension}
        elif "bwe_hidden_channels" in stored:
            extension = {key.removeprefix("bwe_"): value for key, value in stored.items() if key.startswith("bwe_")}
            parts = dict(stored) | {"generator": stored, "extension": extension}
        else:
            parts = dict(stored) | {"generator": _from_lightricks(stored) if "upsample_rates" in stored else stored}
        config = parse_config(cls, parts, _FILE)
        if config.extension and math.prod(config.extension.upsample_factors) != config.hop_length * config.ratio:
            raise InputError(f"{_FILE}: the extension's upsampling does not match hop_length and the sampling rates.")
        return config

    @property
    def ratio(self) -> int:
        """How many samples the extension makes of each that it hears."""
        return self.output_sampling_rate // self.input_sampling_rate


def _from_lightricks(stored: Mapping[str, Any]) -> dict[str, Any]:
    final = "tanh" if stored.get("use_tanh_at_final", True) else "clamp"
    return {_LIGHTRICKS_KEYS.get(key, key): value for key, value in stored.items()} | {
        "act_fn": stored.get("activation") if stored.get("resblock") == "AMP1" else "leaky_relu",
        "final_act_fn": final if stored.get("apply_final_activation", True) else None,
    }
