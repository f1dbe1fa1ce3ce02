"""The configuration of the connectors between Gemma and LTX-2's transformer, in diffusers' spelling or FastVideo's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from jaxvideo.models.configs import PositiveFloat, PositiveInt, parse_config
from jaxvideo.models.folder import ModelFolder

_SIZES = ("num_attention_heads", "attention_head_dim", "num_layers", "num_learnable_registers")


@dataclass(frozen=True)
class ConnectorConfig:
    """The small transformer that prepares one stream's text."""

    rope_type: Literal["split"]
    num_attention_heads: PositiveInt = 30
    attention_head_dim: PositiveInt = 128
    num_layers: PositiveInt = 2
    num_learnable_registers: PositiveInt = 128
    gated_attn: bool = False
    rope_base_seq_len: PositiveInt = 4096
    rope_theta: PositiveFloat = 10000.0
    rope_double_precision: Literal[True] = True

    @property
    def width(self) -> int:
        return self.num_attention_heads * self.attention_head_dim


@dataclass(frozen=True)
class ConnectorsConfig:
    video: ConnectorConfig
    audio: ConnectorConfig
    component: str
    """The folder of their weights. FastVideo's is `text_encoder`, with Gemma in a folder inside it."""
    per_modality_projections: bool = False
    """LTX-2.3 projects Gemma's states for each stream, and normalises them token by token."""
    proj_bias: bool = False

    @classmethod
    def of(cls, folder: ModelFolder) -> "ConnectorsConfig":
        is_diffusers = (folder.path / "connectors").is_dir() or "connectors" in folder.config("model_index.json")
        component = "connectors" if is_diffusers else "text_encoder"
        stored = folder.config(file := f"{component}/config.json")
        translated = _from_diffusers(stored) if is_diffusers else _from_fastvideo(stored)
        return parse_config(cls, translated | {"component": component}, file)

    @property
    def streams(self) -> dict[str, ConnectorConfig]:
        return {"video": self.video, "audio": self.audio}

    @property
    def projections(self) -> dict[str, int]:
        """The name and the width of each projection of Gemma's states."""
        if self.per_modality_projections:
            return {f"{name}_text_proj_in": stream.width for name, stream in self.streams.items()}
        return {"text_proj_in": self.video.width}


def _from_diffusers(stored: Mapping[str, Any]) -> dict[str, Any]:
    def stream(name: str) -> dict[str, Any]:
        prefixes = (f"{name}_connector_", f"{name}_", "connector_", "")
        return {key.removeprefix(prefix): value for prefix in prefixes for key, value in stored.items()}

    return dict(stored) | {"video": stream("video"), "audio": stream("audio")}


def _from_fastvideo(stored: Mapping[str, Any]) -> dict[str, Any]:
    video = {size: stored.get(f"connector_{size}") for size in _SIZES} | {
        "rope_type": stored.get("connector_rope_type"),
        "gated_attn": stored.get("connector_apply_gated_attention", False),
        "rope_base_seq_len": (stored.get("connector_positional_embedding_max_pos") or [4096])[0],
        "rope_theta": stored.get("connector_positional_embedding_theta", 10000.0),
        "rope_double_precision": stored.get("connector_double_precision_rope", True),
    }
    audio = video | {size: own for size in _SIZES if (own := stored.get(f"audio_connector_{size}"))}
    separate = stored.get("caption_proj_before_connector", False)
    return {"video": video, "audio": audio, "per_modality_projections": separate, "proj_bias": separate}
