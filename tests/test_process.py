import json
import os
import subprocess
import sys

import jax
import pytest

from jaxvideo import cluster, hardware, process
from jaxvideo.errors import InputError
from jaxvideo.models.devices import require_accelerator
from jaxvideo.runs import open_model

OVERLAP = "--xla_gpu_enable_latency_hiding_scheduler=true"
OTHERS = "--xla_gpu_force_conv_nhwc=true --xla_gpu_memory_limit_slop_factor=115"
OURS = f"{OVERLAP} {OTHERS}"
CHILD = """
import json, os, sys
from jaxvideo import process
assert "jax" not in sys.modules
import jax
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
if sys.argv[1] == "late":
    jax.jit(lambda x: x - 1)(1.0)
process.configure_gpu()
process.keep_compilations()
once = dict(os.environ)
process.configure_gpu()
assert once == dict(os.environ)
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("/cache_hits")))
jax.jit(lambda x: x + 1)(1.0)
print(json.dumps({"hits": sum(hits), "limit": jax.config.jax_compilation_cache_max_size} | once))
"""


def configured(home, when="early", **variables):
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("XLA_", "XDG_", "JAX_COMP"))}
    command, environment = [sys.executable, "-c", CHILD, when], inherited | {"HOME": str(home)} | variables
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def test_xla_takes_the_flags_and_a_second_process_finds_the_first_ones_programs(tmp_path):
    first, second = configured(tmp_path, "late"), configured(tmp_path, "late")
    assert (first["hits"], second["hits"]) == (0, 1)
    assert first["limit"] > 0
    assert (tmp_path / ".cache/jaxvideo/compiled").stat().st_mode & 0o777 == 0o700
    early = configured(tmp_path)
    assert (early["XLA_FLAGS"], early["XLA_PYTHON_CLIENT_MEM_FRACTION"]) == (OURS, "0.92")


def test_the_users_cache_is_left_alone(tmp_path):
    seen = configured(tmp_path, JAX_COMPILATION_CACHE_DIR=str(tmp_path / "mine"))
    assert seen["limit"] == -1
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_a_home_folder_that_cannot_be_written_stops_nothing(tmp_path):
    (tmp_path / ".cache").touch()
    assert configured(tmp_path)["limit"] == -1


@pytest.mark.parametrize(
    ("given", "flags"),
    [
        ("--xla_dump_to=x", f"{OURS} --xla_dump_to=x"),
        (OVERLAP.replace("true", "false"), f"{OTHERS} {OVERLAP.replace('true', 'false')}"),
        ("flags.txt", "flags.txt"),
    ],
)
def test_the_users_settings_win(monkeypatch, given, flags):
    monkeypatch.setattr(os, "environ", {"XLA_FLAGS": given, "XLA_CLIENT_MEM_FRACTION": ".5"})
    process.configure_gpu()
    assert os.environ == {"XLA_FLAGS": flags, "XLA_CLIENT_MEM_FRACTION": ".5"}
    assert process.gpu_memory_fraction() == 0.5


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Plugs in an accelerator, of which JAX knows nothing."""
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(process, "_NVIDIA_FILES", [tmp_path / "nvidiactl"])
    monkeypatch.setattr(process, "_PCI_DEVICES", tmp_path / "pci")

    def plug_in(kind):
        if kind == "GPU":
            (tmp_path / "nvidiactl").touch()
        else:  # Google's network card has the vendor of its TPUs
            (card := tmp_path / "pci" / kind).mkdir(parents=True)
            (card / "vendor").write_text("0x1ae0\n")
            (card / "device").write_text("0x0063\n" if kind == "TPU" else "0x0042\n")

    return plug_in


@pytest.mark.parametrize("kind", ["GPU", "TPU", "network card"])
def test_only_a_gpu_gets_the_gpu_flags(machine, kind):
    machine(kind)
    process.configure()
    assert os.environ.get("XLA_FLAGS") == (OURS if kind == "GPU" else None)


@pytest.mark.parametrize(("kind", "advice"), [("GPU", "`cuda12` extra"), ("TPU", "`tpu` extra")])
def test_an_accelerator_that_jax_cannot_use_stops_every_model_but_tiny_wan(
    machine, monkeypatch, wan_folder, kind, advice
):
    real, tiny = (open_model(model)[0] for model in (wan_folder, "tiny-wan"))
    machine(kind)
    require_accelerator(real)  # these tests ask for the CPU, as the message advises
    monkeypatch.setattr(hardware, "_asked_for_cpu", lambda: False)
    require_accelerator(tiny)
    with pytest.raises(InputError, match=f"{advice}.*JAX_PLATFORMS=cpu"):
        require_accelerator(real)
    monkeypatch.setattr(jax, "default_backend", kind.lower)
    require_accelerator(real)


def test_a_machine_without_an_accelerator_or_with_its_gpu_hidden_uses_its_cpu(machine, monkeypatch):
    monkeypatch.setattr(hardware, "_asked_for_cpu", lambda: False)
    machine("network card")
    assert hardware.unusable_accelerator() is None
    machine("GPU")
    assert hardware.unusable_accelerator()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert hardware.unusable_accelerator() is None


@pytest.mark.parametrize(("hosts", "has_cache"), [(1, True), (2, False)])
def test_joined_hosts_get_no_compilation_cache_by_default(monkeypatch, hosts, has_cache):
    calls = []
    monkeypatch.setattr(process, "keep_compilations", lambda: calls.append(True))
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(jax, "process_count", lambda: hosts)
    cluster.start()
    assert bool(calls) == has_cache
