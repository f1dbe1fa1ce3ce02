import importlib
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from benchmarks import inference
from benchmarks.activations import activations, in_tiles
from benchmarks.sizes import SAMPLING_STEPS, SIZES
from jaxvideo.attention import video_sparse_attention
from jaxvideo.attention.tiling import Tiling
from jaxvideo.models.wan import released
from jaxvideo.runs.record import SamplingRecord


@pytest.mark.parametrize(
    ("sampler", "title", "changes"),
    [
        (inference.GUIDED, "wan2.1-t2v-1.3b-diffusers", {"steps": SAMPLING_STEPS}),
        (inference.FEW_STEP, "fastwan2.1-t2v-1.3b-diffusers", {}),
        (inference.CAUSAL, "sfwan2.1-t2v-1.3b-diffusers", {}),
    ],
)
def test_the_benchmark_samples_as_the_released_models_do(sampler, title, changes):
    record, grid = SamplingRecord(**released._RELEASED[title] | changes), (21, 30, 52)
    assert (sampler.pattern(grid), sampler.guidance) == (record.pattern(grid), record.guidance)
    np.testing.assert_allclose(*(np.hstack(jax.tree.leaves(steps)) for steps in (sampler.steps, record.schedule())))


def test_smooth_inputs_pick_nearby_tiles_and_random_ones_do_not():
    tiling = Tiling((16, 24, 24), (4, 4, 4))
    places = np.indices(tiling.tiles_per_axis).reshape(3, -1).T
    picks = (in_tiles(activations(kind, tiling.grid, 1, 64), tiling, 8)[1][0, 0] for kind in ("smooth", "random"))
    smooth, random = (np.linalg.norm(places[own] - places[:, None], axis=-1).mean() for own in picks)
    assert smooth < 1.5 and random > 3


def test_fastvideos_kernel_is_given_the_work_that_ours_does(monkeypatch):
    """A stand-in with its signature takes its place."""

    def video_sparse_attn(q, k, v, sizes, _, kept, tile, gate):
        means = [x.unflatten(2, (-1, 64)).sum(3) / sizes[:, None] for x in (q, k, v)]
        scores = means[0] @ means[1].mT
        picked = (scores >= scores.topk(kept).values[..., -1:]).repeat_interleave(64, 2).repeat_interleave(64, 3)
        fine = sdpa(q, k, v, picked & (torch.arange(64) < sizes[:, None]).flatten())
        return fine + gate * sdpa(*means).repeat_interleave(64, 2)

    monkeypatch.setitem(sys.modules, "fastvideo_kernel", SimpleNamespace(video_sparse_attn=video_sparse_attn))
    monkeypatch.delitem(sys.modules, "benchmarks.fastvideo", raising=False)
    grid = (5, 9, 10)
    arrays = activations("smooth", grid, 2, 16)
    theirs = importlib.import_module("benchmarks.fastvideo").Layer(grid)(*map(torch.from_numpy, arrays))
    np.testing.assert_allclose(theirs, video_sparse_attention(*arrays, grid=grid, sparsity=0.9), atol=1e-4)


@pytest.mark.parametrize("is_right", [True, False])
def test_fastvideos_row_names_the_kernel_that_ran_and_has_a_time_only_if_that_is_right(monkeypatch, is_right):
    def triton(q, k, v, table, counts, sizes):
        picked = torch.nn.functional.one_hot(table[..., : counts.max()].long(), len(sizes)).any(-2)
        visible = picked.repeat_interleave(64, 2).repeat_interleave(64, 3)
        return (sdpa(q, k, v, visible if is_right else None),)

    inner = SimpleNamespace(block_sparse_attn_triton=triton, block_sparse_attn_sm90=print)
    package = SimpleNamespace(block_sparse_attn_from_indices=lambda *x: inner.block_sparse_attn_triton(*x))
    monkeypatch.setitem(sys.modules, "fastvideo_kernel", package)
    monkeypatch.setitem(sys.modules, "fastvideo_kernel.block_sparse_attn", inner)
    monkeypatch.delitem(sys.modules, "benchmarks.fastvideo", raising=False)
    monkeypatch.setenv("FASTVIDEO_VSA_TRITON", "0")
    for row in importlib.import_module("benchmarks.fastvideo").sparse_kernels(SIZES["smoke"]):
        assert (row["backend"], "seconds" in row) == ("fastvideo triton", is_right)
