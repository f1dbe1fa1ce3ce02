"""The Wan diffusion transformer."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxvideo.attention import Cache, Pattern, View, block_attention, cross_attention, self_attention
from jaxvideo.models.configs import LayerCount, PositiveInt
from jaxvideo.models.family import Remat
from jaxvideo.models.layers import MLP, LayerNorm, Linear, RMSNorm, gelu, standardise
from jaxvideo.models.matrices import precision_for
from jaxvideo.models.stack import gathered, run_stack
from jaxvideo.models.timesteps import embed_timesteps
from jaxvideo.models.wan.rope import Rotation
from jaxvideo.sharding import ROWS, constrain

TEXT_LENGTH = 512
"""Wan attends to this many text rows, with no mask: the zero rows after the prompt are real keys."""


@dataclass(frozen=True)
class TransformerConfig:
    """The fields of `transformer/config.json` that shape the network, with diffusers' defaults (Wan 14B)."""

    num_attention_heads: PositiveInt = 40
    attention_head_dim: PositiveInt = 128
    num_layers: LayerCount = 40
    ffn_dim: PositiveInt = 13824
    in_channels: PositiveInt = 16
    out_channels: PositiveInt = 16
    text_dim: PositiveInt = 4096
    freq_dim: PositiveInt = 256
    patch_size: tuple[PositiveInt, PositiveInt, PositiveInt] = (1, 2, 2)
    cross_attn_norm: bool = True
    eps: float = 1e-6

    @property
    def width(self) -> int:
        return self.num_attention_heads * self.attention_head_dim


@dataclass(frozen=True)
class PassInputs:
    """What every block of one pass reads."""

    pattern: Pattern
    rotation: Rotation
    modulation: Float[Array, "b t_or_1 6 width"]
    text: Float[Array, "b rows width"]
    last_text_repeats: int
    view: View | None


class Attention(nnx.Module):
    def __init__(self, config: TransformerConfig, rngs: nnx.Rngs) -> None:
        self.to_q, self.to_k, self.to_v, self.to_out = (Linear(config.width, config.width, rngs) for _ in range(4))
        self.norm_q, self.norm_k = (RMSNorm(config.width, config.eps) for _ in range(2))
        self.heads = config.num_attention_heads

    def project(self, x: Array, context: Array) -> tuple[Array, Array, Array]:
        q, k, v = self.norm_q(self.to_q(x)), self.norm_k(self.to_k(context)), self.to_v(context)
        return self.split_heads(q), self.split_heads(k), self.split_heads(v)

    def split_heads(self, x: Array) -> Array:
        return rearrange(x, "b l (h d) -> b l h d", h=self.heads)

    def output(self, attended: Array) -> Array:
        return self.to_out(rearrange(attended, "b l h d -> b l (h d)"))


class Block(nnx.Module):
    def __init__(self, config: TransformerConfig, gated: bool, rngs: nnx.Rngs) -> None:
        width = config.width
        self.attn1 = Attention(config, rngs)
        self.to_gate_compress = Linear(width, width, rngs) if gated else None
        self.norm2 = LayerNorm(width, config.eps) if config.cross_attn_norm else None
        self.attn2 = Attention(config, rngs)
        self.ffn = MLP((width, config.ffn_dim, width), gelu, rngs)
        self.scale_shift_table = nnx.Param(rngs.normal((1, 6, width)) * width**-0.5)
        self.eps = config.eps

    def __call__(
        self, x: Float[Array, "b l width"], inputs: PassInputs, past: Cache | None
    ) -> tuple[Array, Cache | None]:
        modulation = jnp.unstack(inputs.modulation + self.scale_shift_table[...], axis=2)
        shift, scale, gain, ffn_shift, ffn_scale, ffn_gain = map(inputs.pattern.per_token, modulation)

        h = modulate(x, shift, scale, self.eps)
        q, k, v = self.attn1.project(h, h)
        gate = None if self.to_gate_compress is None else self.attn1.split_heads(self.to_gate_compress(h))
        if past is None or inputs.view is None:
            attended, fresh = self_attention(inputs.pattern, inputs.rotation(q), inputs.rotation(k), v, gate), None
        else:
            attended, fresh = block_attention(q, k, v, past, inputs.view, inputs.rotation)
        x = (x + self.attn1.output(attended) * gain).astype(x.dtype)

        q, k, v = self.attn2.project(x if self.norm2 is None else self.norm2(x), inputs.text)
        x = x + self.attn2.output(cross_attention(q, k, v, last_key_repeats=inputs.last_text_repeats))

        return (x + self.ffn(modulate(x, ffn_shift, ffn_scale, self.eps)) * ffn_gain).astype(x.dtype), fresh


class PatchEmbedding(nnx.Module):
    """A convolution whose stride is its size, done as a reshape and a matrix product."""

    def __init__(self, config: TransformerConfig, rngs: nnx.Rngs) -> None:
        shape = (config.width, config.in_channels, *config.patch_size)
        self.weight = nnx.Param(rngs.normal(shape) * math.prod(shape[1:]) ** -0.5)
        self.bias = nnx.Param(jnp.zeros(config.width))

    def __call__(self, patches: Float[Array, "b l patch"]) -> Float[Array, "b l width"]:
        weight = rearrange(self.weight[...], "width c pt ph pw -> (c pt ph pw) width").astype(patches.dtype)
        return jnp.matmul(patches, weight, precision=precision_for(patches)) + self.bias[...].astype(patches.dtype)


class ConditionEmbedder(nnx.Module):
    def __init__(self, config: TransformerConfig, rngs: nnx.Rngs) -> None:
        width = config.width
        self.time_embedder = MLP((config.freq_dim, width, width), jax.nn.silu, rngs)
        self.time_proj = Linear(width, 6 * width, rngs)
        self.text_embedder = MLP((config.text_dim, width, width), gelu, rngs)

    def time(self, timesteps: Float[Array, "b t"]) -> tuple[Float[Array, "b t width"], Float[Array, "b t 6 width"]]:
        return embed_timesteps(timesteps, self.time_embedder, self.time_proj)

    def text(self, rows: Float[Array, "b rows text_dim"]) -> tuple[Array, int]:
        """The embedded rows, and how many identical rows the last stands for: the zero padding is kept once."""
        padding = TEXT_LENGTH - rows.shape[1]
        rows = jnp.pad(rows, ((0, 0), (0, min(padding, 1)), (0, 0)))
        return constrain(gathered(self.text_embedder, rows.dtype)(rows), ROWS), max(padding, 1)


class WanTransformer(nnx.Module):
    def __init__(self, config: TransformerConfig, gated: bool, key: Array) -> None:
        own_key, blocks_key = jax.random.split(key)
        rngs = nnx.Rngs(own_key)
        self.config = config
        self.patch_embedding = PatchEmbedding(config, rngs)
        self.condition_embedder = ConditionEmbedder(config, rngs)
        block_keys = jax.random.split(blocks_key, config.num_layers)
        self.blocks = jax.vmap(lambda key: Block(config, gated, nnx.Rngs(key)))(block_keys)
        self.scale_shift_table = nnx.Param(rngs.normal((1, 2, config.width)) * config.width**-0.5)
        self.proj_out = Linear(config.width, config.out_channels * math.prod(config.patch_size), rngs)

    def __call__(
        self,
        latents: Float[Array, "b c t h w"],
        timesteps: Float[Array, "b t_or_1"],
        text: Float[Array, "b rows text_dim"],
        *,
        pattern: Pattern,
        dtype: DTypeLike,
        remat: Remat,
        first_frames: Float[Array, "b c t h w"] | None = None,
        cache: Cache | None = None,
        view: View | None = None,
    ) -> tuple[Float[Array, "b c t h w"], Cache | None]:
        """The velocity. With a cache, the latents are one block of a clip, whose keys and values come back too."""
        if first_frames is not None:
            batch, channels, *size = latents.shape
            is_given = jnp.zeros((batch, self.config.in_channels - 2 * channels, *size)).at[:, :, 0].set(1)
            latents = jnp.concatenate([latents, is_given, first_frames], axis=1)
        sizes = dict(zip(("t", "h", "w", "pt", "ph", "pw"), pattern.grid + self.config.patch_size, strict=True))
        patches = rearrange(latents.astype(dtype), "b c (t pt) (h ph) (w pw) -> b (t h w) (c pt ph pw)", **sizes)
        x = self.patch_embedding(pattern.arrange(patches))

        time, modulation = self.condition_embedder.time(timesteps)
        if view is None:
            rotation = Rotation.of(pattern, self.config.attention_head_dim)
        else:
            positions = jnp.concatenate([pattern.frame_positions, view.offsets])
            rotation = Rotation.at(positions, pattern.grid[1:], self.config.attention_head_dim)
        embedded = self.condition_embedder.text(text.astype(dtype))
        inputs = PassInputs(pattern, rotation, modulation, *embedded, view)
        x, fresh = run_stack(self.blocks, lambda block, x, past: block(x, inputs, past), x, remat, cache)

        shift, scale = map(pattern.per_token, jnp.unstack(time[:, :, None] + self.scale_shift_table[...], axis=2))
        patches = pattern.restore(self.proj_out(modulate(x, shift, scale, self.config.eps))).astype(jnp.float32)
        return rearrange(patches, "b (t h w) (pt ph pw c) -> b c (t pt) (h ph) (w pw)", **sizes), fresh


def modulate(x: Array, shift: Array, scale: Array, eps: float) -> Array:
    return (standardise(x, eps) * (1 + scale) + shift).astype(x.dtype)
