"""Properties read from traced, lowered and compiled programs, on the CPU and for absent accelerators."""

import re

import jax
import jax.extend
import jax.numpy as jnp
import pytest
from jax._src.cudnn import fused_attention_stablehlo

from jaxvideo.attention import SAVE_ATTENTION, dense_pattern, self_attention, sparse_pattern
from jaxvideo.sharding import make_mesh
from tests.attention.helpers import H100, TPU_V6E, absent_mesh, tokens_of

ODD, WAN_720P = (21, 29, 51), (21, 45, 80)
NOTHING = jax.checkpoint_policies.nothing_saveable


def pattern_for(grid, sparse):
    return sparse_pattern(grid, (4, 4, 4), 0.9) if sparse else dense_pattern(grid)


def trace_training(pattern, x, policy=None):
    def layer(q, k, v, gate):
        q, k, v, gate = (pattern.arrange(jnp.sin(x)) for x in (q, k, v, gate))
        return jnp.sin(self_attention(pattern, q, k, v, gate if pattern.is_sparse else None)).sum()

    layer = jax.checkpoint(layer, policy=policy) if policy else layer
    return jax.jit(jax.value_and_grad(layer, (0, 1, 2, 3))).trace(x, x, x, x)


def count(primitive, jaxpr):
    inner = (count(primitive, nested) for nested in jax.extend.core.subjaxprs(jaxpr))
    return sum(equation.primitive.name == primitive for equation in jaxpr.eqns) + sum(inner)


def test_memory_is_linear_in_tokens_and_sparse_adds_a_few_arrays():
    def temporaries(frames, sparse):
        grid = (frames, 14, 52)
        traced = trace_training(pattern_for(grid, sparse), tokens_of(grid, 4, 128, "float32"))
        return traced.lower().compile().memory_analysis().temp_size_in_bytes

    dense, sparse = ([temporaries(frames, sparse) for frames in (12, 48)] for sparse in (False, True))
    assert dense[1] < 4.2 * dense[0] and sparse[1] < 4.2 * sparse[0]
    q_bytes = 48 * 14 * 52 * 4 * 128 * 4
    assert sparse[1] - dense[1] < 5 * q_bytes  # the gate, and the copies padded to whole tiles


@pytest.mark.parametrize("sparse", [False, True])
def test_a_tiny_case_has_no_loop_and_asks_for_full_float32(sparse):
    grid = (3, 6, 6)
    text = trace_training(pattern_for(grid, sparse), tokens_of(grid, 4, 32, "float32", batch=32)).lower().as_text()
    assert "stablehlo.while" not in text
    matmuls = re.findall(r"stablehlo.dot_general.*", text)
    assert matmuls and all("precision = [HIGHEST, HIGHEST]" in line for line in matmuls)


@pytest.mark.parametrize("mesh", [(1, 1, 1), (1, 2, 4)])
@pytest.mark.parametrize("sparse", [False, True])
def test_remat_repeats_neither_attention_nor_selection(sparse, mesh):
    grid = (5, 6, 7)
    with jax.set_mesh(make_mesh(*mesh)):
        x = tokens_of(grid, 2, 8, "float32", batch=2)
        programs = [trace_training(pattern_for(grid, sparse), x, p).jaxpr for p in (SAVE_ATTENTION, NOTHING)]
    coarse = 8 if sparse else 0  # the small attention between tile means: two forward, twice, and four backward
    assert [count("dot_general", program) - coarse for program in programs] == [2 + 5, 2 + 2 + 5]
    assert [count("top_k", program) for program in programs] == ([1, 2] if sparse else [0, 0])


@pytest.mark.parametrize(("grid", "heads", "mesh"), [(ODD, 12, (1, 1, 1)), (WAN_720P, 40, (1, 1, 8))])
@pytest.mark.parametrize(
    ("kind", "sparse", "call", "calls"),
    [
        (H100, False, "__cudnn$fmha", 2),
        (H100, True, "mosaic_gpu", 3),
        ("NVIDIA A100-SXM4-80GB", True, "__gpu$xla.gpu.triton", 3),
        (TPU_V6E, False, "tpu_custom_call", 3),
        (TPU_V6E, True, "tpu_custom_call", 2),
        ("TPU v5p", True, "tpu_custom_call", 2),
    ],
)
def test_accelerators_lower_their_own_kernels_once_under_remat(
    monkeypatch, kind, sparse, call, calls, grid, heads, mesh
):
    if call == "mosaic_gpu" and jax.__version_info__ < (0, 11, 2):
        pytest.skip("the Hopper kernel needs JAX 0.11.2")
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 92300)  # lowering needs no library
    with absent_mesh(kind, mesh):
        traced = trace_training(pattern_for(grid, sparse), tokens_of(grid, heads, 128, "bfloat16"), SAVE_ATTENTION)
        text = traced.lower(lowering_platforms=("tpu" if "TPU" in kind else "cuda",)).as_text()
    assert len(re.findall(rf'custom_call @"?{re.escape(call)}', text)) == calls


@pytest.mark.parametrize("tile", [(2, 8, 8), (4, 8, 8)])
def test_larger_tiles_lower_for_tpus(tile):
    with absent_mesh(TPU_V6E):
        traced = trace_training(sparse_pattern(WAN_720P, tile, 0.9), tokens_of(WAN_720P, 5, 128, "bfloat16"))
        assert traced.lower(lowering_platforms=("tpu",)).as_text().count("@tpu_custom_call") == 2
