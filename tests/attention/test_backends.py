"""Which backend a device gets, and the choice on first use. Planted kernels for the CPU play the accelerator's part."""

import dataclasses
import logging
import re
import sys

import jax
import numpy as np
import pytest

from jaxvideo.attention import (
    check_kernel_name,
    check_kernels,
    checks,
    choice,
    chosen_kernels,
    cross_attention,
    dense_pattern,
    describe_backend,
    kernel_policy,
    kernel_table,
    sparse_pattern,
)
from jaxvideo.attention.backends import BACKENDS, Backend
from jaxvideo.attention.calls import Call, Tiles
from jaxvideo.attention.checks import Trial
from jaxvideo.attention.devices import Target
from jaxvideo.attention.kernels import xla
from jaxvideo.errors import InputError
from tests.attention import planted
from tests.attention.helpers import H100, TPU_V6E, absent_mesh, normal

pytestmark = pytest.mark.usefixtures("quick_compiles")

GRID, TILE = (4, 4, 8), (4, 4, 4)
HOPPER = "hopper" if jax.__version_info__ >= (0, 11, 2) else "triton"


def restart():
    """Forget what a new process would not know."""
    choice._choose.cache_clear()
    choice._log_once.cache_clear()
    choice._made.clear()


@pytest.fixture(autouse=True)
def fresh_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    restart()
    yield
    restart()


@pytest.fixture
def plant(monkeypatch):
    return lambda *names, **options: monkeypatch.setitem(BACKENDS, "sparse", planted.backends(*names, **options))


def chosen():
    return [name for call, name in chosen_kernels().items() if "sparse" in call]


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.levelno == logging.WARNING]


@pytest.mark.parametrize(
    ("kind", "tile", "head_size", "dtype", "description"),
    [
        (H100, None, 128, "bfloat16", "cudnn"),
        (H100, None, 384, "bfloat16", "xla .*these have 384"),
        (H100, None, 128, "float32", "xla .*needs bfloat16"),
        (H100, TILE, 128, "bfloat16", HOPPER),
        (H100, TILE, 32, "bfloat16", "triton"),
        ("NVIDIA GH200 480GB", (1, 8, 8), 64, "bfloat16", HOPPER),
        ("NVIDIA A100-SXM4-80GB", TILE, 128, "bfloat16", "triton"),
        ("NVIDIA GeForce RTX 3090", (2, 8, 8), 128, "bfloat16", "triton"),
        ("NVIDIA B200", (4, 8, 8), 128, "bfloat16", "triton"),
        ("Tesla T4", TILE, 128, "bfloat16", "xla .*needs an Ampere GPU"),
        ("Tesla T4", None, 128, "bfloat16", "xla .*needs an Ampere GPU"),
        (TPU_V6E, None, 128, "bfloat16", "splash"),
        (TPU_V6E, TILE, 128, "bfloat16", "tpu"),
        (TPU_V6E, (4, 8, 8), 128, "bfloat16", "tpu"),
        (TPU_V6E, (2, 4, 4), 128, "bfloat16", "xla .*tiles of 64 or 128 or 256 tokens"),
    ],
)
def test_the_mesh_decides(kind, tile, head_size, dtype, description):
    pattern = sparse_pattern(GRID, tile, 0.5) if tile else dense_pattern(GRID)
    with absent_mesh(kind):
        assert re.match(description, describe_backend(pattern, head_size, dtype))


def test_a_jax_without_pallas_triton_just_lacks_that_backend(monkeypatch):
    monkeypatch.delitem(sys.modules, "jaxvideo.attention.kernels.triton", raising=False)
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    with absent_mesh("NVIDIA L4"):
        assert re.match("xla .*needs Pallas Triton", describe_backend(sparse_pattern(GRID, TILE, 0.5), 128, "bfloat16"))


def test_a_policys_name_serves_the_calls_of_its_kind_and_never_falls_back():
    dense, sparse = dense_pattern(GRID), sparse_pattern(GRID, TILE, 0.5)
    for name, wanted in {"triton": ["cudnn", "triton"], "xla": ["xla", "xla"], "cudnn": ["cudnn", HOPPER]}.items():
        with absent_mesh(H100), kernel_policy(name):
            assert [describe_backend(pattern, 128, "bfloat16") for pattern in (dense, sparse)] == wanted
    with kernel_policy("triton"), pytest.raises(InputError, match="'triton' cannot run here: it needs a GPU"):
        describe_backend(sparse, 128, "bfloat16")
    with pytest.raises(InputError, match="Use one of: auto, cudnn, splash, xla, hopper"):
        check_kernel_name("flash")
    with pytest.raises(InputError, match="this model is dense"):
        check_kernel_name("triton", has_sparse=False)


def test_a_compiled_function_is_traced_again_under_another_policy():
    attend, arrays = jax.jit(cross_attention), normal(3, 1, 8, 1, 8)
    attend(*arrays)
    with kernel_policy("cudnn"), pytest.raises(InputError, match="needs a GPU"):
        attend(*arrays)


def test_check_kernels_measures_what_applies_and_explains_the_rest():
    results = {(result.name, result.backend): result for result in check_kernels(head_size=16)}
    assert {key for key, result in results.items() if result.ok is not None} == {("dense", "xla"), ("sparse", "xla")}
    assert results["dense", "xla"].ok and 0 < results["sparse", "xla"].gradient_error < 0.015
    assert "needs a TPU" in str(results["sparse", "tpu"])


def test_the_table_times_only_kernels_whose_values_are_right(plant):
    plant("drops-a-tile", "right")
    dense, wrong, right, reference = kernel_table(256, 1, 16, "float32", sparsity=0.25)
    assert (dense["pattern"], dense["backend"]) == ("dense", "xla")
    assert "values are wrong" in wrong["failed"] and "seconds" not in wrong
    assert right["backend"] == "right" and "output error" in right["check"]
    assert reference["forward_seconds"] >= 0.1


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("drops-a-tile", "values are wrong"),
        ("ignores-kept", "values are wrong"),
        ("ignores-sizes", "values are wrong"),
        ("nan-gradient", "gradient error nan"),
        ("racing", "two runs gave different values"),
        ("raising", r"RuntimeError: out of shared memory\."),
    ],
)
def test_a_faulty_kernel_is_passed_over_by_auto_and_refused_by_name(plant, caplog, name, reason):
    plant(name)
    np.testing.assert_array_equal(planted.attend(), planted.attend("xla"))
    assert re.search(f"{name}: .*{reason}", warnings_in(caplog)[0])
    with pytest.raises(InputError, match=reason):
        planted.attend(name)


@pytest.mark.parametrize("ignored", ["last_key_repeats", "key_counts"])
def test_the_check_of_a_dense_kernel_passes_what_the_real_call_does(monkeypatch, ignored):
    def careless(q, k, v, last_key_repeats, key_counts):
        given = {"last_key_repeats": last_key_repeats, "key_counts": key_counts}
        return xla.dense_attention(q, k, v, **{key: value for key, value in given.items() if key != ignored})

    monkeypatch.setitem(BACKENDS, "dense", [Backend("careless", lambda: careless, "cpu"), BACKENDS["dense"][-1]])
    plain = Call(1, 8, 300, 1, 16, "float32")
    assert choice.choose("careless", plain).backend.name == "careless"
    masked = plain._replace(has_key_counts=True) if ignored == "key_counts" else plain._replace(last_key_repeats=2)
    with pytest.raises(InputError, match="values are wrong"):
        choice.choose("careless", masked)


def test_sampling_keeps_a_kernel_whose_backward_pass_alone_is_faulty(plant):
    plant("nan-gradient")
    with kernel_policy(gradients=False):
        planted.attend()
    assert chosen() == ["nan-gradient"]


def test_auto_ends_on_the_right_and_quick_kernel_and_a_later_start_tries_only_what_raised(plant, caplog):
    caplog.set_level(logging.INFO, "jaxvideo")
    plant("drops-a-tile", "slow", "raising", "right")
    for tried in (["drops-a-tile", "slow", "raising", "right", "xla"], ["raising"]):
        restart()
        caplog.clear()
        planted.attend()
        assert chosen() == ["right"]
        assert re.findall(r"Trying the attention kernel (\S+)", caplog.text) == tried


class TimedInAdvance:
    """In place of the trials on a GPU."""

    def __init__(self, monkeypatch, seconds):
        self.seconds = seconds
        monkeypatch.setattr(choice, "current_target", lambda: Target("gpu", H100))
        monkeypatch.setattr(choice, "_has_kernels", lambda *_: True)
        monkeypatch.setattr(choice, "_agreed_trials", lambda target, call, hosts: lambda b: self.trial(b, call))
        anywhere = [dataclasses.replace(backend, requirements=()) for backend in BACKENDS["sparse"]]
        monkeypatch.setitem(BACKENDS, "sparse", anywhere)

    def trial(self, backend, call):
        seconds = self.seconds.get(backend.name if call.tiles else "dense")
        return Trial(seconds=seconds) if seconds else Trial("planted")


CALL = Call(1, 128, 128, 1, 128, "bfloat16", Tiles(64, 1))


@pytest.mark.parametrize(
    ("seconds", "gradients", "wanted"),
    [
        ({"hopper": 1, "triton": 0.95, "xla": 9}, True, "hopper"),
        ({"hopper": 1, "hopper-shared": 0.85, "triton": 0.8, "xla": 9}, True, "triton"),
        ({"hopper": 1, "hopper-fused": 0.1, "xla": 0.1}, True, "hopper"),  # these two add atomically
        ({"hopper": 1, "xla": 0.1}, False, "xla"),  # but not in the forward pass
        ({"hopper-fused": 5, "xla": 9}, True, "hopper-fused"),
        ({"xla": 9}, True, "xla"),
    ],
)
def test_the_first_kernel_stays_unless_a_reproducible_one_is_clearly_faster(monkeypatch, seconds, gradients, wanted):
    TimedInAdvance(monkeypatch, seconds)
    assert choice.choose("auto", CALL._replace(gradients=gradients)).backend.name == wanted


def test_a_resume_repeats_the_recorded_kernel_while_that_is_right(monkeypatch, caplog):
    timed = TimedInAdvance(monkeypatch, {"hopper": 2, "triton": 1})
    choice.choose("auto", CALL)
    recorded = chosen_kernels()
    for seconds, wanted in (({"hopper": 1, "triton": 2}, "triton"), ({"hopper": 1}, "hopper")):
        restart()
        timed.seconds = seconds
        with kernel_policy(recorded=recorded):
            assert choice.choose("auto", CALL).backend.name == wanted
            assert chosen() == [wanted]
    assert "This run began with the attention kernel triton" in caplog.text


@pytest.mark.parametrize(("dense", "wanted"), [(0.002, "triton; dense attention would be faster"), (0.004, "triton$")])
def test_the_summary_says_if_dense_attention_would_be_faster(monkeypatch, dense, wanted):
    TimedInAdvance(monkeypatch, {"triton": 0.003, "dense": dense})
    assert re.match(wanted, describe_backend(sparse_pattern(GRID, TILE, 0.5), 128, "bfloat16"))


def test_the_checks_inputs_are_ragged_in_every_way_and_its_timed_ones_full():
    call = Call(2, 10 * 64, 8 * 64, 2, 8, "float32", Tiles(64, 6))
    ragged, full = (checks.random_inputs(call, ragged).keys for ragged in (True, False))
    assert all(len(np.unique(counts)) > 2 for counts in ragged[1:])
    assert [np.unique(counts).tolist() for counts in full[1:]] == [[6], [64], [64]]
    assert (np.diff(np.sort(ragged.indices)) > 0).all()
