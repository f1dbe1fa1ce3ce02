"""Every kernel against masked dense attention. Pallas kernels run in their interpreters, with race detection on."""

import functools

import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from jaxvideo.attention.kernels import Selection, attend, cudnn, tpu, triton, xla
from jaxvideo.attention.kernels.tpu.sparse import Memory
from jaxvideo.attention.kernels.xla import chunks
from tests.attention.helpers import assert_close, masked_attention, normal, with_gradients

MIB, TILE = 2**20, 64
TOLERANCE = {"float32": 2e-5, "bfloat16": 1.5e-2}
interpreted = pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="the interpreters need JAX 0.12.1")


def hopper_kernel(**options):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from jaxvideo.attention.kernels import hopper

    return hopper.sparse_kernel(**options, interpret=plgpu.InterpretGPUParams(detect_races=not options.get("fused")))


def tpu_kernel(vmem):
    return tpu.sparse_kernel(Memory(vmem, MIB), pltpu.InterpretParams(detect_races=True))


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "limits", lambda: chunks.Limits(queries=48, keys=128, elements=30_000))


@pytest.fixture(
    params=[
        pytest.param((lambda: xla.SPARSE, "float32"), id="xla"),
        pytest.param((lambda: triton.sparse_kernel(interpret=True), "bfloat16"), id="triton"),
        pytest.param((hopper_kernel, "bfloat16"), id="hopper", marks=interpreted),
        pytest.param((lambda: tpu_kernel(64 * MIB), "bfloat16"), id="tpu", marks=interpreted),
    ]
)
def sparse(request, small_chunks):
    make, dtype = request.param
    return make(), dtype


def compare_sparse(
    kernel, dtype, indices, kept, sizes, queries=None, *, head_size=128, volume=TILE, edit=None, slack=1
):
    """Empty slots hold noise rather than zeros, so that a missed mask shows. `queries` are their tiles' sizes."""
    batch, heads, _, capacity = indices.shape
    real_queries, real_keys = (
        np.broadcast_to(np.arange(volume) < np.array(x)[..., None], (batch, np.shape(x)[-1], volume)).reshape(batch, -1)
        for x in (sizes if queries is None else queries, sizes)
    )
    q, d_out = normal(2, *real_queries.shape, heads, head_size)
    k, v = normal(2, *real_keys.shape, heads, head_size, seed=1)
    d_out[~real_queries] = 0
    arrays = [x.astype(dtype) for x in (edit(q, k, v, d_out) if edit else (q, k, v, d_out))]
    is_kept = np.arange(capacity) < np.array(kept)[..., None]
    picked = (np.eye(np.shape(sizes)[-1], dtype=bool)[indices] & is_kept[..., None]).any(-2)
    visible = picked.repeat(volume, 2).repeat(volume, 3) & real_keys[:, None, None]
    wanted = masked_attention(*arrays, visible | ~real_queries[:, None, :, None])

    selection = Selection.of(indices, kept, sizes, queries)
    found = with_gradients(functools.partial(attend, kernel, keys=selection))(*arrays)
    assert all(x.dtype == dtype for x in found) and np.isfinite(found[0]).all()
    assert_close([found[0][real_queries], *found[1:]], [wanted[0][real_queries], *wanted[1:]], TOLERANCE[dtype] * slack)
    return found


def random_picks(batch, heads, tiles, capacity):
    return np.random.default_rng(1).random((batch, heads, tiles, tiles)).argsort()[..., :capacity]


def test_every_fill_from_1_to_64(sparse):
    indices = np.roll(np.arange(64), 5).reshape(1, 1, 64, 1)
    compare_sparse(*sparse, indices, 1, np.arange(1, 65))


def test_each_row_and_head_has_its_own_picks(sparse):
    compare_sparse(*sparse, random_picks(2, 2, 2, 1), 1, [64, 17])


def test_only_kept_picks_count(sparse):
    compare_sparse(*sparse, random_picks(1, 1, 4, 4), 3, [64, 3, 64, 31])


@pytest.mark.parametrize("volume", [64, 128])
def test_samples_have_their_own_sizes_rows_their_own_counts_and_queries_their_own_tiles(sparse, volume):
    """The second sample begins with an empty key tile, and ends with an empty query tile that sees only that one."""
    indices = np.array([[[[1, 0], [0, 1], [1, 0]]], [[[0, 1], [1, 0], [0, 1]]]])
    kept = np.array([[[2, 1, 1]], [[2, 1, 1]]])
    compare_sparse(*sparse, indices, kept, [[volume, 9], [0, 40]], [[volume, 30, 7], [5, volume, 0]], volume=volume)


def test_triton_with_small_heads():
    for head_size in (32, 64):
        kernel = triton.sparse_kernel(interpret=True)
        compare_sparse(kernel, "bfloat16", random_picks(1, 2, 2, 2), 2, [64, 9], head_size=head_size)


@pytest.mark.parametrize(("volume", "sizes"), [(128, [128, 65, 20, 64]), (256, [256, 150, 40])])
def test_larger_tiles(sparse, volume, sizes):
    compare_sparse(*sparse, random_picks(1, 1, len(sizes), 3), 2, sizes, volume=volume)


@pytest.fixture
def plain_additions(monkeypatch):
    """The interpreter lacks atomic additions. It runs one block at a time, so plain ones do the same."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def add(ref, value):
        ref[...] += value

    monkeypatch.setattr(plgpu, "atomic_add", add)


@interpreted
@pytest.mark.parametrize(
    ("option", "volume", "sizes", "kept"),
    [
        ("shared", 64, [64, 3, 64, 40, 64, 32, 64], 4),  # an odd count, and more visits than the ring has stages
        ("overlap", 64, [64, 3, 64, 40], 4),
        ("overlap", 256, [256, 150, 40], 2),
        ("fused", 64, [64, 3, 40], 2),
        ("fused", 128, [128, 40], 1),
    ],
)
def test_hopper_variants(plain_additions, option, volume, sizes, kept):
    kernel = hopper_kernel(**{option: True})
    compare_sparse(kernel, "bfloat16", random_picks(1, 1, len(sizes), len(sizes)), kept, sizes, volume=volume)


@interpreted
def test_tpu_with_more_picks_than_one_matmul_joins():
    compare_sparse(
        tpu_kernel(64 * MIB), "bfloat16", random_picks(1, 1, 11, 11), 9, [64, 3, 64, 64, 31, 64, 64, 64, 48, 64, 1]
    )


def test_a_key_tile_that_nobody_picks_has_no_gradient(sparse):
    indices = np.array([[[[2, 1], [2, 1], [0, 1]]]])
    _, _, dk, dv = compare_sparse(*sparse, indices, 1, [64, 64, 20])
    assert not np.any(dk[:, TILE : 2 * TILE]) and not np.any(dv[:, TILE : 2 * TILE])


@pytest.mark.parametrize("sign", [1, -1])
def test_logits_far_outside_the_range_of_exp(sparse, sign):
    def shift(q, k, v, d_out):
        q[..., :32], k[..., :32] = 10, 10 * sign  # moves every logit by 283
        return q, k, v, d_out

    compare_sparse(*sparse, random_picks(1, 1, 3, 3), 3, [64, 5, 33], edit=shift, slack=10)


@interpreted
def test_hopper_with_heads_of_64():
    compare_sparse(hopper_kernel(), "bfloat16", random_picks(1, 2, 2, 2), 2, [64, 9], head_size=64)


@interpreted
def test_tpu_cuts_a_head_that_overflows_vmem_into_segments():
    kernel = tpu_kernel(8 * MIB + 3 * TILE * 128 * 4 * 2)  # six tiles forward, two backward
    compare_sparse(kernel, "bfloat16", random_picks(1, 1, 7, 3), 2, [64, 3, 64, 50, 64, 64, 12])


@pytest.mark.parametrize(("memory", "message"), [(Memory(MIB, MIB), "VMEM"), (Memory(64 * MIB, 32), "SMEM")])
def test_tpu_refuses_what_does_not_fit(memory, message):
    with pytest.raises(ValueError, match=message):
        compare_sparse(tpu.sparse_kernel(memory), "bfloat16", random_picks(1, 1, 3, 3), 3, [64] * 3)


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        pytest.param(xla.dense_attention, "float32", id="xla-float32"),
        pytest.param(xla.dense_attention, "bfloat16", id="xla-bfloat16"),
        pytest.param(functools.partial(tpu.dense_attention, interpret=True), "bfloat16", id="splash"),
        pytest.param(cudnn.dense_attention, "float32", id="padding-around-cudnn"),
    ],
)
@pytest.mark.parametrize(
    ("queries", "keys", "repeats", "counts"), [(203, 301, 1, None), (77, 9, 120, None), (40, 256, 1, [37, 200])]
)
def test_dense(small_chunks, monkeypatch, kernel, dtype, queries, keys, repeats, counts):
    bundled = jax.nn.dot_product_attention  # its XLA form stands in for cuDNN, which needs a GPU
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *x, implementation, **options: bundled(*x, **options))
    q, d_out = normal(2, 2, queries, 3, 128, dtype=dtype)
    k, v = normal(2, 2, keys, 3, 128, dtype=dtype, seed=1)
    written_out = np.minimum(np.arange(keys + repeats - 1), keys - 1)
    counts = counts and np.array(counts, np.int32)
    visible = True if counts is None else written_out < counts[:, None, None, None]
    out, dq, *dk_dv = masked_attention(q, k[:, written_out], v[:, written_out], d_out, visible)
    copies = np.eye(keys)[written_out]
    wanted = [out, dq, *(np.einsum("bchd,ck->bkhd", x, copies) for x in dk_dv)]

    found = with_gradients(functools.partial(kernel, last_key_repeats=repeats, key_counts=counts))(q, k, v, d_out)
    assert_close(found, wanted, TOLERANCE[dtype])
