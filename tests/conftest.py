"""Shared set-up: eight CPU devices, no outside services, and one random Wan checkpoint written by diffusers."""

import functools
import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")
# The models are so small that compiling them well takes longer than running them badly.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_DISABLE_TELEMETRY="1", EPATH_USE_TF="0")

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(scope="session")
def wan_folder(tmp_path_factory):
    from tests.oracles import write_random_wan  # needs torch, which the kernel tests run without

    return write_random_wan(tmp_path_factory.mktemp("random-wan"))


@pytest.fixture(scope="session", autouse=True)
def shared_compilations(tmp_path_factory):
    """Each `fit` builds its own step, so without this every test would compile it again."""
    folder = str(tmp_path_factory.mktemp("compiled"))
    jax.config.update("jax_compilation_cache_dir", folder)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = folder  # or the commands that tests start would use the home folder
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)


@pytest.fixture(scope="session")
def runs(wan_folder, tmp_path_factory):
    from tests.training import Runs, random_rows, write_rows

    return Runs(wan_folder, write_rows(tmp_path_factory.mktemp("data"), random_rows()))


@pytest.fixture(scope="session")
def dense_run(runs, tmp_path_factory):
    return runs.fit(tmp_path_factory.mktemp("dense"), {"training.checkpoint.training_state_checkpointing_steps": 2})


@pytest.fixture(scope="session")
def sparse_run(runs, tmp_path_factory):
    from tests.training import SPARSE

    return runs.fit(tmp_path_factory.mktemp("sparse"), SPARSE)


@pytest.fixture(scope="session")
def ltx_folders(tmp_path_factory):
    """The folder of a random LTX-2 model, by version."""
    from tests.models.ltx2.folders import write_random_ltx

    return functools.cache(lambda version: write_random_ltx(tmp_path_factory.mktemp("random-ltx"), version))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Some tests log paths that are not UTF-8, which pytest-xdist cannot send between its processes."""
    report = yield
    report.sections = [(title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections]
    return report
