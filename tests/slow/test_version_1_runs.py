"""What commit 3eed038 stored gives the losses and the videos that it gave there."""

import numpy as np
import pytest

import jaxvideo
from jaxvideo.train.methods.finetune import Finetune
from tests.runs.version_1 import run_file, unpack

NOISE = np.random.default_rng(0).standard_normal((4, 2, 4, 4), np.float32)


class Mine(Finetune):
    pass


@pytest.mark.parametrize(
    ("name", "moved"), [("full", False), ("lora", False), ("dmd2", False), ("own-method", False), ("dmd2", True)]
)
def test_a_run_resumes_to_the_same_losses(tmp_path, name, moved):
    before = jaxvideo.Run(unpack(tmp_path, moved=moved) / name).metrics
    after = jaxvideo.fit(run_file(tmp_path, name), method=Mine() if name == "own-method" else None).metrics
    assert after[:2] == before[:2] and after[2]["step_time"] != before[2]["step_time"]
    for key in ("loss", "grad_norm"):
        assert [row[key] for row in after] == pytest.approx([row[key] for row in before], rel=1e-4)


@pytest.mark.parametrize("name", ["full", "lora", "dmd2"])
def test_a_run_and_its_export_sample_the_same_video(tmp_path, name):
    export = unpack(tmp_path) / f"{name}-export"
    model, loras = (tmp_path / "model", [export]) if name == "lora" else (export, [])
    for pipe in (jaxvideo.Run(tmp_path / name).pipeline(), jaxvideo.Pipeline.from_pretrained(model, loras=loras)):
        frames = pipe("a cat", latents=NOISE, steps=None if name == "dmd2" else 2).frames
        assert np.abs(frames.astype(int) - np.load(tmp_path / f"{name}.npy")).max() <= 2
