"""The same sparse work with FastVideo's kernels, from the `fastvideo-kernel` package. They need an NVIDIA GPU."""

import contextlib
import functools
import importlib
import os
import typing
from collections.abc import Callable, Generator, Iterator
from typing import Any
from unittest import mock

import fastvideo_kernel
import numpy as np
import torch

from benchmarks.activations import Kind, activations, in_tiles, slots
from benchmarks.sizes import SPARSITY, TILE, Size
from benchmarks.timing import measure
from jaxvideo.attention import sparse_pattern
from jaxvideo.attention.checks import tolerance
from jaxvideo.attention.tiling import Box, Tiling

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Layer:
    """Video sparse attention in raster order, which FastVideo tiles and untiles in every layer."""

    def __init__(self, grid: Box) -> None:
        self.pattern = sparse_pattern(grid, TILE, SPARSITY)
        tiling = self.pattern.tiling
        self.slots, self.sizes = (torch.from_numpy(x).to(_DEVICE) for x in (slots(tiling), tiling.sizes))

    def __call__(self, *arrays: torch.Tensor) -> torch.Tensor:
        joined, tiling = torch.cat([x.to(arrays[2].dtype) for x in arrays]), self.pattern.tiling
        tiles = joined.new_zeros(len(joined), tiling.count * tiling.volume, *joined.shape[2:])
        tiles[:, self.slots] = joined
        q, k, v, gate = (x.transpose(1, 2).contiguous() for x in tiles.chunk(4))
        out = fastvideo_kernel.video_sparse_attn(q, k, v, self.sizes, self.sizes, self.pattern.capacity, TILE, gate)
        return out.transpose(1, 2)[:, self.slots]


@contextlib.contextmanager
def backends_run() -> Generator[dict[str, str]]:
    """Watches which kernel the package calls, since it takes Triton without a word if its extension does not load."""
    module, row = importlib.import_module("fastvideo_kernel.block_sparse_attn"), {"backend": "unknown"}

    def watched(name: str, kernel: Callable, *arguments: Any) -> Any:
        row["backend"] = name
        return kernel(*arguments)

    names = {"block_sparse_attn_sm90": "fastvideo thunderkittens", "block_sparse_attn_triton": "fastvideo triton"}
    spies = {key: functools.partial(watched, name, getattr(module, key)) for key, name in names.items()}
    with mock.patch.multiple(module, **spies):
        yield row


def layer(size: Size) -> Iterator[dict[str, Any]]:
    for kind in typing.get_args(Kind):
        with backends_run() as ran:
            timing = _both_passes(Layer(size.attention_grid), _activations(kind, size), size)
        yield {"inputs": kind} | timing | ran


def sparse_kernels(size: Size, triton: bool = False) -> Iterator[dict[str, Any]]:
    """By default the package takes its CUDA kernel on Hopper, if that loads."""
    os.environ["FASTVIDEO_VSA_TRITON"] = str(int(triton))
    own = Layer(size.attention_grid)
    tiling, kept = own.pattern.tiling, own.pattern.capacity
    for kind in typing.get_args(Kind):
        arrays, picks = in_tiles(_activations(kind, size)[:3], tiling, kept)
        table = torch.from_numpy(np.pad(np.sort(picks), [(0, 0)] * 3 + [(0, tiling.count - kept)])).to(_DEVICE)
        selection = table, torch.full_like(table[..., 0], kept), own.sizes

        def attend(*qkv: torch.Tensor, selection: Any = selection) -> torch.Tensor:
            return fastvideo_kernel.block_sparse_attn_from_indices(*qkv, *selection)[0]

        by_head = np.ascontiguousarray(arrays.swapaxes(2, 3))
        with backends_run() as ran:
            error = _output_error(attend, by_head, picks, tiling)
            timing = (
                _both_passes(attend, by_head, size) if error <= tolerance("bfloat16") else {"failed": "wrong values"}
            )
        yield {"inputs": kind} | timing | ran | {"check": f"output error {error:.1e}"}


def train_step(size: Size) -> Iterator[dict[str, Any]]:
    """diffusers' model, with a gate and FastVideo's attention in each block."""
    from diffusers.models.transformers import transformer_wan

    from benchmarks import peers

    sparse, stock = Layer(size.grid), transformer_wan.WanAttnProcessor()

    def process(attention: Any, hidden: torch.Tensor, *others: Any) -> torch.Tensor:
        gate = attention.gate(hidden).unflatten(2, (attention.heads, -1))
        with mock.patch.object(transformer_wan, "dispatch_attention_fn", lambda *qkv, **_: sparse(*qkv, gate)):
            return stock(attention, hidden, *others)

    def make_sparse(block: Any) -> None:
        block.attn1.gate = torch.nn.Linear(size.model.width, size.model.width, device=_DEVICE)
        block.attn1.set_processor(process)

    with backends_run() as ran:
        (row,) = peers.train_step(size, change_block=make_sparse)
    yield row | ran


def _output_error(attend: Callable[..., torch.Tensor], arrays: np.ndarray, picks: np.ndarray, tiling: Tiling) -> float:
    """Of the first head, against plain masked attention."""
    q, k, v = (torch.from_numpy(x).to(_DEVICE, torch.bfloat16) for x in arrays)
    found = attend(q, k, v)[0, 0].float().unflatten(0, (tiling.count, -1))
    q, k, v = (x[0, 0].float().unflatten(0, (tiling.count, -1)) for x in (q, k, v))
    is_real = torch.from_numpy(np.arange(tiling.volume) < tiling.sizes[:, None]).to(_DEVICE)
    rows = torch.from_numpy(picks[0, 0]).to(_DEVICE, torch.int64)
    k, v, visible = (x[rows].flatten(1, 2) for x in (k, v, is_real))
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible[:, None])
    return float((found - wanted)[is_real].abs().max() / wanted[is_real].abs().max())


def _activations(kind: Kind, size: Size) -> np.ndarray:
    return activations(kind, size.attention_grid, size.attention_heads, size.model.attention_head_dim)


def _both_passes(function: Callable[..., torch.Tensor], arrays: np.ndarray, size: Size) -> dict[str, float]:
    inputs = [torch.from_numpy(x).to(_DEVICE, torch.bfloat16).requires_grad_() for x in arrays]

    def run(training: bool) -> None:
        with torch.set_grad_enabled(training):
            out = function(*inputs)
            last = torch.autograd.grad(out, inputs, inputs[2].detach())[0] if training else out
        last[0, 0, 0, 0].item()  # waits for the device

    forward, both = (measure(functools.partial(run, training), size.repeats) for training in (False, True))
    return both | {"forward_seconds": forward["seconds"]}
