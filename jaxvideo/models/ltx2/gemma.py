"""The language model of Gemma 3, as one layer that callers run as often as the model is deep."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxvideo.errors import InputError
from jaxvideo.models.blueprint import Blueprint
from jaxvideo.models.configs import PositiveFloat, PositiveInt, parse_config
from jaxvideo.models.layers import Linear, unit_rms
from jaxvideo.models.ltx2.rope import Rotation
from jaxvideo.models.matrices import precision_for

EMBEDDING = "embed_tokens.weight"
FINAL_NORM = "norm.weight"

Hidden = Float[Array, "b tokens width"]


@dataclass(frozen=True)
class _Rope:
    rope_type: Literal["default", "linear"] = "default"
    rope_theta: PositiveFloat | None = None
    factor: PositiveFloat = 1.0


@dataclass(frozen=True)
class _Ropes:
    full_attention: _Rope | None = None
    sliding_attention: _Rope | None = None


@dataclass(frozen=True)
class GemmaConfig:
    """The text part of Gemma's `config.json`, under its own key names. Files leave out what equals these defaults."""

    model_type: Literal["gemma3_text"]
    vocab_size: PositiveInt = 262208
    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: PositiveInt = 26
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt = 4
    head_dim: PositiveInt = 256
    query_pre_attn_scalar: PositiveFloat = 256
    rms_norm_eps: float = 1e-6
    sliding_window: PositiveInt = 4096
    sliding_window_pattern: PositiveInt = 6
    layer_types: tuple[Literal["sliding_attention", "full_attention"], ...] | None = None
    rope_parameters: _Ropes | None = None
    """Files from before transformers 5 have the next three instead."""
    rope_theta: PositiveFloat = 1e6
    rope_local_base_freq: PositiveFloat = 1e4
    rope_scaling: _Rope | None = None
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    attn_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] | None = False

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], file: str) -> "GemmaConfig":
        config = parse_config(cls, stored.get("text_config", stored), file)
        if config.layer_types and len(config.layer_types) < config.num_hidden_layers:
            raise InputError(f"{file} needs {config.num_hidden_layers} values in layer_types, one for each layer.")
        return config

    def reach(self, layer: int) -> tuple[np.ndarray, np.int32]:
        """A layer's rotary frequencies, and how many tokens each query sees. As data, all layers compile once."""
        is_full = (layer + 1) % self.sliding_window_pattern == 0
        is_full = self.layer_types[layer] == "full_attention" if self.layer_types else is_full
        ropes = self.rope_parameters or _Ropes(self.rope_scaling)
        rope = (ropes.full_attention if is_full else ropes.sliding_attention) or _Rope()
        theta = rope.rope_theta or (self.rope_theta if is_full else self.rope_local_base_freq)
        frequencies = theta ** -(np.arange(0, self.head_dim, 2) / self.head_dim) / rope.factor
        return frequencies.astype(np.float32), np.int32(np.iinfo(np.int32).max if is_full else self.sliding_window)


class Norm(nnx.Module):
    """Root-mean-square normalisation whose weight is stored less one."""

    def __init__(self, width: int, eps: float) -> None:
        self.weight = nnx.Param(jnp.zeros(width))
        self.eps = eps

    def __call__(self, x: Array) -> Array:
        return (unit_rms(x, self.eps) * (1 + self.weight[...].astype(jnp.float32))).astype(x.dtype)


class Layer(nnx.Module):
    def __init__(self, config: GemmaConfig, rngs: nnx.Rngs) -> None:
        norm = functools.partial(Norm, config.hidden_size, config.rms_norm_eps)
        self.input_layernorm, self.post_attention_layernorm = norm(), norm()
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = norm(), norm()
        self.self_attn = _Attention(config, rngs)
        self.mlp = _GatedMlp(config, rngs)

    def __call__(self, x: Hidden, frequencies: Float[Array, " half"], window: Int[Array, ""]) -> Hidden:
        """Attention is causal and sees only relative positions, so padding may follow a prompt rather than lead it."""
        x += self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), frequencies, window))
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


@functools.cache
def layer_blueprint(config: GemmaConfig) -> Blueprint[Layer]:
    return Blueprint(lambda: Layer(config, nnx.Rngs(0)))


def layer_tensors(config: GemmaConfig, layer: int) -> dict[str, str]:
    """The stored name of each of a layer's weights."""
    return {name: f"layers.{layer}.{name}" for name in layer_blueprint(config).shapes}


def stored_shapes(config: GemmaConfig) -> dict[str, tuple[int, ...]]:
    """Every tensor that the language model reads."""
    shapes: dict[str, tuple[int, ...]] = {
        f"layers.N.{name}": (config.num_hidden_layers, *shape) for name, shape in layer_blueprint(config).shapes.items()
    }
    return {EMBEDDING: (config.vocab_size, config.hidden_size), FINAL_NORM: (config.hidden_size,), **shapes}


class _Attention(nnx.Module):
    def __init__(self, config: GemmaConfig, rngs: nnx.Rngs) -> None:
        width, size = config.hidden_size, config.head_dim
        self.q_proj = Linear(width, config.num_attention_heads * size, rngs, bias=False)
        self.k_proj = Linear(width, config.num_key_value_heads * size, rngs, bias=False)
        self.v_proj = Linear(width, config.num_key_value_heads * size, rngs, bias=False)
        self.o_proj = Linear(config.num_attention_heads * size, width, rngs, bias=False)
        self.q_norm, self.k_norm = Norm(size, config.rms_norm_eps), Norm(size, config.rms_norm_eps)
        self.config = config

    def __call__(self, x: Hidden, frequencies: Array, window: Array) -> Hidden:
        groups, size, positions = self.config.num_key_value_heads, self.config.head_dim, jnp.arange(x.shape[1])
        q, k, v = (to(x).reshape(*x.shape[:2], -1, size) for to in (self.q_proj, self.k_proj, self.v_proj))

        def rotated(heads: Array) -> Array:
            angles = (positions[:, None] * frequencies)[None, :, None]
            return Rotation(*(jnp.repeat(of(angles), heads.shape[2], axis=2) for of in (jnp.cos, jnp.sin)))(heads)

        q, k = rearrange(rotated(self.q_norm(q)), "b l (g h) d -> b l g h d", g=groups), rotated(self.k_norm(k))
        logits = jnp.einsum("bqghd,bkgd->bghqk", q, k, precision=precision_for(x), preferred_element_type=jnp.float32)
        distance = positions[:, None] - positions
        seen = (distance >= 0) & (distance < window)
        shares = jax.nn.softmax(logits * self.config.query_pre_attn_scalar**-0.5, where=seen).astype(x.dtype)
        mixed = jnp.einsum("bghqk,bkgd->bqghd", shares, v, precision=precision_for(x))
        return self.o_proj(rearrange(mixed, "b l g h d -> b l (g h d)"))


class _GatedMlp(nnx.Module):
    def __init__(self, config: GemmaConfig, rngs: nnx.Rngs) -> None:
        self.gate_proj = Linear(config.hidden_size, config.intermediate_size, rngs, bias=False)
        self.up_proj = Linear(config.hidden_size, config.intermediate_size, rngs, bias=False)
        self.down_proj = Linear(config.intermediate_size, config.hidden_size, rngs, bias=False)

    def __call__(self, x: Hidden) -> Hidden:
        gate = jax.nn.gelu(self.gate_proj(x).astype(jnp.float32), approximate=True)
        return self.down_proj((gate * self.up_proj(x)).astype(x.dtype))
