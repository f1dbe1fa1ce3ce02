"""What shapes the LTX-2 transformer."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from jaxvideo.models.configs import LayerCount, PositiveInt


class StreamSize(NamedTuple):
    channels: int
    heads: int
    head_dim: int

    @property
    def width(self) -> int:
        return self.heads * self.head_dim


@dataclass(frozen=True)
class TransformerConfig:
    """Fields of diffusers' `transformer/config.json`, with the values of LTX-2.0.

    Options that add or drop tensors and are not listed here are refused when the weights are checked.
    """

    num_layers: LayerCount = 48
    in_channels: PositiveInt = 128
    num_attention_heads: PositiveInt = 32
    attention_head_dim: PositiveInt = 128
    audio_in_channels: PositiveInt = 128
    audio_num_attention_heads: PositiveInt = 32
    audio_attention_head_dim: PositiveInt = 64
    caption_channels: PositiveInt = 3840
    use_prompt_embeddings: bool = True
    """Whether the text is projected here, and not by the connectors."""
    gated_attn: bool = False
    cross_attn_mod: bool = False
    """Whether the timestep modulates attention to the text too."""
    norm_eps: float = 1e-6
    timestep_scale_multiplier: float = 1000
    cross_attn_timestep_scale_multiplier: float = 1000

    rope_theta: float = 10000.0
    vae_scale_factors: tuple[PositiveInt, PositiveInt, PositiveInt] = (8, 32, 32)
    causal_offset: int = 1
    pos_embed_max_pos: PositiveInt = 20
    base_height: PositiveInt = 2048
    base_width: PositiveInt = 2048
    audio_pos_embed_max_pos: PositiveInt = 20
    audio_scale_factor: PositiveInt = 4
    audio_sampling_rate: PositiveInt = 16000
    audio_hop_length: PositiveInt = 160

    rope_type: Literal["split"] = "split"
    rope_double_precision: Literal[True] = True
    activation_fn: Literal["gelu-approximate"] = "gelu-approximate"
    patch_size: Literal[1] = 1
    patch_size_t: Literal[1] = 1
    audio_patch_size_t: Literal[1] = 1

    @property
    def video(self) -> StreamSize:
        return StreamSize(self.in_channels, self.num_attention_heads, self.attention_head_dim)

    @property
    def audio(self) -> StreamSize:
        return StreamSize(self.audio_in_channels, self.audio_num_attention_heads, self.audio_attention_head_dim)

    @property
    def modulations(self) -> int:
        """A shift, a scale and a gain for self-attention, the feed-forward layer and perhaps attention to the text."""
        return 9 if self.cross_attn_mod else 6

    def text_width(self, stream: StreamSize) -> int:
        return self.caption_channels if self.use_prompt_embeddings else stream.width
