"""The encoder of UMT5 and T5, as one layer that callers run as often as the model is deep."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxvideo.models.blueprint import Blueprint
from jaxvideo.models.configs import PositiveInt, parse_config
from jaxvideo.models.layers import Linear, RMSNorm
from jaxvideo.models.matrices import precision_for

EMBEDDING = "shared.weight"
FINAL_NORM = "encoder.final_layer_norm.weight"

_POSITION_BIAS = "layer.0.SelfAttention.relative_attention_bias.weight"
_RENAMES = {
    "position_bias": _POSITION_BIAS,
    "attention_norm.": "layer.0.layer_norm.",
    "attention.": "layer.0.SelfAttention.",
    "mlp_norm.": "layer.1.layer_norm.",
    "mlp.": "layer.1.DenseReluDense.",
}

Hidden = Float[Array, "b tokens width"]


@dataclass(frozen=True)
class T5Config:
    """`text_encoder/config.json`, under its own key names."""

    model_type: Literal["umt5", "t5"]
    vocab_size: PositiveInt
    d_model: PositiveInt
    d_kv: PositiveInt
    d_ff: PositiveInt
    num_heads: PositiveInt
    num_layers: PositiveInt
    feed_forward_proj: Literal["gated-gelu"]
    relative_attention_num_buckets: PositiveInt = 32
    relative_attention_max_distance: PositiveInt = 128
    layer_norm_epsilon: float = 1e-6

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "T5Config":
        return parse_config(cls, stored, "text_encoder/config.json")


class Layer(nnx.Module):
    def __init__(self, config: T5Config, rngs: nnx.Rngs) -> None:
        self.config = config
        self.position_bias = nnx.Param(jnp.zeros((config.relative_attention_num_buckets, config.num_heads)))
        self.attention_norm = RMSNorm(config.d_model, config.layer_norm_epsilon)
        self.attention = _Attention(config, rngs)
        self.mlp_norm = RMSNorm(config.d_model, config.layer_norm_epsilon)
        self.mlp = _GatedMlp(config, rngs)

    def __call__(self, x: Hidden, lengths: Int[Array, " b"]) -> Hidden:
        """Rows of `x` past their prompt's length are padding, which no other row sees."""
        positions = jnp.arange(x.shape[1])
        by_offset = self.position_bias[...][_offset_buckets(self.config, x.shape[1])].T.astype(jnp.float32)
        bias = by_offset[:, positions - positions[:, None] + x.shape[1] - 1]
        bias = jnp.where(positions < lengths[:, None, None, None], bias, jnp.finfo(jnp.float32).min)
        x += self.attention(self.attention_norm(x), bias)
        return x + self.mlp(self.mlp_norm(x))


@functools.cache
def layer_blueprint(config: T5Config) -> Blueprint[Layer]:
    return Blueprint(lambda: Layer(config, nnx.Rngs(0)), _RENAMES)


def layer_tensors(config: T5Config, layer: int) -> dict[str, str]:
    """The stored name of each of a layer's weights. In T5, all layers share the first one's position bias."""
    names = {name: f"encoder.block.{layer}.{name}" for name in layer_blueprint(config).shapes}
    if config.model_type == "t5":
        names[_POSITION_BIAS] = f"encoder.block.0.{_POSITION_BIAS}"
    return names


def stored_shapes(config: T5Config) -> dict[str, tuple[int, ...]]:
    """Every tensor that the encoder reads."""
    shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (config.vocab_size, config.d_model), FINAL_NORM: (config.d_model,)}
    for layer in range(config.num_layers):
        shapes |= {
            stored: layer_blueprint(config).shapes[name] for name, stored in layer_tensors(config, layer).items()
        }
    return shapes


class _Attention(nnx.Module):
    def __init__(self, config: T5Config, rngs: nnx.Rngs) -> None:
        inner = config.num_heads * config.d_kv
        self.q, self.k, self.v = (Linear(config.d_model, inner, rngs, bias=False) for _ in range(3))
        self.o = Linear(inner, config.d_model, rngs, bias=False)

    def __call__(self, x: Hidden, bias: Float[Array, "b heads tokens tokens"]) -> Hidden:
        q, k, v = (rearrange(to(x), "b l (h d) -> b h l d", h=bias.shape[1]) for to in (self.q, self.k, self.v))
        # T5 does not divide its logits by the root of the head size.
        logits = jnp.einsum("bhqd,bhkd->bhqk", q, k, precision=precision_for(x), preferred_element_type=jnp.float32)
        mixed = jnp.matmul(jax.nn.softmax(logits + bias).astype(x.dtype), v, precision=precision_for(x))
        return self.o(rearrange(mixed, "b h l d -> b l (h d)"))


class _GatedMlp(nnx.Module):
    def __init__(self, config: T5Config, rngs: nnx.Rngs) -> None:
        self.wi_0 = Linear(config.d_model, config.d_ff, rngs, bias=False)
        self.wi_1 = Linear(config.d_model, config.d_ff, rngs, bias=False)
        self.wo = Linear(config.d_ff, config.d_model, rngs, bias=False)

    def __call__(self, x: Hidden) -> Hidden:
        gate = jax.nn.gelu(self.wi_0(x).astype(jnp.float32), approximate=True)
        return self.wo((gate * self.wi_1(x)).astype(x.dtype))


def _offset_buckets(config: T5Config, tokens: int) -> np.ndarray:
    """The bias row for each key-minus-query offset from 1 - tokens up: exact when near, logarithmic when far."""
    offsets = np.arange(1 - tokens, tokens)
    per_side = config.relative_attention_num_buckets // 2
    exact = per_side // 2
    distance = np.abs(offsets)
    growth = np.log2(np.maximum(distance, exact) / exact) / math.log2(config.relative_attention_max_distance / exact)
    far = np.minimum(exact + (growth * (per_side - exact)).astype(int), per_side - 1)
    return np.where(distance < exact, distance, far) + per_side * (offsets > 0)
