import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxvideo import InputError, Pipeline
from jaxvideo.models import tensors
from jaxvideo.models.tensors import TensorFiles, write_tensors
from jaxvideo.runs import open_model
from jaxvideo.sharding import make_mesh


def read_all(directory):
    return {name: array for path in directory.glob("*.safetensors") for name, array in load_file(path).items()}


def edited(wan_folder, target, edit):
    shutil.copytree(wan_folder, target, ignore=lambda folder, names: names if folder.endswith("transformer") else [])
    stored = read_all(wan_folder / "transformer")
    edit(stored)
    write_tensors(target / "transformer", stored.items())
    shutil.copy(wan_folder / "transformer/config.json", target / "transformer")
    return target


def add_gate(stored):
    rng = np.random.default_rng(0)
    for layer in range(2):
        stored[f"blocks.{layer}.to_gate_compress.weight"] = rng.standard_normal((64, 64), np.float32)
        stored[f"blocks.{layer}.to_gate_compress.bias"] = rng.standard_normal(64, np.float32)


def test_each_device_reads_only_its_shard(wan_folder, monkeypatch):
    name, read, sizes = "blocks.N.ffn.net.0.proj.weight", TensorFiles.read, []

    def spy(self, stored, index=()):
        sizes.append((block := read(self, stored, index)).shape)
        return block

    monkeypatch.setattr(TensorFiles, "read", spy)
    weight = TensorFiles(wan_folder / "transformer").load({name: (2, 96, 64)}, make_mesh(2, 2, 2), jnp.float32)[name]
    assert set(sizes) == {(24, 64)}
    assert weight.addressable_shards[0].data.shape == (2, 24, 64)
    np.testing.assert_array_equal(weight[1], read_all(wan_folder / "transformer")["blocks.1.ffn.net.0.proj.weight"])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda stored: stored.pop("blocks.1.attn2.to_k.bias"), "missing: blocks.1.attn2.to_k.bias"),
        (lambda stored: stored.update(stray=np.zeros(3)), "unexpected: stray"),
        (lambda stored: stored.update({"proj_out.bias": np.zeros(3)}), r"proj_out.bias is \[3\], not \[16\]"),
    ],
)
def test_a_wrong_tensor_is_named(wan_folder, tmp_path, edit, message):
    with pytest.raises(InputError, match=message):
        Pipeline.from_pretrained(edited(wan_folder, tmp_path / "model", edit))


def test_a_cut_file_is_named(wan_folder, tmp_path):
    file = edited(wan_folder, tmp_path / "model", len) / "transformer/diffusion_pytorch_model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(InputError, match=f"{file} is missing or damaged"):
        Pipeline.from_pretrained(tmp_path / "model")


def test_fastwan_loads_its_gate_and_its_published_settings(wan_folder, tmp_path):
    folder = edited(wan_folder, tmp_path / "FastWan2.1-T2V-1.3B-Diffusers", add_gate)
    pipeline = Pipeline.from_pretrained(folder)
    assert (pipeline.record.sparsity, pipeline.record.timesteps, pipeline.record.shift) == (0.8, (1000, 757, 522), 8)
    stored = read_all(folder / "transformer")["blocks.1.to_gate_compress.weight"]
    np.testing.assert_array_equal(pipeline.weights["blocks.N.to_gate_compress.weight"][1], stored)
    with pytest.raises(InputError, match="distilled for 3 steps"):
        pipeline("a cat", steps=50)
    # Under another name nothing says how sparse it is, but its gate must still count.
    assert Pipeline.from_pretrained(folder.rename(tmp_path / "mine")).record.sparsity == 0


def test_shards_hold_views_and_bfloat16_faithfully(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "_SHARD_BYTES", 100)
    stacked = np.arange(60, dtype=np.float32).reshape(3, 4, 5).transpose(0, 2, 1)
    write_tensors(tmp_path, [("blocks.N.w", stacked), ("b", np.arange(4).astype(jnp.bfloat16))])
    assert len(list(tmp_path.glob("*-of-00003.safetensors"))) == 3
    loaded = TensorFiles(tmp_path).load({"blocks.N.w": stacked.shape, "b": (4,)}, make_mesh(), jnp.float32)
    np.testing.assert_array_equal(loaded["blocks.N.w"], stacked)
    np.testing.assert_array_equal(loaded["b"], [0, 1, 2, 3])


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model_index.json", {"boundary_ratio": 0.875}, "transformer_2/config.json"),
        ("transformer/config.json", {"image_dim": 1280}, "Wan 2.1 image-to-video model, which needs CLIP"),
        ("transformer/config.json", {"_class_name": "FluxTransformer2DModel"}, "is a FluxTransformer2DModel"),
        ("transformer/config.json", {"num_layers": 10**9}, "num_layers: .*1024"),
        ("transformer/config.json", {"patch_size": [1, 0, 0]}, "patch_size.1: .*greater than 0"),
        ("scheduler/scheduler_config.json", {"solver_order": 3}, "solver_order is 3"),
        ("scheduler/scheduler_config.json", {"_class_name": "DDIMScheduler"}, "DDIMScheduler is not supported"),
    ],
)
def test_models_that_would_sample_wrongly_are_refused(wan_folder, tmp_path, file, change, message):
    path = shutil.copytree(wan_folder, tmp_path / "model") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=message):
        open_model(tmp_path / "model")
