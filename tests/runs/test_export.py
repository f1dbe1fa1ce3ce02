import json
import logging
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxvideo
from jaxvideo import InputError, Pipeline
from jaxvideo.runs import open_model
from jaxvideo.runs.fastvideo_settings import fastvideo_advice, fastvideo_config
from jaxvideo.runs.record import Causal
from tests.oracles import CHANNELS, diffusers_video, pixel_gap
from tests.training import snapshot, stored_state

NOISE = np.random.default_rng(0).standard_normal((CHANNELS, 3, 4, 6), np.float32)
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


def video(pipeline):
    return pipeline("a cat", latents=NOISE, steps=4).frames


def test_a_dense_export_gives_the_same_video_in_diffusers(runs, tmp_path):
    run = runs.fit(tmp_path / "run", {"pipeline.flow_shift": 6.0})
    expected = diffusers_video(run.export(tmp_path / "model"), "a cat", NOISE, steps=4, guidance=5.0)
    assert pixel_gap(video(run.pipeline()), expected) <= 2
    assert pixel_gap(video(Pipeline.from_pretrained(tmp_path / "model")), expected) <= 2
    assert pixel_gap(video(Pipeline.from_pretrained(runs.model)), expected) > 20
    files = [path for path in (tmp_path / "model").rglob("*") if path.is_file()]
    assert {(path.is_symlink(), path.stat().st_nlink) for path in files} == {(False, 1)}  # none is the base's too
    assert len({path.stat().st_mode for path in files}) == 1


def test_a_sparse_export_samples_as_its_run_does(sparse_run, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "jaxvideo"):
        exported = Pipeline.from_pretrained(sparse_run.export(tmp_path))
    assert "jaxvideo or FastVideo" in caplog.text
    assert (exported.record.sparsity, exported.record.tile) == (0.6, (2, 2, 2))
    assert load_file(tmp_path / WEIGHTS)["blocks.1.to_gate_compress.weight"].any()
    np.testing.assert_array_equal(video(exported), video(sparse_run.pipeline()))


@pytest.mark.parametrize(
    ("options", "step", "part"),
    [
        ({}, 6, "ema"),
        ({"weights": "live"}, 6, "weights"),
        ({"step": 2}, 2, "weights"),
        ({"step": 4, "dtype": "bfloat16"}, 4, "ema"),
    ],
)
def test_the_choice_of_weights(dense_run, tmp_path, options, step, part):
    exported = load_file(dense_run.export(tmp_path, **options) / WEIGHTS)["blocks.1.ffn.net.2.weight"]
    state = stored_state(dense_run.path, step)
    assert exported.dtype == options.get("dtype", "float32")
    np.testing.assert_array_equal(exported, state[part]["blocks.N.ffn.net.2.weight"][1].astype(exported.dtype))
    assert np.array_equal(state["ema"]["proj_out.bias"], state["weights"]["proj_out.bias"]) == (step < 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": 3}, r"It has: \[2, 4, 6\]"),
        ({"step": 2, "weights": "ema"}, "has no EMA"),
        ({"dtype": "int8"}, "'int8'"),
    ],
)
def test_what_is_not_there_is_refused(dense_run, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        dense_run.export(tmp_path / "model", **options)
    assert not list(tmp_path.iterdir())


def test_a_folder_is_never_overwritten(dense_run, runs):
    before = snapshot(runs.model)
    with pytest.raises(InputError, match="not empty"):
        dense_run.export(runs.model)
    assert snapshot(runs.model) == before


def test_a_damaged_checkpoint_is_named_and_leaves_no_export(dense_run, tmp_path):
    run = shutil.copytree(dense_run.path, tmp_path / "run")
    max((run / "checkpoints/6").rglob("*"), key=lambda path: path.stat().st_size).write_bytes(b"")
    with pytest.raises(InputError, match="checkpoints/6 is damaged"):
        jaxvideo.export(run, tmp_path / "model")
    assert list(tmp_path.iterdir()) == [run]


def test_the_space_check_counts_what_is_copied(dense_run, runs, tmp_path, monkeypatch):
    sizes = [file.stat().st_size for file in dense_run.export(tmp_path / "whole").rglob("*.safetensors")]
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=max(sizes) + min(sizes)))
    with pytest.raises(InputError, match="GiB free and needs .* for the export"):
        dense_run.export(tmp_path / "model")
    assert [path.name for path in tmp_path.iterdir()] == ["whole"]


def test_fastvideo_is_given_the_exports_own_settings(sparse_run, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "jaxvideo"):
        sparse_run.export(tmp_path / "small tiles")
    assert "FastVideo cannot sample this model, whose tiles are [2, 2, 2]" in caplog.text
    family, record = open_model(tmp_path / "small tiles")
    assert json.loads((tmp_path / "small tiles/fastvideo.json").read_text()) == fastvideo_config(record)

    distilled = {"solver": "renoise", "steps": 3, "timesteps": (1000, 757, 522), "guidance": 1, "shift": 8}
    record = record.changed("", tile=(4, 4, 4), sparsity=0.8, **distilled)
    assert shlex.split(fastvideo_advice(Path("it's"), family, record).splitlines()[1]) == [
        *["FASTVIDEO_ATTENTION_BACKEND=VIDEO_SPARSE_ATTN", "fastvideo", "generate", "--config", "it's/fastvideo.json"],
        *["--generator.model_path", "it's", "--request.prompt", "A PROMPT"],
    ]
    experimental = {"flow_shift": 8, "VSA_sparsity": 0.8, "dmd_denoising_steps": [1000, 757, 522]}
    assert fastvideo_config(record)["generator"]["pipeline"]["experimental"] == experimental

    warped = {"steps": 4, "timesteps": (1000, 937.5, 833.333, 625), "shift": 5, "sparsity": None}
    causal = record.model_copy(update=warped | {"causal": Causal(num_frames_per_block=3, local_attn_size=21)})
    steps = fastvideo_config(causal)["generator"]["pipeline"]["experimental"]["dmd_denoising_steps"]
    assert steps == [1000, 750, 500, 250]


def test_a_later_format_asks_for_an_upgrade(dense_run, tmp_path):
    record = dense_run.export(tmp_path) / "jaxvideo.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": 99, "novelty": 1}))
    with pytest.raises(InputError, match="format version 99.*Upgrade"):
        Pipeline.from_pretrained(tmp_path)
