"""Knowing a released model, and telling one encoder's weights from another's."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxvideo import InputError, Pipeline
from jaxvideo.models.families import open_family, outline_released
from jaxvideo.models.folder import INDEX, ModelFolder
from jaxvideo.models.signatures import same_weights
from jaxvideo.runs import open_model
from jaxvideo.runs.record import SamplingRecord

FASTWAN_5B = "FastWan2.2-TI2V-5B-FullAttn-Diffusers"


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("place", "link", "index", "expected"),
    [
        (f"models--FastVideo--{FASTWAN_5B}/snapshots/ab12", None, {}, (3, 1, 24)),
        ("blob", FASTWAN_5B, {}, (3, 1, 24)),
        ("FastWan2.2-TI2V-5B-Diffusers", "latest", {}, (3, 1, 24)),
        ("mine", None, {"_name_or_path": "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"}, (50, 3, 16)),
        ("mine", None, {"_class_name": "WanDMDPipeline", "expand_timesteps": True}, (3, 1, 24)),
        ("Wan2.1-T2V-1.3B-Diffusers", None, {"_class_name": "WanDMDPipeline"}, (3, 1, 16)),
        ("mine", None, {"expand_timesteps": True}, (50, 5, 24)),
        (f"{FASTWAN_5B}/my-finetune", None, {}, (50, 5, 16)),
    ],
)
def test_a_released_model_is_known_wherever_it_lies(wan_folder, tmp_path, place, link, index, expected):
    edit((folder := shutil.copytree(wan_folder, tmp_path / place)) / INDEX, **index)
    if link:
        (tmp_path / link).symlink_to(folder)
    record = Pipeline.from_pretrained(tmp_path / (link or place)).record
    assert (record.steps, record.guidance, record.fps) == expected


@pytest.mark.parametrize(
    ("released", "stored_shift", "expected"),
    [
        ("T2V-A14B", 3, (12, 40, 480)),
        ("I2V-A14B", 3, (5, 40, 480)),
        ("TI2V-5B", 5, (5, 50, 704)),
        ("T2V-A14B", 7, (7, 50, 480)),
    ],
)
def test_a_renamed_wan_2_2_is_known_by_its_configs(wan_folder, tmp_path, released, stored_shift, expected):
    shapes = outline_released(f"Wan-AI/Wan2.2-{released}-Diffusers").folder
    for file in (INDEX, "vae/config.json", "transformer/config.json", "transformer_2/config.json"):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text(json.dumps(shapes.config(file) | {"_class_name": "WanTransformer3DModel"}))
    edit(
        shutil.copytree(wan_folder / "scheduler", tmp_path / "scheduler") / "scheduler_config.json",
        flow_shift=stored_shift,
    )
    record = SamplingRecord.of(open_family(ModelFolder.find(tmp_path)))
    assert (record.shift, record.steps, record.height) == expected


def test_a_distilled_ltx_is_known_in_the_hub_cache(ltx_folders, tmp_path):
    snapshot = shutil.copytree(ltx_folders("2.0"), tmp_path / "models--FastVideo--LTX2-Distilled-Diffusers/snapshots/1")
    assert open_model(snapshot)[1].steps == 8


@pytest.mark.parametrize("part", ["vae", "text_encoder"])
def test_a_signature_survives_rounding_and_tells_other_weights(wan_folder, tmp_path, part):
    shutil.copytree(wan_folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = {name: one for file in (wan_folder / part).glob("*.safetensors") for name, one in load_file(file).items()}
    original = open_model(wan_folder)[0].signature(part)

    def matches(changed):
        save_file(tensors | changed, tmp_path / "model" / part / "model.safetensors")
        return same_weights(open_model(tmp_path / "model")[0].signature(part), original)

    for dtype in (np.float16, ml_dtypes.bfloat16):
        assert matches({name: tensor.astype(dtype) for name, tensor in tensors.items()})
    assert matches({name: -tensor for name, tensor in tensors.items() if name.startswith("decoder.")})
    for name in np.random.default_rng(0).choice([name for name in tensors if name.startswith("encoder.")], 5):
        assert not matches({name: 1.05 * tensors[name]})
    assert not same_weights(original, "not a signature")


@pytest.mark.parametrize(
    "file", [INDEX, "transformer/config.json", "vae/config.json", "scheduler/scheduler_config.json"]
)
@pytest.mark.parametrize(
    "text", ["[" * 100_000, '{"a": ' + "9" * 5000 + "}", "[]", '{"a": ' + "[" * 900 + "]" * 900 + "}"], ids=len
)
def test_a_broken_json_file_is_named(wan_folder, tmp_path, file, text):
    folder = shutil.copytree(wan_folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / file).write_text(text)
    with pytest.raises(InputError, match=file):
        open_model(folder)
