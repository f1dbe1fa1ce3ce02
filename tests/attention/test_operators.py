import functools

import jax
import numpy as np
import pytest

from jaxvideo.attention import dense_attention, self_attention, sparse_pattern, video_sparse_attention
from jaxvideo.errors import InputError
from tests.attention.helpers import assert_close, masked_attention, normal, sparse_attention, with_gradients

pytestmark = pytest.mark.usefixtures("quick_compiles")


class TestWorkedExample:
    """Values from FastVideo's own tiling and combining code, in float64."""

    n, h, d = np.ogrid[:210, :2, :128]
    q, k = np.sin(0.02 * n + 0.3 * d + h), np.cos(0.02 * n + 0.3 * d + 2 * h)
    v, gate = np.sin(0.02 * n * (1 + h) + 0.5 * d), 0.5 * np.cos(0.11 * n + 0.2 * d + h)
    inputs = tuple(x[None].astype(np.float32) for x in (q, k, v, gate))
    attention = staticmethod(functools.partial(video_sparse_attention, grid=(5, 6, 7), sparsity=0.7))

    def test_tiles(self):
        pattern = sparse_pattern((5, 6, 7), (4, 4, 4), 0.7)
        assert pattern.kept == 3
        assert pattern.tiling.sizes.tolist() == [64, 48, 32, 24, 16, 12, 8, 6]
        slots = pattern.tiling.to_slots(pattern.arrange(np.arange(1, 211)[None]))[0].tolist()
        assert [slots.index(n + 1) for n in (0, 4, 7, 11, 42, 100, 209)] == [0, 64, 4, 67, 16, 42, 453]

    def test_scores_and_selection(self, monkeypatch):
        seen, top_k = [], jax.lax.top_k

        def spy(scores, count):
            jax.debug.callback(lambda *x: seen.extend(map(np.asarray, x)), scores, top_k(scores, count)[1])
            return top_k(scores, count)

        monkeypatch.setattr(jax.lax, "top_k", spy)
        pattern = sparse_pattern((5, 6, 7), (4, 4, 4), 0.7)
        jax.jit(lambda *x: self_attention(pattern, *map(pattern.arrange, x)))(*self.inputs).block_until_ready()
        scores, picks = seen
        first_row = [-0.008957, -0.154637, -0.865972, -0.998046, -2.942720, -2.814276, -1.997795, -1.796260]
        np.testing.assert_allclose(scores[0, 0, 0], first_row, atol=1e-5)
        assert [" ".join("".join(map(str, sorted(row))) for row in head) for head in picks[0]] == [
            "012 012 012 012 123 123 234 234",
            "567 567 067 067 012 012 012 012",
        ]

    def test_output(self):
        out = np.asarray(self.attention(*self.inputs), np.float64)[0]
        wanted = [[0.306549, 0.119353, -0.096149], [1.304951, 1.046931, 0.503879], [0.359086, -0.012286, -0.420905]]
        np.testing.assert_allclose(out[[0, 100, 209], [0, 1, 0], :3], wanted, atol=1e-5)
        np.testing.assert_allclose([out.sum(), (out**2).sum()], [600.366767, 22766.192131], rtol=1e-5)

    def test_without_a_gate_and_without_sparsity(self):
        outputs = self.attention(*self.inputs[:3], None), self.attention(*self.inputs, sparsity=0)
        squares = [np.square(np.asarray(out, np.float64)).sum() for out in outputs]
        np.testing.assert_allclose(squares, [21479.687802, 21332.164236], rtol=1e-5)

    def test_gradients(self):
        gradients = jax.jit(jax.grad(lambda x: (self.attention(*x) ** 2).sum() / 2))(self.inputs)
        gradients = np.asarray(gradients, np.float64).reshape(4, 210, 2, 128)
        norms = np.linalg.norm(gradients.reshape(4, -1), axis=1)
        np.testing.assert_allclose(norms, [57.074948, 65.725598, 307.619010, 77.788796], rtol=1e-5)
        np.testing.assert_allclose(gradients[:, 100, 1, 0], [0.064310, 0.345240, 0.058582, 1.135315], atol=1e-5)


@pytest.mark.parametrize(
    ("grid", "tile", "sparsity", "kept"),
    [((4, 6, 4), (2, 3, 2), 0.5, 4), ((3, 9, 10), (2, 8, 8), 0.75, 2), ((1, 2, 3), (4, 4, 4), 0.9, 1)],
)
def test_any_tile_matches_the_definition(grid, tile, sparsity, kept):
    arrays = normal(5, 2, np.prod(grid), 3, 16)
    attention = functools.partial(video_sparse_attention, grid=grid, tile=tile, sparsity=sparsity)
    assert_close(with_gradients(attention)(*arrays), sparse_attention(*arrays, grid=grid, tile=tile, kept=kept))


def test_a_dense_checkpoint_is_unchanged_at_sparsity_zero():
    arrays = normal(4, 1, 210, 2, 16)
    attention = functools.partial(video_sparse_attention, grid=(5, 6, 7), sparsity=0)
    assert_close(with_gradients(attention)(*arrays), masked_attention(*arrays))


def test_tied_tiles_go_to_the_lower_index():
    k, v = normal(2, 1, 16, 1, 8)
    out = video_sparse_attention(np.zeros_like(k), k, v, grid=(1, 1, 16), tile=(1, 1, 4), sparsity=0.5)
    np.testing.assert_allclose(out[0, -1], v[0, :8].mean(0), atol=1e-6)


def test_one_program_serves_every_kept_count_under_its_capacity():
    grid, tile = (5, 6, 7), (2, 2, 2)
    arrays = normal(5, 1, 210, 2, 16)

    @jax.jit
    def attention(pattern, *inputs):
        return pattern.restore(self_attention(pattern, *map(pattern.arrange, inputs)))

    for sparsity, kept in [(0.25, 27), (0.375, 23)]:
        found = attention(sparse_pattern(grid, tile, sparsity, final_sparsity=0.9), *arrays[:4])
        assert_close([found], sparse_attention(*arrays, grid=grid, tile=tile, kept=kept)[:1])
    assert attention._cache_size() == 1


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("bfloat16", 1.5e-2), ("float16", 2e-3)])
def test_dense_attention_with_one_wide_head(dtype, tolerance):
    arrays = normal(4, 2, 35, 1, 384, dtype=dtype)
    assert_close(with_gradients(dense_attention)(*arrays), masked_attention(*arrays), tolerance)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": (2, 2, 3)}, r"grid \(2, 2, 3\) needs \[batch, 12,"),
        ({"grid": (4, 2)}, "grid must be three positive integers"),
        ({"tile": (4, 0, 4)}, "tile must be three positive integers"),
        ({"tile": 64}, "tile must be three positive integers"),
        ({"sparsity": 80}, "from 0 to 1"),
        ({"sparsity": float("nan")}, "from 0 to 1"),
        ({"backend": "cudnn"}, "auto, hopper, .*triton, tpu, xla"),
        ({"backend": "hopper"}, "needs a GPU"),
        ({"q": np.zeros((8, 2, 4), np.float32)}, "q has shape"),
        ({"q": np.zeros((1, 8, 2, 4), np.int32)}, "q has dtype int32"),
        ({"v": np.zeros((1, 8, 2, 4), np.float16)}, "v is float16"),
        ({"gate": np.zeros((1, 8, 2, 1), np.float32)}, "gate is .* but must match q"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = dict(zip(["q", "k", "v", "gate"], normal(4, 1, 8, 2, 4), strict=True), grid=(2, 2, 2), sparsity=0.5)
    with pytest.raises(InputError, match=message):
        video_sparse_attention(**good | change)
