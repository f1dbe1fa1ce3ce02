"""Sampling, streaming and the VAE, as `Pipeline` runs them."""

import contextlib
import dataclasses
import functools
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from benchmarks.attention import backend_of
from benchmarks.sizes import SAMPLING_STEPS, TEXT_TOKENS, TILE, Size
from benchmarks.text import prompt_of, random_encoder
from benchmarks.timing import measure
from jaxvideo.attention import CausalPattern, Pattern, Visibility, dense_pattern, sparse_pattern
from jaxvideo.attention.tiling import Box
from jaxvideo.diffusion import samplers
from jaxvideo.hardware import compute_dtype
from jaxvideo.inference.denoising import Denoising
from jaxvideo.models.geometry import LatentGeometry
from jaxvideo.models.matrices import Quant
from jaxvideo.models.quantisation import round_for_good
from jaxvideo.models.tensors import write_tensors
from jaxvideo.models.wan.autoencoder import WanAutoencoder
from jaxvideo.models.wan.network import WanNetwork
from jaxvideo.models.wan.vae import VaeConfig, decoder_blueprint, encoder_blueprint
from jaxvideo.sharding import make_mesh

_GEOMETRY = LatentGeometry(16, 4, 8, (1, 2, 2))


def sampling(size: Size) -> Iterator[dict[str, Any]]:
    """Guided UniPC steps, from encoded text to latents on the host."""
    denoising = _denoising(size, GUIDED)
    yield measure(lambda: list(denoising.blocks()), size.repeats) | _backend(size, GUIDED)


def few_step(size: Size, quant: Quant | None = None) -> Iterator[dict[str, Any]]:
    """From a prompt to frames on the host, by FastWan's three sparse steps."""
    denoising = _denoising(size, FEW_STEP, quant)
    with random_encoder(size) as encoder, _autoencoder(size.streaming_vae_width, compute_dtype()) as autoencoder:

        def run() -> None:
            encoder([prompt_of(TEXT_TOKENS)])  # it ends on the host, so the steps may start from their own text
            list(autoencoder.decode_stream(block[0] for block in denoising.blocks()))

        yield measure(run, size.repeats) | _backend(size, FEW_STEP)


def streaming(size: Size, quant: Quant | None = None) -> Iterator[dict[str, Any]]:
    """Four causal steps a block, from encoded text to frames on the host."""
    denoising, frames, first_frame = _denoising(size, CAUSAL, quant), size.video[0], []
    with _autoencoder(size.streaming_vae_width, compute_dtype()) as autoencoder:

        def run() -> None:
            began = time.perf_counter()
            pieces = autoencoder.decode_stream(block[0] for block in denoising.blocks())
            made = len(next(pieces))
            first_frame.append(time.perf_counter() - began)
            assert made + sum(map(len, pieces)) == frames

        timing = measure(run, size.repeats) | _backend(size, CAUSAL)
    yield {
        "frames_per_second": frames / timing["seconds"],
        "seconds_to_first_frame": np.median(first_frame[1:]),
    } | timing


def decode(size: Size) -> Iterator[dict[str, Any]]:
    latents = np.random.default_rng(0).standard_normal(_GEOMETRY.latent_shape(*size.vae_clip), np.float32)
    with _autoencoder(VaeConfig.base_dim, compute_dtype()) as autoencoder:
        yield measure(lambda: list(autoencoder.decode(latents)), size.repeats) | {"backend": "xla"}


def encode(size: Size) -> Iterator[dict[str, Any]]:
    frames = np.random.default_rng(0).integers(256, size=(*size.vae_clip, 3), dtype=np.uint8)
    with _autoencoder(VaeConfig.base_dim, np.float32) as autoencoder:
        yield measure(lambda: np.asarray(autoencoder.encode(frames)), size.repeats) | {"backend": "xla"}


@dataclasses.dataclass(frozen=True)
class Sampler:
    """The little of a `SamplingRecord` that `Denoising` reads. The record needs pydantic, which a stock image lacks."""

    steps: Sequence[samplers.Step]
    guidance: float = 1.0
    sparsity: float | None = None
    visibility: Visibility | None = None

    def schedule(self, *_: Any) -> Sequence[samplers.Step]:
        return self.steps

    def guidance_of(self, expert: int) -> float:
        return self.guidance

    def pattern(self, grid: Box) -> Pattern:
        if self.visibility:
            return CausalPattern(grid, "auto", self.visibility)
        return dense_pattern(grid) if self.sparsity is None else sparse_pattern(grid, TILE, self.sparsity)

    def record(self, frames: int, height: int, width: int) -> Any:
        rule = self.visibility
        causal = rule and SimpleNamespace(
            visibility=rule, blocks=rule.rollout_blocks, local_attn_size=rule.window, context_noise=0.0
        )
        methods = {name: getattr(self, name) for name in ("schedule", "guidance_of", "pattern")}
        video = {"num_frames": frames, "height": height, "width": width, "fps": 16}
        return SimpleNamespace(causal=causal, negative_prompt="", joint_guidance=None, **methods, **video)


# As Wan 2.1, FastWan and Self-Forcing are sampled.
GUIDED = Sampler(samplers.unipc(SAMPLING_STEPS, 3.0), guidance=3.0)
FEW_STEP = Sampler(samplers.renoise((1000, 757, 522), 8.0, None), sparsity=0.8)
CAUSAL = Sampler(samplers.renoise((1000, 937.5, 2500 / 3, 625), 5.0, None), visibility=Visibility(3, 21))


def _backend(size: Size, sampler: Sampler) -> dict[str, str]:
    pattern = sampler.pattern(_GEOMETRY.token_grid(_GEOMETRY.latent_shape(*size.video)))
    heads, rows = (size.model.num_attention_heads, size.model.attention_head_dim), 1 + (sampler.guidance > 1)
    return {"backend": backend_of(pattern, *heads, rows, gradients=False)}


def _denoising(size: Size, sampler: Sampler, quant: Quant | None = None) -> Denoising:
    network, dtype = WanNetwork(size.model), compute_dtype()
    family: Any = SimpleNamespace(
        network=network,
        geometry=_GEOMETRY,
        audio=None,
        boundary=None,
        image_input="none",
        text_length=512,
        denormalise=lambda x: x,
    )
    fresh = functools.partial(network.fresh_weights, gated=sampler.sparsity is not None)
    weights = jax.jit(lambda key: jax.tree.map(lambda weight: weight.astype(dtype), fresh(key)))(jax.random.key(0))
    if quant:
        round_for_good(weights, quant)
    texts = {"": np.random.default_rng(0).standard_normal((TEXT_TOKENS, size.model.text_dim), np.float32)}
    prompt: Any = SimpleNamespace(caption="", seed=0)
    return Denoising(family, [weights], sampler.record(*size.video), [prompt], texts, make_mesh(), dtype)


@contextlib.contextmanager
def _autoencoder(width: int, dtype: Any) -> Generator[WanAutoencoder]:
    config, rng = VaeConfig(base_dim=width), np.random.default_rng(0)
    shapes = encoder_blueprint(config).shapes | decoder_blueprint(config).shapes
    with tempfile.TemporaryDirectory() as folder:
        tensors = ((name, 0.02 * rng.standard_normal(shape, np.float32)) for name, shape in shapes.items())
        write_tensors(Path(folder), tensors)
        yield WanAutoencoder(Path(folder), config, dtype)
