"""Checks that an installation, and a model's weights, are sound."""

import functools
import importlib.metadata
import itertools
import platform
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxvideo import process
from jaxvideo.attention import check_kernels, kernel_table
from jaxvideo.demo import world
from jaxvideo.diffusion.streams import Latents, Streams
from jaxvideo.hardware import compute_dtype, device_memory_bytes, unusable_accelerator
from jaxvideo.inference.pipeline import Pipeline
from jaxvideo.models.blueprint import Weights
from jaxvideo.train.flow_loss import flow_loss

FAILED = "FAILED"

_PACKAGES = ("jaxvideo", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain")
_LARGEST_SIDE = 256
_LEAST_PSNR = 20  # a trained VAE is well above this on so plain a clip, and a broken one well below
_PITCH = 440  # Hz
_LEVELS = np.array([0.3, 0.6, 0.9], np.float32)


class Finding(NamedTuple):
    text: str
    ok: bool | None = None
    """None for a fact that is neither good nor bad."""


def check_installation() -> Iterator[Finding]:
    process.configure()
    process.keep_compilations()
    versions = (f"{package} {importlib.metadata.version(package)}" for package in _PACKAGES)
    yield Finding(f"Python {platform.python_version()}, {', '.join(versions)}")
    if jax.default_backend() != "cpu":
        yield Finding(" ".join(jax.devices()[0].client.platform_version.split()))
    for kind, count in Counter(device.device_kind for device in jax.devices()).items():
        yield Finding(f"{count} x {kind}, {device_memory_bytes() / 2**30:.0f} GiB each, computing in {compute_dtype()}")
    if problem := unusable_accelerator():
        yield Finding(problem, False)
    for check in check_kernels():
        yield Finding(f"{check.name} attention, {check.backend}: {check.detail}", check.ok)


def kernel_report() -> Iterator[str]:
    """The lines of a Markdown table that checks and times this device's attention kernels."""
    tokens, heads = (4096, 4) if jax.default_backend() == "cpu" else (40_960, 16)
    yield f"{tokens:,} tokens, {heads} heads of 128, {compute_dtype()}, sparsity 0.9\n"
    yield "| Pattern | Backend | Forward, ms | Both passes, ms | TFLOP/s | Check |"
    yield "|---|---|---|---|---|---|"
    for row in kernel_table(tokens, heads, 128, compute_dtype(), 0.9):
        if "failed" in row:
            cells = ["", "", "", f"{FAILED}: {row['failed'].replace('|', '/')}"]
        else:
            cells = [f"{1e3 * row[key]:.2f}" for key in ("forward_seconds", "seconds")]
            cells += [f"{row['tflops']:.3g}", row["check"]]
        yield f"| {' | '.join([row['pattern'], row['backend'], *cells])} |"


def check_model(pipeline: Pipeline) -> Iterator[Finding]:
    """Wrongly loaded weights still run, so judge them by what they do with a clip of a moving shape."""
    family, record, scene = pipeline.family, pipeline.record, world.Scene("red", "circle", "left")
    zoom = max(1, min(record.height, record.width, _LARGEST_SIDE) // world.SIZE)
    clip = world.render(scene, 0)[: 1 + 2 * family.geometry.frame_stride].repeat(zoom, 1).repeat(zoom, 2)

    autoencoder = family.load_autoencoder(np.float32)
    stored = autoencoder.encode(clip)
    error = np.mean(np.square(np.concatenate(list(autoencoder.decode(stored))) - clip.astype(np.float32)))
    psnr = 10 * np.log10(255**2 / error)
    yield Finding(f"VAE round trip: {psnr:.1f} dB; it should be over {_LEAST_PSNR}", bool(psnr > _LEAST_PSNR))

    [text] = family.load_text_encoder(pipeline.dtype)([scene.prompt])
    clean, text = (np.stack([one] * len(_LEVELS)) for one in (family.normalise(stored), text))
    pattern, rng = record.pattern(family.geometry.token_grid(clean.shape)), np.random.default_rng(0)

    condition = {}
    if family.image_input == "channels":
        condition["first_frames"] = np.stack([family.encode_first_frame(autoencoder, clip[0], len(clip))] * len(clean))
    if family.audio:
        codec, rate = family.load_audio_codec(), family.audio.rate
        tone = 0.3 * np.sin(2 * np.pi * _PITCH / rate * np.arange(round(rate * len(clip) / record.fps)))
        audio = codec.encode(np.stack([tone, tone]).astype(np.float32), family.audio.length(len(clip), record.fps))
        pitch = _loudest_frequency(*codec.decode(audio))
        yield Finding(f"sound round trip: {pitch:.0f} Hz; it should be near {_PITCH}", abs(pitch / _PITCH - 1) < 0.1)
        clean = Streams(clean, np.stack([audio] * len(_LEVELS)))
    noise = jax.tree.map(lambda stream: rng.standard_normal(stream.shape, np.float32), clean)

    @jax.jit
    def loss_of(weights: Weights, condition: dict[str, jax.Array], *inputs: Latents) -> jax.Array:
        denoiser = family.network.denoiser(weights, pattern, pipeline.dtype)
        return flow_loss(functools.partial(denoiser, **condition), *inputs)

    of_zero = float(sum(jax.tree.leaves(jax.tree.map(lambda a, b: np.mean(np.square(a - b)), noise, clean))))
    edges = [1.0, 0.0] if family.boundary is None else [1.0, family.boundary, 0.0]
    for expert, (highest, lowest) in enumerate(itertools.pairwise(edges)):
        levels = lowest + (highest - lowest) * _LEVELS
        with jax.set_mesh(pipeline.mesh):
            loss = float(loss_of(pipeline.experts[expert], condition, clean, text, noise, levels))
        name = "flow loss" if family.boundary is None else f"flow loss of expert {expert + 1}"
        yield Finding(
            f"{name}: {loss:.3f}; it should be under {of_zero:.3f}, the loss of predicting zero", loss < of_zero
        )


def _loudest_frequency(samples: np.ndarray, rate: int) -> float:
    return float(np.fft.rfftfreq(samples.shape[1], 1 / rate)[np.abs(np.fft.rfft(samples[0])).argmax()])
