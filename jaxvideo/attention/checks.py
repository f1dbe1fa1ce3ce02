"""Measures a kernel on the current device at a call's real shape: its errors against a reference, and its time."""

import functools
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import einops
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxvideo.attention.arrays import contract, repeat_last_token
from jaxvideo.attention.calls import Call, Keys
from jaxvideo.attention.kernels import Selection

Attention = Callable[[Array, Array, Array, Keys], Array]

_PADDING_VALUE = 64.0  # far from any real value, so that one padding key that is let in shows among thousands
_TIMING_SECONDS, _MOST_TIMED_RUNS = 0.2, 20


class Trial(NamedTuple):
    """Each error is the largest one over the largest true value; that of the gradients is the worst of three."""

    failure: str | None = None
    seconds: float = math.inf
    output_error: float | None = None
    gradient_error: float | None = None

    @property
    def detail(self) -> str:
        errors = {"output": self.output_error, "gradient": self.gradient_error}
        return self.failure or ", ".join(f"{name} error {x:.1e}" for name, x in errors.items() if x is not None)


class Inputs(NamedTuple):
    q: Array
    k: Array
    v: Array
    keys: Keys
    d_out: Array
    is_real: Array
    """[B, queries, 1, 1]: the queries that are not padding."""


def tolerance(dtype: DTypeLike) -> float:
    """The largest relative error that rounding explains."""
    return max(4 * float(jnp.finfo(dtype).eps), 1e-4)


def results(attention: Attention, call: Call) -> Callable[[Inputs], tuple[Array, ...]]:
    """A compiled function that gives the output and, if the call has them, the gradients of q, k and v."""

    @jax.jit
    def run(inputs: Inputs) -> tuple[Array, ...]:
        q, k, v, keys, d_out, _ = inputs
        if not call.gradients:
            return (attention(q, k, v, keys),)
        out, pull_back = jax.vjp(lambda q, k, v: attention(q, k, v, keys), q, k, v)
        return out, *pull_back(d_out)

    return run


def compare(found: tuple[Array, ...], wanted: tuple[Array, ...], is_real: Array) -> Trial:
    """Two sets of `results`, for the same inputs."""
    errors = _errors(found, wanted, is_real).tolist()
    trial = Trial(None, math.inf, *errors)
    if all(error <= tolerance(wanted[0].dtype) for error in errors):  # NaN fails
        return trial
    return trial._replace(failure=f"its values are wrong ({trial.detail})")


def measure(attention: Attention, call: Call, wanted: tuple[Array, ...] | None, *, reproducible: bool) -> Trial:
    """Compare with `wanted`, the reference's results on the ragged inputs; then time full tiles."""
    run, trial = results(attention, call), Trial()
    if wanted is not None:
        inputs = random_inputs(call, ragged=True)
        found = run(inputs)
        if (trial := compare(found, wanted, inputs.is_real)).failure:
            return trial
        if reproducible and any(_errors(run(inputs), found, inputs.is_real).tolist()):
            return trial._replace(failure="two runs gave different values, as a race does")
        del found, inputs
    inputs = jax.block_until_ready(random_inputs(call, ragged=False))
    if wanted is None:
        jax.block_until_ready(run(inputs))  # compiles
    times: list[float] = []
    while sum(times) < _TIMING_SECONDS and len(times) < _MOST_TIMED_RUNS:
        began = time.perf_counter()
        jax.block_until_ready(run(inputs))
        times.append(time.perf_counter() - began)
    return trial._replace(seconds=min(times))


@functools.partial(jax.jit, static_argnames="call")
def random_inputs(call: Call, ragged: bool) -> Inputs:
    """With `ragged`, samples, tiles and rows each count a number of keys of their own. Both forms share one program."""
    seeds = iter(jax.random.split(jax.random.key(0), 8))

    def normal(tokens: int) -> Array:
        return jax.random.normal(next(seeds), (call.batch, tokens, call.heads, call.head_size), call.dtype)

    def up_to(most: int, *shape: int, share: float = 0.5) -> Array:
        """Every other count is the most, and the rest are at least this share of it.

        A row with very few keys would have a large output, beside which the others' errors would not show.
        """
        is_short = ragged & (jnp.arange(math.prod(shape)).reshape(shape) % 2 == 0)
        return jnp.where(
            is_short, jax.random.randint(next(seeds), shape, max(1, int(share * most)), max(2, most)), most
        )

    def filled(sizes: Array, slots: int) -> Array:
        return (jnp.arange(slots) < sizes[..., None]).reshape(call.batch, -1, 1, 1)

    keys: Keys = None
    real_queries, real_keys = (jnp.ones((call.batch, tokens, 1, 1), bool) for tokens in (call.queries, call.keys))
    if call.tiles:
        volume, capacity = call.tiles
        rows, key_tiles = (call.batch, call.heads, call.queries // volume), call.keys // volume
        _, indices = jax.lax.top_k(jax.random.uniform(next(seeds), (*rows, key_tiles)), capacity)
        key_sizes, query_sizes = (up_to(volume, call.batch, tiles, share=0) for tiles in (key_tiles, rows[-1]))
        keys = Selection.of(indices, up_to(capacity, *rows), key_sizes, query_sizes)
        real_queries, real_keys = filled(query_sizes, volume), filled(key_sizes, volume)
    elif call.has_key_counts:
        keys = up_to(call.keys, call.batch).astype(jnp.int32)
        real_keys = filled(keys, call.keys)
    v, d_out = jnp.where(real_keys, normal(call.keys), _PADDING_VALUE), normal(call.queries) * real_queries
    return Inputs(normal(call.queries), normal(call.keys), v, keys, d_out, real_queries)


def masked_attention(call: Call, q: Array, k: Array, v: Array, keys: Keys) -> Array:
    """The textbook form in float32, for a call small enough to hold every logit."""
    q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
    k, v = (repeat_last_token(x, call.last_key_repeats) for x in (k, v))
    visible: Array | bool = True
    if isinstance(keys, Selection):
        volume = keys.volume(q)
        picked = (jax.nn.one_hot(keys.indices, keys.key_tiles, dtype=bool) & keys.is_kept[..., None]).any(-2)
        is_real = jnp.arange(volume) < keys.key_sizes[:, None, None, :, None]
        visible = einops.repeat(picked[..., None] & is_real, "b h i j k -> b h (i q) (j k)", q=volume)
    elif keys is not None:
        visible = jnp.arange(k.shape[1]) < keys[:, None, None, None]
    logits = contract("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    return contract("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.where(visible, logits, -jnp.inf)), v).astype(call.dtype)


@jax.jit
def _errors(found: tuple[Array, ...], wanted: tuple[Array, ...], is_real: Array) -> Array:
    def error(a: Array, b: Array, counts: Array | bool) -> Array:
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        # Where one key is all that a query sees, its true gradient is zero, and gives no scale.
        scale = jnp.maximum(jnp.abs(b * counts).max(), 1e-2)
        return jnp.where(jnp.isfinite(a).all(), jnp.abs((a - b) * counts).max() / scale, jnp.nan)

    gradients = [error(a, b, True) for a, b in zip(found[1:], wanted[1:], strict=True)]
    return jnp.stack(
        [error(found[0], wanted[0], is_real), *([functools.reduce(jnp.maximum, gradients)] if gradients else [])]
    )
