"""The sampling loop, from noise and encoded text to latents. Generation and validation both run it."""

from __future__ import annotations

import functools
import math
import operator
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array
from tqdm.auto import tqdm

from jaxvideo import cluster
from jaxvideo.attention import Cache, Pattern, View, kernel_policy
from jaxvideo.diffusion.guidance import JointGuidance, guided_velocity
from jaxvideo.diffusion.noise import HORIZON, snap
from jaxvideo.diffusion.samplers import SolverState, Step, advance
from jaxvideo.diffusion.streams import Latents, Streams
from jaxvideo.models.blueprint import Weights
from jaxvideo.models.family import Family, ImageInput, Network, TextEncoder, seeing
from jaxvideo.sharding import BATCH_AXES

if TYPE_CHECKING:  # these need pydantic, and the benchmarks sample where it is not installed
    from jaxvideo.inference.prompts import Prompt
    from jaxvideo.runs.record import SamplingRecord


def encode_prompts(encoder: TextEncoder, jobs: Sequence[tuple[Prompt, SamplingRecord]]) -> dict[str, np.ndarray]:
    """The embedding of every caption and negative prompt of `jobs`, by its text."""
    texts = sorted({text for prompt, record in jobs for text in _branches(prompt, record)})
    return dict(zip(texts, encoder(texts), strict=True))


def encode_image(family: Family, prompt: Prompt, record: SamplingRecord) -> np.ndarray:
    """The condition of a prompt that has an image. The VAE's encoder is on the device only meanwhile."""
    from jaxvideo.media import read_clip  # it needs PyAV, which sampling from text does not

    assert prompt.image_path is not None
    [frame] = read_clip(prompt.image_path, height=record.height, width=record.width, fps=1, max_frames=1).frames
    return np.asarray(family.encode_first_frame(family.load_autoencoder(np.float32), frame, record.num_frames))


def latent_shapes(family: Family, record: SamplingRecord) -> Any:
    """[C, T, H, W] or, for a model with sound, `Streams` of that and [C, T, bins]."""
    shape = family.geometry.latent_shape(record.num_frames, record.height, record.width)
    return Streams(shape, family.audio.latent_shape(record.num_frames, record.fps)) if family.audio else shape


def denoise(
    family: Family,
    experts: Sequence[Weights],
    record: SamplingRecord,
    prompts: Sequence[Prompt],
    texts: Mapping[str, np.ndarray],
    mesh: Mesh,
    dtype: np.dtype,
    noise: Latents | None = None,
    first_frames: Sequence[np.ndarray] | None = None,
    attention_kernel: str | None = None,
) -> Iterator[Latents]:
    """Stored-form latents for each prompt, made one at a time on each group of devices.

    `noise` replaces that of the seeds. `first_frames` holds what `encode_image` gives for each prompt.
    """
    ways = math.prod(mesh.shape[axis] for axis in BATCH_AXES)
    for start in range(0, len(prompts), ways):
        count = min(ways, len(prompts) - start)
        rows = start + np.arange(ways) % count  # repeats fill the last batch
        images = None if first_frames is None else np.stack([first_frames[row] for row in rows])
        noises = jax.tree.map(lambda stream: np.broadcast_to(stream, (ways, *stream.shape)), noise)
        batch = [prompts[row] for row in rows]
        blocks = Denoising(family, experts, record, batch, texts, mesh, dtype, images, attention_kernel).blocks(noises)
        whole = jax.tree.map(lambda *parts: np.concatenate(parts, axis=2), *blocks)
        yield from (jax.tree.map(operator.itemgetter(row), whole) for row in range(count))


class Denoising:
    """A batch of prompts that the mesh splits evenly. The mesh is never left set across a yield."""

    def __init__(
        self,
        family: Family,
        experts: Sequence[Weights],
        record: SamplingRecord,
        prompts: Sequence[Prompt],
        texts: Mapping[str, np.ndarray],
        mesh: Mesh,
        dtype: np.dtype,
        first_frames: np.ndarray | None = None,
        attention_kernel: str | None = None,
    ) -> None:
        self._family, self._experts, self._record, self._mesh, self._dtype = family, experts, record, mesh, dtype
        self._kernels = functools.partial(kernel_policy, attention_kernel, gradients=False)
        self._shape = latent_shapes(family, record)
        tokens = math.prod(family.geometry.token_grid(Streams.of(self._shape).video))
        self._schedule = record.schedule(family.boundary, tokens)
        self._place = functools.partial(jax.device_put, device=NamedSharding(mesh, PartitionSpec(BATCH_AXES)))
        branches = [[texts[text] for text in _branches(prompt, record)] for prompt in prompts]
        self._text = self._place(_pad_texts(branches, family.text_length))
        self._seeds = self._place(np.array([prompt.seed or 0 for prompt in prompts], np.uint32))
        self._images = self._place(first_frames)

    def blocks(self, noise: Latents | None = None) -> Iterator[Latents]:
        """Stored-form latents [B, C, frames, H, W]: each block of a causal model as it is done, else the whole clip."""
        if (causal := self._record.causal) is None:
            yield self._stored(deque(self.states(noise), maxlen=1)[0])
            return
        network, (channels, length, *size) = self._family.network, self._shape
        blocks, slots = causal.blocks(length), min(causal.local_attn_size, length)
        level = float(snap(np.array(causal.context_noise), self._record.shift)) if causal.context_noise else 0.0
        with jax.set_mesh(self._mesh):
            room = (math.prod(self._text.shape[:2]), channels, slots, *size)
            caches = [_empty_cache(network, room, self._dtype) for _ in range(len(self._experts))]
        uncommitted: dict[int, tuple[Any, ...]] = {}

        def cache_of(expert: int) -> Cache:
            """An expert takes in the last block when its turn comes, so that two experts swap only twice a block."""
            if inputs := uncommitted.pop(expert, None):
                caches[expert] = _commit(network, self._dtype, self._experts[expert], caches[expert], *inputs)
            return caches[expert]

        for index, (frames, view) in enumerate(zip(blocks, causal.visibility.views(blocks, slots), strict=True)):
            draw = index * (len(self._schedule) + 2)  # so that a longer video begins as a shorter one does
            own = None if noise is None else noise[:, :, frames.start : frames.stop]
            sample = deque(self._steps(own, (channels, len(frames), *size), draw, cache_of, view), maxlen=1)[0]
            yield self._stored(sample)
            context = sample, causal.context_noise, level, self._seeds, draw + len(self._schedule) + 1
            uncommitted.update(dict.fromkeys(range(len(caches)), (view, self._text, *context)))

    def states(self, noise: Latents | None = None) -> Iterator[Latents]:
        """The normalised sample of a bidirectional model: at the start, and after each step."""
        return self._steps(noise, self._shape)

    def _steps(
        self,
        noise: Latents | None,
        shape: Any,
        draw: int = 0,
        cache_of: Callable[[int], Cache] | None = None,
        view: View | None = None,
    ) -> Iterator[Latents]:
        family, record, expert = self._family, self._record, 0
        run = functools.partial(sampling_step, family.network, family.image_input, self._dtype)
        pattern = record.pattern(family.geometry.token_grid(Streams.of(shape).video))
        with jax.set_mesh(self._mesh):
            if noise is None:
                noise = _noise(self._seeds, draw, shape)
            elif isinstance(shape, Streams) and not isinstance(noise, Streams):
                noise = _noise(self._seeds, draw, shape)._replace(video=noise)
            state = SolverState.start(self._place(noise))
        yield state.sample
        hidden = cluster.progress_is_hidden()
        for number, step in enumerate(tqdm(self._schedule, "Sampling", leave=False, delay=2, disable=hidden), draw + 1):
            expert, before = int(family.boundary is not None and step.timestep < HORIZON * family.boundary), expert
            guidance, previous = record.guidance_of(expert), state.sample
            if expert != before:
                jax.block_until_ready(previous)  # the expert before may have to leave the device
            with jax.set_mesh(self._mesh), self._kernels():
                text = self._text if guidance > 1 or cache_of else self._text[:, :1]
                inputs = state, step, text, self._images, guidance, self._seeds, number
                past = (cache_of(expert), view) if cache_of else None
                state = run(self._experts[expert], pattern, *inputs, past, record.fps, record.joint_guidance)
            jax.block_until_ready(previous)  # stay one step ahead of the device, so that the bar tells the truth
            yield state.sample

    def _stored(self, sample: Latents) -> Latents:
        return _with_video(jax.tree.map(cluster.to_host, sample), lambda x: np.asarray(self._family.denormalise(x)))


def _with_video(latents: Latents, change: Callable[[Any], Any]) -> Latents:
    return latents._replace(video=change(latents.video)) if isinstance(latents, Streams) else change(latents)


def _branches(prompt: Prompt, record: SamplingRecord) -> list[str]:
    is_guided = max(record.guidance_of(0), record.guidance_of(1)) > 1
    return [prompt.caption, record.negative_prompt] if is_guided else [prompt.caption]


def _pad_texts(branches: list[list[np.ndarray]], limit: int) -> np.ndarray:
    """[samples, branches, rows, width], with rows rounded up to one of a few lengths so that prompts share code."""
    longest = max(len(text) for pair in branches for text in pair)
    rows = next((length for length in (16, 128, 256) if longest <= length < limit), limit)
    return np.array([[np.pad(text, ((0, rows - len(text)), (0, 0))) for text in pair] for pair in branches])


@functools.partial(jax.jit, static_argnames="shape")
def _noise(seeds: Array, number: int, shape: Any) -> Latents:
    def draw(seed: Array) -> Latents:
        key = jax.random.fold_in(jax.random.key(seed), number)
        if isinstance(shape, Streams):
            return Streams(*map(jax.random.normal, jax.random.split(key), shape))
        return jax.random.normal(key, shape)

    return jax.vmap(draw)(seeds)


@functools.partial(jax.jit, static_argnames=("network", "image_input", "dtype", "joint"))
def sampling_step(
    network: Network,
    image_input: ImageInput,
    dtype: np.dtype,
    weights: Weights,
    pattern: Pattern,
    state: SolverState,
    step: Step,
    text: Array,
    images: Array | None,
    guidance: float,
    seeds: Array,
    number: int,
    past: tuple[Cache, View] | None = None,
    fps: float = 1.0,
    joint: JointGuidance | None = None,
) -> SolverState:
    samples, branches = text.shape[:2]
    timesteps = jnp.full((samples, 1), step.timestep)
    denoiser: Any = functools.partial(network.denoiser(weights, pattern, dtype), fps=fps)
    if past is not None:
        denoiser = seeing(network.block_denoiser(weights, dtype), *past)

    def with_given_frame(state: SolverState) -> SolverState:
        if images is None or image_input != "frame":
            return state
        return state._replace(sample=_with_video(state.sample, lambda video: video.at[:, :, :1].set(images)))

    if images is not None and image_input == "frame":
        timesteps = timesteps * (jnp.arange(pattern.grid[0]) > 0)
    elif images is not None:
        denoiser = functools.partial(denoiser, first_frames=jnp.repeat(images, branches, axis=0))
    state = with_given_frame(state)
    if branches == 2 and joint is not None:
        velocity = joint.velocity(denoiser, network.layers, state.sample, timesteps, step.level, text, guidance)
    elif branches == 2:
        velocity = guided_velocity(denoiser, state.sample, timesteps, text, guidance)
    else:
        velocity = denoiser(state.sample, timesteps, text[:, 0])
    fresh = _noise(seeds, number, jax.tree.map(lambda stream: stream.shape[1:], velocity))
    state = with_given_frame(advance(state, step, velocity, fresh))
    return jax.lax.with_sharding_constraint(state, PartitionSpec(BATCH_AXES))


@functools.partial(jax.jit, static_argnames=("network", "shape", "dtype"))
def _empty_cache(network: Network, shape: tuple[int, ...], dtype: np.dtype) -> Cache:
    return network.empty_cache(shape, dtype)


@functools.partial(jax.jit, static_argnames=("network", "dtype"), donate_argnames="cache")
def _commit(
    network: Network,
    dtype: np.dtype,
    weights: Weights,
    cache: Cache,
    view: View,
    text: Array,
    block: Array,
    timestep: float,
    level: float,
    seeds: Array,
    number: int,
) -> Cache:
    """Add a finished block to the cache, once for each branch of guidance."""
    context = jnp.repeat((1 - level) * block + level * _noise(seeds, number, block.shape[1:]), text.shape[1], axis=0)
    inputs = context, jnp.full((len(context), 1), timestep), jax.lax.collapse(text, 0, 2)
    return cache.committed(network.block_denoiser(weights, dtype)(*inputs, cache, view)[1], view)
