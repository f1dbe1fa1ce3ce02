"""The layers of Wan's causal VAE. Activations are channels-last."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from jaxvideo.attention import dense_attention
from jaxvideo.models.convolutions import Conv, Video, convolve_frames, in_strips
from jaxvideo.sharding import constrain


class History:
    """What the causal layers remember from one chunk of a clip to the next, in the order in which they run.

    Without `past`, the chunk starts the clip. Afterwards `kept`, whose shapes do not depend on the chunk's length,
    is the `past` of the next chunk.
    """

    def __init__(self, past: Sequence[Array] | None = None) -> None:
        self._past = past
        self.at_start = past is None
        self.kept: list[Array] = []

    def prepend(self, x: Video, count: int) -> Video:
        """`x` behind the `count` frames that came before it, which are zeros at the start of a clip."""
        if self._past is None:
            before = jnp.zeros((x.shape[0], count, *x.shape[2:]), x.dtype)
        else:
            before = self._past[len(self.kept)]
        joined = in_strips(jnp.concatenate([before, x], axis=1))
        self.kept.append(in_strips(joined[:, -count:]))
        return joined


class CausalConv(Conv):
    """Each output frame sees its own input frame and the two before it."""

    def __init__(self, fan_in: int, fan_out: int, rngs: nnx.Rngs) -> None:
        super().__init__(fan_in, fan_out, (3, 3, 3), rngs)

    def __call__(self, x: Video, history: History) -> Video:
        joined = history.prepend(x, 2)
        if history.at_start and x.shape[1] == 1:  # the two earlier taps would meet only zeros
            return self.add_bias(convolve_frames(x, self.kernel(x)[-1], (1, 1)))
        return self.over_time(joined)


class ChannelNorm(nnx.Module):
    def __init__(self, width: int, spatial_axes: int = 3) -> None:
        self.gamma = nnx.Param(jnp.ones((width, *[1] * spatial_axes)))

    def __call__(self, x: Video) -> Video:
        wide = x.astype(jnp.float32)
        scale = jax.lax.rsqrt(jnp.maximum(jnp.mean(wide * wide, axis=-1, keepdims=True), 1e-24 / x.shape[-1]))
        return (wide * scale * self.gamma[...].ravel()).astype(x.dtype)


class ResidualBlock(nnx.Module):
    def __init__(self, fan_in: int, fan_out: int, rngs: nnx.Rngs) -> None:
        self.norm1 = ChannelNorm(fan_in)
        self.conv1 = CausalConv(fan_in, fan_out, rngs)
        self.norm2 = ChannelNorm(fan_out)
        self.conv2 = CausalConv(fan_out, fan_out, rngs)
        self.conv_shortcut = Conv(fan_in, fan_out, (1, 1, 1), rngs) if fan_in != fan_out else None

    def __call__(self, x: Video, history: History) -> Video:
        y = self.conv1(jax.nn.silu(self.norm1(x)), history)
        y = self.conv2(jax.nn.silu(self.norm2(y)), history)
        return y + (x if self.conv_shortcut is None else self.conv_shortcut.pointwise(x))


class FrameAttention(nnx.Module):
    """One head over all the positions of each frame."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.norm = ChannelNorm(width, spatial_axes=2)
        self.to_qkv = Conv(width, 3 * width, (1, 1), rngs)
        self.proj = Conv(width, width, (1, 1), rngs)

    def __call__(self, x: Video) -> Video:
        whole = constrain(self.to_qkv.pointwise(self.norm(x)), PartitionSpec())
        q, k, v = rearrange(whole, "b t h w (qkv c) -> qkv (b t) (h w) 1 c", qkv=3)
        attended = dense_attention(q, k, v, "xla")  # no other backend takes a head this wide
        return x + self.proj.pointwise(constrain(attended, PartitionSpec()).reshape(x.shape))


class MidBlock(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.resnets = nnx.List([ResidualBlock(width, width, rngs) for _ in range(2)])
        self.attentions = nnx.List([FrameAttention(width, rngs)])

    def __call__(self, x: Video, history: History) -> Video:
        return self.resnets[1](self.attentions[0](self.resnets[0](x, history)), history)


class Downsample(nnx.Module):
    """Halves height and width and, if `in_time`, the frames after a clip's first."""

    def __init__(self, width: int, in_time: bool, rngs: nnx.Rngs) -> None:
        self.resample = Conv(width, width, (3, 3), rngs)
        self.time_conv = Conv(width, width, (3, 1, 1), rngs) if in_time else None

    def __call__(self, x: Video, history: History) -> Video:
        x = self.resample.add_bias(convolve_frames(x, self.resample.kernel(x), (0, 1), stride=2))
        if self.time_conv is None:
            return x
        joined = history.prepend(x, 1)
        if not history.at_start:
            return self.time_conv.over_time(joined, time_stride=2)
        if x.shape[1] == 1:
            return x
        return jnp.concatenate([x[:, :1], self.time_conv.over_time(x, time_stride=2)], axis=1)


class Upsample(nnx.Module):
    """Doubles height and width and, if `in_time`, the frames after a clip's first."""

    def __init__(self, width: int, fan_out: int, in_time: bool, rngs: nnx.Rngs) -> None:
        self.resample = Conv(width, fan_out, (3, 3), rngs)
        self.time_conv = Conv(width, 2 * width, (3, 1, 1), rngs) if in_time else None

    def __call__(self, x: Video, history: History) -> Video:
        if self.time_conv is not None:
            first, rest = jnp.split(x, [int(history.at_start)], axis=1)  # a clip's first frame stays out of history
            joined = history.prepend(rest, 2)
            if rest.shape[1]:
                doubled = rearrange(self.time_conv.over_time(joined), "b t h w (two c) -> b (t two) h w c", two=2)
                x = jnp.concatenate([first, doubled], axis=1)
        return self.resample.add_bias(_convolve_enlarged(x, self.resample.kernel(x)))


def average_down(x: Video, fan_out: int, in_time: bool, in_space: bool) -> Video:
    """The shortcut past a Wan 2.2 encoder stage: neighbours go into channels, and groups of channels are averaged."""
    dt, side = 1 + in_time, 1 + in_space
    x = jnp.pad(x, ((0, 0), (x.shape[1] % dt, 0), (0, 0), (0, 0), (0, 0)))  # a clip's first frame pairs with zeros
    folded = rearrange(x, "b (t dt) (h dh) (w dw) c -> b t h w (c dt dh dw)", dt=dt, dh=side, dw=side)
    return folded.reshape(*folded.shape[:-1], fan_out, -1).mean(-1)


def repeat_up(x: Video, fan_out: int, in_time: bool, history: History) -> Video:
    """The shortcut past a Wan 2.2 decoder stage: channels are repeated and spread over the neighbours."""
    dt = 1 + in_time
    repeated = jnp.repeat(x, fan_out * dt * 4 // x.shape[-1], axis=-1)
    spread = rearrange(repeated, "b t h w (c dt dh dw) -> b (t dt) (h dh) (w dw) c", dt=dt, dh=2, dw=2)
    return spread[:, dt - 1 :] if history.at_start else spread


def _convolve_enlarged(x: Video, kernel: Float[Array, "3 3 i o"]) -> Video:
    """A 3 x 3 convolution of `x` with each pixel repeated 2 x 2, at four ninths of the cost.

    Two of the three taps along an axis fall on copies of one pixel, so even and odd outputs each need two.
    """

    def merge_taps(taps: Array) -> Array:
        before, centre, after = taps
        return jnp.stack([jnp.stack([before, centre + after]), jnp.stack([before + centre, after])])

    merged = merge_taps(rearrange(merge_taps(kernel), "row kh kw i o -> kw row kh i o"))
    y = convolve_frames(x, rearrange(merged, "column kw row kh i o -> kh kw i (row column o)"), (1, 1))
    height, width = x.shape[2:4]
    phases = [
        phase[:, :, number // 2 : number // 2 + height, number % 2 : number % 2 + width]
        for number, phase in enumerate(jnp.split(y, 4, axis=-1))
    ]
    return rearrange(phases, "(row column) b t h w c -> b t (h row) (w column) c", row=2)
