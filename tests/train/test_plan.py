import json
import shutil
import socket

import jax
import pytest

from jaxvideo import InputError, load_config
from jaxvideo.cli import execute
from jaxvideo.cli.train import parse_overrides
from jaxvideo.hardware import GIB, Machine
from jaxvideo.models.folder import ModelFolder
from jaxvideo.models.tensors import count_parameters
from jaxvideo.train.config_file import recipes
from jaxvideo.train.costs import shard_bytes
from jaxvideo.train.plan import plan
from jaxvideo.train.summary import Summary
from scripts.steps import abstract_arguments, replicated_weights, wasted_memory

AT_720P = {"training.data.num_height": 720, "training.data.num_width": 1280}


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    for name in ("socket", "getaddrinfo"):
        monkeypatch.setattr(socket, name, lambda *_, **__: pytest.fail("planning used the network"))


def planned(recipe, hardware, overrides=None):
    return plan(load_config(recipe, overrides), Machine.named(hardware))


def facts(*arguments):
    return json.loads(json.dumps(Summary(planned(*arguments)).facts))


@pytest.mark.parametrize("recipe", recipes())
def test_every_recipe_fits_64_h100s(recipe):
    model = "tiny-wan" if recipe.startswith("tiny") else "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
    from_earlier_run = {"models.student.init_from": model} if recipe.endswith("self-forcing") else {}
    found = facts(recipe, "h100-64", from_earlier_run)
    assert found["fits"]
    assert found["memory_gib_per_chip"] == pytest.approx(sum(found["memory_gib_by_part"].values()), abs=0.03)


@pytest.mark.parametrize(
    ("model", "parameters", "tokens"),
    [
        ("wan2.1-1.3b", 1_418_996_800, 32_760),
        ("wan2.1-14b", 14_288_491_584, 75_600),
        ("wan2.2-5b", 4_999_787_712, 27_280),
        ("wan2.2-t2v-a14b", 2 * 14_288_491_584, 32_760),
        ("wan2.2-i2v-a14b", 2 * 14_288_901_184, 32_760),
    ],
)
def test_the_built_in_shapes_are_those_of_the_released_models(model, parameters, tokens):
    program = planned(f"{model}/finetune", "h200-8")
    assert f"training {parameters:,} parameters" in program.summary()
    assert f"{tokens:,} tokens" in program.summary()
    assert program.work.memory(program.layout).state == pytest.approx(12 * parameters / 8, rel=0.01)


@pytest.mark.parametrize(
    ("name", "devices", "chips", "gib"),
    [
        ("H100-16", 16, 16, 80),
        ("h200", 1, 1, 141),
        ("a100-40gb-3", 3, 3, 40),
        ("l4-2", 2, 2, 22.5),
        ("v5litepod-256", 256, 256, 16),
        ("v5p-64", 32, 32, 95),
        ("2xv6e-8", 16, 16, 32),
        ("7x-128", 128, 64, 192),
        ("2xtpu7x-8", 16, 8, 192),
    ],
)
def test_hardware_goes_by_its_vendors_names(name, devices, chips, gib):
    found = facts("wan2.1-1.3b/lora", name)
    assert (found["devices"], found["chips"]) == (devices, chips)
    assert 0.8 * gib < found["usable_gib_per_chip"] < 0.9 * gib


@pytest.mark.parametrize(
    "name", ["", "h100-0", "h100-eight", "b300-8", "v5p-7", "0xv5e-8", "h100-999999", "l4-" + "9" * 5000]
)
def test_other_hardware_is_refused(name):
    with pytest.raises(InputError, match=r"a chip and a count|counts cores|the most that"):
        Machine.named(name)


def test_each_mend_makes_the_run_fit():
    recipe, found = "wan2.1-14b/finetune", facts("wan2.1-14b/finetune", "h100-1")
    assert not found["fits"]
    options, devices = found["mends"]
    assert facts(recipe, "h100-1", parse_overrides(options.split()))["fits"]
    count = int(devices.split()[0])
    assert [facts(recipe, f"h100-{n}")["fits"] for n in (count // 2, count)] == [False, True]

    frames = int(facts("wan2.1-14b/lora", "a100-40gb")["mends"][-1].split()[2])
    shorter = [facts("wan2.1-14b/lora", "a100-40gb", {"training.data.num_frames": n}) for n in (frames, frames + 4)]
    assert [one["fits"] for one in shorter] == [True, False]
    assert "does not fit" in planned(recipe, "h100-1").summary()


def test_the_command_plans_a_folder_that_has_configs_and_no_weights(tmp_path, capsys):
    shutil.copytree(ModelFolder.find("tiny-wan").path, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    words = ["--config=tiny-wan/vsa", "--hardware=v6e-4", "--json", "--models.student.init_from", str(tmp_path / "m")]
    assert execute(["plan", *words]) == 0
    assert json.loads(capsys.readouterr().out) == facts("tiny-wan/vsa", "v6e-4")


@pytest.mark.parametrize("chip", ["a100", "l4", "l40s", "rtx3090", "rtx4090", "rtx5090", "rtxpro6000", "b200", "h100"])
def test_every_gpu_from_ampere_on_has_a_sparse_kernel(chip):
    has_hopper = chip == "h100" and jax.__version_info__ >= (0, 11, 2)
    assert facts("wan2.1-1.3b/vsa", f"{chip}-8")["attention"] == f"sparse, {'hopper' if has_hopper else 'triton'}"


def test_a_t4_computes_in_float32_and_a_named_kernel_is_planned_for():
    program = planned("wan2.1-1.3b/vsa", "t4-8")
    assert program.dtype == "float32" and "needs an Ampere GPU" in program.summary()
    assert facts("wan2.1-1.3b/vsa", "h100-8", {"training.attention_kernel": "xla"})["attention"] == "sparse, xla"


def test_a_card_may_have_other_memory_than_its_namesake(capsys):
    def usable(*options):
        execute(["plan", "--config=wan2.1-1.3b/lora", "--hardware=rtx4090-1", "--json", *options])
        return json.loads(capsys.readouterr().out)["usable_gib_per_chip"]

    assert usable("--memory-gib=48") == pytest.approx(2 * usable(), abs=0.02)
    for wrong in ("0", "nan", "1e9"):
        with pytest.raises(InputError, match="--memory-gib"):
            usable("--memory-gib", wrong)


def test_small_tensors_count_whole_on_every_device():
    program = plan(load_config("tiny-wan/finetune", {"callbacks.ema": {}}), Machine.named("h100-8"))
    shapes = program.holdings.trained_shapes["student"]
    small = {name: shape for name, shape in shapes.items() if count_parameters({name: shape}) < 2**12}
    expected = 16 * (count_parameters(shapes) / 8 + count_parameters(small) * 7 / 8) + 4
    assert shard_bytes(program.holdings.abstract_state(program.mesh)) == expected


@pytest.mark.parametrize("recipe", ["wan2.1-14b/finetune", "wan2.1-14b/dmd2"])
def test_14b_steps_lower_for_256_tpus_with_every_large_tensor_sharded(recipe):
    program = planned(recipe, "v6e-256", AT_720P)
    with jax.sharding.use_abstract_mesh(program.mesh):
        text = program.step.trace(*abstract_arguments(program)).lower(lowering_platforms=("tpu",)).as_text()
    assert "num_partitions = 256" in text
    assert "tpu_custom_call" in text
    assert program.fits
    assert replicated_weights(program) == []


def test_the_checks_of_a_compiled_step_see_each_fault():
    program = planned("wan2.1-14b/lora", "h100-8")
    text = "a = f32[40,5120,5120] b = bf16[1,75600,5120]\nc = f32[5120,5120]{1,0} all-gather(d)"
    assert len(list(wasted_memory(program, text, donated_bytes=0))) == 5
    assert list(wasted_memory(program, "c = bf16[5120,5120]{1,0} all-gather(d)", donated_bytes=GIB)) == []
    assert replicated_weights(planned("wan2.1-14b/lora", "h100-3", {"training.distributed.mesh": {"sequence": 3}}))
