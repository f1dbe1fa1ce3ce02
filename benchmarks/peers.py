"""The same work with diffusers under PyTorch, eagerly unless a case says otherwise."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import diffusers
import torch

from benchmarks.sizes import SAMPLING_STEPS, TEXT_TOKENS, Size
from benchmarks.timing import measure
from jaxvideo.models.wan.transformer import TEXT_LENGTH

_DEVICE, _DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)


def train_step(
    size: Size, compiled: bool = False, change_block: Callable[[Any], None] = lambda block: None
) -> Iterator[dict[str, Any]]:
    model, text = _transformer(size)
    for block in model.blocks:
        change_block(block)
    if compiled:
        model.compile_repeated_blocks(fullgraph=True)
    latents = torch.randn(size.latent_shape, device=_DEVICE)
    if size.remat != "none":
        model.enable_gradient_checkpointing()
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def run() -> None:
        noise, level = torch.randn_like(latents), torch.rand(1, device=_DEVICE)
        with torch.autocast(_DEVICE, torch.bfloat16, enabled=_DEVICE == "cuda"):
            velocity = model((1 - level) * latents + level * noise, 1000 * level, text).sample
        (velocity.float() - (noise - latents)).square().mean().backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        norm.item()  # waits for the device, the optimiser included

    yield _measure(run, size)


def sampling(size: Size) -> Iterator[dict[str, Any]]:
    (model, text), (frames, height, width) = _transformer(size), size.video
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    pipeline = diffusers.WanPipeline(None, None, None, scheduler, model.to(_DTYPE))
    pipeline.set_progress_bar_config(disable=True)
    settings = {"num_frames": frames, "height": height, "width": width, "num_inference_steps": SAMPLING_STEPS}
    settings |= {"prompt_embeds": text, "negative_prompt_embeds": text, "output_type": "latent"}
    yield _measure(lambda: pipeline(**settings).frames.cpu(), size)


@torch.no_grad()
def decode(size: Size) -> Iterator[dict[str, Any]]:
    vae, (frames, height, width) = diffusers.AutoencoderKLWan().to(_DEVICE, _DTYPE), size.vae_clip
    latents = torch.randn(1, 16, (frames + 3) // 4, height // 8, width // 8).to(_DEVICE, _DTYPE)
    yield _measure(lambda: (127.5 * vae.decode(latents).sample + 127.5).byte().cpu(), size)


@torch.no_grad()
def encode(size: Size) -> Iterator[dict[str, Any]]:
    vae, pixels = diffusers.AutoencoderKLWan().to(_DEVICE), torch.rand(1, 3, *size.vae_clip)
    yield _measure(lambda: vae.encode(pixels.to(_DEVICE)).latent_dist.mean.cpu(), size)


def _transformer(size: Size) -> tuple[Any, torch.Tensor]:
    with torch.device(_DEVICE):
        text = torch.randn(1, TEXT_LENGTH, size.model.text_dim)
        text[:, TEXT_TOKENS:] = 0
        return diffusers.WanTransformer3DModel(**dataclasses.asdict(size.model)), text


def _measure(run: Callable[[], object], size: Size) -> dict[str, Any]:
    versions = {
        "backend": "torch sdpa",
        "device": _DEVICE,
        "torch": torch.__version__,
        "diffusers": diffusers.__version__,
    }
    return measure(run, size.repeats) | versions
