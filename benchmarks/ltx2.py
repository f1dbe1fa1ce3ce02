"""A whole AdamW update of LTX-2 on float32 weights, and the same with diffusers under eager PyTorch."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.attention import backend_of
from benchmarks.sizes import SIZES, Size
from benchmarks.timing import measure
from jaxvideo.attention import dense_pattern
from jaxvideo.diffusion.streams import Streams
from jaxvideo.hardware import compute_dtype, peak_flops
from jaxvideo.models.family import Remat
from jaxvideo.models.ltx2.config import TransformerConfig
from jaxvideo.models.ltx2.network import LtxNetwork
from jaxvideo.sharding import make_mesh, weight_sharding
from jaxvideo.train.flow_loss import flow_loss
from jaxvideo.train.losses import Loss, Microbatch, Networks
from jaxvideo.train.optimiser import AdamW, RoleState
from jaxvideo.train.roles import Role
from jaxvideo.train.step import Constants, Controls, Objective, Rows, Update

_AUDIO_LATENTS = 126  # of 121 frames


class _Workload(NamedTuple):
    model: TransformerConfig
    grid: tuple[int, int, int]
    text_tokens: int
    remat: Remat
    """The peer recomputes nothing."""


def _narrow(heads: int, **fields: int) -> TransformerConfig:
    return TransformerConfig(num_attention_heads=heads, audio_num_attention_heads=heads, **fields)


_WORKLOADS = {
    # LTX-2 at 121 x 512 x 768, with 6 of its 48 layers so that one H100 holds the state of either trainer.
    "1.3b": _Workload(TransformerConfig(num_layers=6), (16, 16, 24), 1024, "ops"),
    # A quarter of its width and of its tokens, which keeps its ratio of attention to linear work.
    "small": _Workload(_narrow(8, num_layers=2, caption_channels=960), (16, 8, 12), 256, "none"),
    "smoke": _Workload(_narrow(1, num_layers=1, caption_channels=16), (16, 2, 2), 8, "none"),
}


def train_step(size: Size, audio: bool) -> Iterator[dict[str, Any]]:
    def loss(networks: Networks, batch: Microbatch) -> jax.Array:
        clean = batch.latents if batch.audio is None else Streams(batch.latents, batch.audio)
        noise = jax.tree.map(lambda stream: batch.draws.normal("noise", stream.shape[1:]), clean)
        return flow_loss(networks.learner, clean, batch.text, noise, batch.draws.uniform("level"))

    work, mesh, numbers = _workload(size), make_mesh(), itertools.count(1)
    network, patterns = LtxNetwork(work.model, audio), {"student": dense_pattern(work.grid)}
    roles, (video, sound, text) = {"student": Role("student", network, AdamW())}, _inputs(work)
    objective = Objective(roles, [Loss("student", loss)], lambda x: x, compute_dtype(), work.remat)
    shardings = {name: weight_sharding(shape, mesh) for name, shape in network.weight_shapes().items()}
    fresh = jax.jit(network.fresh_weights, out_shardings=shardings)
    state = {"student": RoleState.start(fresh(jax.random.key(0)), ema=False)}
    step = objective.make_step(jax.tree.map(lambda array: array.sharding, state))
    rows = Rows.place(video, text, None, 1, mesh, sound if audio else None, np.array([24], np.float32))

    def run() -> None:
        nonlocal state
        controls = Controls(np.uint32(0), next(numbers), 0.0, 0.0, dict(patterns), {"student": Update(1e-5)})
        with jax.set_mesh(mesh):
            state, metrics = step(state, Constants({}), rows, controls)
        if not np.isfinite(metrics["grad_norm"]):
            raise FloatingPointError("The gradient is not finite.")

    result = measure(run, size.repeats)
    flops = objective.flops(objective.turns(0, 1), patterns, work.text_tokens)
    peak, result = peak_flops(), result | {"backend": backend_of(patterns["student"], network.heads, network.head_dim)}
    yield result | {"floor_tflop": flops / 1e12} | ({"mfu": flops / result["seconds"] / peak} if peak else {})


def diffusers_step(size: Size) -> Iterator[dict[str, Any]]:
    """With sound: diffusers' model always runs both streams."""
    import diffusers
    import torch

    work, device = _workload(size), "cuda" if torch.cuda.is_available() else "cpu"
    widths = {"cross_attention_dim": work.model.video.width, "audio_cross_attention_dim": work.model.audio.width}
    with torch.device(device):
        model: Any = diffusers.LTX2VideoTransformer3DModel(**dataclasses.asdict(work.model), **widths)
        clean = [torch.randn(1, tokens, work.model.in_channels) for tokens in (math.prod(work.grid), _AUDIO_LATENTS)]
        texts = torch.randn(2, 1, work.text_tokens, work.model.caption_channels)
    sizes = dict(zip(("num_frames", "height", "width"), work.grid, strict=True)) | {"audio_num_frames": _AUDIO_LATENTS}
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def run() -> None:
        noise, level = [torch.randn_like(stream) for stream in clean], torch.rand(1, device=device)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            noisy = (torch.lerp(*pair, level) for pair in zip(clean, noise, strict=True))
            velocities = model(*noisy, *texts, 1000 * level, **sizes, return_dict=False)
        errors = [(v.float() - (n - x)).square().mean() for v, n, x in zip(velocities, noise, clean, strict=True)]
        torch.stack(errors).sum().backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        norm.item()  # waits for the device, the optimiser included

    versions = {
        "backend": "torch sdpa",
        "device": device,
        "torch": torch.__version__,
        "diffusers": diffusers.__version__,
    }
    yield measure(run, size.repeats) | versions


def _workload(size: Size) -> _Workload:
    return next(_WORKLOADS[name] for name, known in SIZES.items() if known == size)


def _inputs(work: _Workload) -> list[np.ndarray]:
    """Video, audio and text."""
    shapes = (work.model.in_channels, *work.grid), (8, _AUDIO_LATENTS, 16)
    shapes += ((work.text_tokens, 2 * work.model.caption_channels),)
    return [np.random.default_rng(0).standard_normal((1, *shape), np.float32) for shape in shapes]
