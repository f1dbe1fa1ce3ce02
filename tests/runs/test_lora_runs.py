"""Runs here are checkpoints written by hand, so that their adapters are large and known."""

import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from diffusers import WanPipeline
from peft import LoraConfig, get_peft_model
from peft.utils import get_peft_model_state_dict
from safetensors.numpy import load_file, save_file

from jaxvideo import InputError, Pipeline, export
from jaxvideo.cli import execute
from jaxvideo.models.lora import adapter_shapes
from jaxvideo.models.matrices import Quantised
from jaxvideo.models.tensors import TensorFiles
from jaxvideo.runs import open_model, pin
from jaxvideo.runs.checkpoint_writer import CheckpointWriter
from jaxvideo.runs.checkpoints import STUDENTS, Facts
from jaxvideo.runs.folder import RunFolder
from jaxvideo.sharding import make_mesh
from tests.oracles import CHANNELS, diffusers_video, pixel_gap, random_adapter, write_random_t2v_a14b

NOISE = np.random.default_rng(0).standard_normal((CHANNELS, 3, 4, 6), np.float32)
SETTINGS = {"steps": 4, "guidance": 2.0}
SCALE, QUERY = 2.5, "blocks.N.attn1.to_q.weight"
DISTILLED = {"solver": "renoise", "steps": 2, "timesteps": (1000, 600), "guidance": 1, "shift": 8}


def save_run(path, family, record, experts, step=1, **facts):
    run = RunFolder(path)
    run.checkpoints.mkdir(parents=True, exist_ok=True)
    run.config_file.touch()
    writer = CheckpointWriter(run, 0)
    tree = {role: {"weights": weights} for role, weights in zip(STUDENTS, experts, strict=False)}
    writer.save(tree, Facts(step, False, family.folder.name, None, 0, "", False, record.stored(), **facts))
    writer.close()
    return path


def lora_run(path, model, override=None, int8=False, seed=0, **settings):
    family, record = open_model(model, override=override)
    shapes = adapter_shapes(family.network, 4, gated="sparsity" in settings)
    adapters = [random_adapter(shapes, seed + expert) for expert in range(len(family.experts))]
    facts = {"lora_scale": SCALE, "int8_base": int8, "origins": {"student": pin(family)}}
    return save_run(path, family, record.changed("", **settings), adapters, **facts)


def video(model, **options):
    return Pipeline.from_pretrained(model, **options)("a cat", latents=NOISE, **SETTINGS).frames


def query(model):
    return np.asarray(open_model(model)[0].experts[0].load(make_mesh(), jnp.float32, gated=False)[QUERY])


@pytest.fixture(scope="module")
def run(wan_folder, tmp_path_factory):
    return lora_run(tmp_path_factory.mktemp("lora"), wan_folder)


@pytest.fixture(scope="module")
def exported(run, tmp_path_factory):
    return export(run, tmp_path_factory.mktemp("exported"))


def test_an_export_loads_whole_in_diffusers_and_gives_the_same_video(run, exported, wan_folder, tmp_path):
    assert {path.name for path in exported.iterdir()} == {"lora.safetensors", "jaxvideo.json"}
    oracle = WanPipeline.from_pretrained(wan_folder)
    oracle.load_lora_weights(exported, weight_name="lora.safetensors")
    loaded = [tensor.numpy() for name, tensor in oracle.transformer.state_dict().items() if "lora_" in name]
    stored = load_file(exported / "lora.safetensors").values()
    assert len(loaded) == 32 and {t.tobytes() for t in loaded} == {t.tobytes() for t in stored}
    expected = diffusers_video(oracle, "a cat", NOISE, **SETTINGS)
    assert pixel_gap(video(run), expected) <= 2
    assert pixel_gap(video(wan_folder, loras=[exported]), expected) <= 2
    assert pixel_gap(video(wan_folder), expected) > 20
    execute(["export", "--run", str(run), "--output", str(tmp_path), "--merge-lora"])
    assert pixel_gap(diffusers_video(tmp_path, "a cat", NOISE, **SETTINGS), expected) <= 2


def test_a_lora_written_by_peft_gives_the_same_video(wan_folder, tmp_path):
    oracle = WanPipeline.from_pretrained(wan_folder)
    targets, patterns = ["to_v", "to_out.0", "net.2", "time_proj"], {"rank_pattern": {"net.2": 2}}
    config = LoraConfig(
        r=4, lora_alpha=6, target_modules=targets, alpha_pattern={"to_v": 1}, lora_bias=True, **patterns
    )
    wrapped, generator = get_peft_model(oracle.transformer, config), torch.Generator().manual_seed(0)
    for tensor in (tensor for tensor in wrapped.parameters() if tensor.requires_grad):
        tensor.data.normal_(std=0.1, generator=generator)
    wrapped.save_pretrained(tmp_path / "peft")
    layers = {key.removeprefix("base_model.model."): t for key, t in get_peft_model_state_dict(wrapped).items()}
    oracle.save_lora_weights(tmp_path / "diffusers", layers, transformer_lora_adapter_metadata=config.to_dict())
    expected = diffusers_video(oracle, "a cat", NOISE, **SETTINGS)
    assert pixel_gap(video(wan_folder), expected) > 20
    for folder in ("peft", "diffusers"):
        assert pixel_gap(video(wan_folder, loras=[tmp_path / folder]), expected) <= 2


def test_a_distilled_sparse_lora_brings_its_settings_and_stacks(exported, wan_folder, tmp_path):
    run = lora_run(tmp_path / "run", wan_folder, seed=1, sparsity=0.5, tile=(2, 2, 2), **DISTILLED)
    fast = export(run, tmp_path / "fast")
    assert not any("gate" in key for key in load_file(fast / "lora.safetensors"))
    assert "diffusion_model.blocks.1.to_gate_compress.lora_B.weight" in load_file(fast / "lora.gate.safetensors")
    stacked = Pipeline.from_pretrained(wan_folder, loras=[fast, (exported, 0.5)])
    on_the_run = Pipeline.from_pretrained(run, loras=[(exported, 0.5)])
    assert stacked.record == on_the_run.record
    assert (stacked.record.timesteps, stacked.record.sparsity) == ((1000, 600), 0.5)
    assert pixel_gap(stacked("a cat", latents=NOISE).frames, on_the_run("a cat", latents=NOISE).frames) <= 1
    other = export(lora_run(tmp_path / "other", wan_folder, **DISTILLED | {"shift": 3}), tmp_path / "slow")
    with pytest.raises(InputError, match="fast and .*slow need different settings"):
        Pipeline.from_pretrained(wan_folder, loras=[fast, other])


def test_two_experts_keep_their_own_loras_and_weights(wan_folder, tmp_path):
    model = write_random_t2v_a14b(tmp_path / "model")
    run = lora_run(tmp_path / "run", model)
    folder, oracle = export(run, tmp_path / "lora"), WanPipeline.from_pretrained(model)
    oracle.load_lora_weights(folder, weight_name="lora.safetensors")
    oracle.load_lora_weights(folder, weight_name="lora_2.safetensors", load_into_transformer_2=True)
    expected = diffusers_video(oracle, "a cat", NOISE, **SETTINGS)
    family, record = open_model(run)
    weights = [expert.load(make_mesh(), jnp.float32, gated=False) for expert in family.experts]
    full = save_run(tmp_path / "full", family, record, weights)
    for frames in (
        video(run),
        video(full),
        video(model, loras=[folder]),
        video(model, loras=[folder / "lora.safetensors"], loras_2=[folder / "lora_2.safetensors"]),
        video(export(run, tmp_path / "merged", merge_lora=True)),
        diffusers_video(export(full, tmp_path / "whole"), "a cat", NOISE, **SETTINGS),
    ):
        assert pixel_gap(frames, expected) <= 2
    with pytest.raises(InputError, match="lora_2.safetensors is for expert 2, and this model has 1"):
        Pipeline.from_pretrained(wan_folder, loras=[folder])


def test_a_lora_on_a_run_stays_on_the_step_that_it_trained_on(run, wan_folder, tmp_path):
    family, record = open_model(run)
    weights = family.experts[0].load(make_mesh(), jnp.float32, gated=False)
    first = save_run(tmp_path / "first", family, record, [weights])
    on_full, on_lora = lora_run(tmp_path / "a", first), lora_run(tmp_path / "b", run)
    save_run(first, family, record, [weights | {QUERY: 0 * weights[QUERY]}], step=2)
    for second in (on_full, on_lora):  # both add the same adapter once more
        np.testing.assert_allclose(query(second), 2 * query(run) - query(wan_folder), atol=1e-6)
    shutil.rmtree(first / "checkpoints/1")
    with pytest.raises(InputError, match="needs the model that it was trained on.*no checkpoint of step 1"):
        open_model(on_full)
    shutil.rmtree(first)
    save_run(first, family, record, [weights | {QUERY: 0 * weights[QUERY]}])
    with pytest.raises(InputError, match="first have changed"):
        open_model(on_full)


def test_a_lora_on_replacement_weights_notices_when_they_change(run, wan_folder, tmp_path):
    files, override = TensorFiles(wan_folder / "transformer"), tmp_path / "mine.safetensors"
    tensors = {name: 2 * files.read(name) for name in files.shapes}
    save_file(tensors, override)
    trained = lora_run(tmp_path / "run", wan_folder, override)
    np.testing.assert_allclose(query(trained), query(run) + query(wan_folder), atol=1e-6)
    tensors["blocks.1.attn2.to_v.weight"] *= 1.001
    save_file(tensors, override)
    with pytest.raises(InputError, match="mine.safetensors have changed"):
        open_model(trained)


def test_a_run_on_an_int8_base_samples_on_it(wan_folder, tmp_path):
    weights = Pipeline.from_pretrained(lora_run(tmp_path, wan_folder, int8=True)).weights
    assert isinstance(weights[QUERY].base, Quantised)


def test_a_lora_and_a_model_are_not_mistaken_for_each_other(run, exported, dense_run, wan_folder, tmp_path):
    with pytest.raises(InputError, match="is a LoRA, not a whole model"):
        open_model(exported)
    with pytest.raises(InputError, match="is a run. Give it as the model"):
        Pipeline.from_pretrained(wan_folder, loras=[run])
    with pytest.raises(InputError, match="trained no LoRA"):
        dense_run.export(tmp_path, merge_lora=True)
