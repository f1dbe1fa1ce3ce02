"""A whole run on a dataset that changes under it."""

import json

import pytest

import jaxvideo
from jaxvideo.data import Loader, repack
from jaxvideo.errors import InputError
from tests.media.clips import gradient
from tests.preprocessing.helpers import add_clip

SETTINGS = {"height": 16, "width": 32, "num_frames": 5, "fps": 12}


def test_a_run_outlasts_preprocessing_resumes_on_equal_data_and_exports_its_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(4):
        add_clip(tmp_path / "clips" / f"{number}.mp4", gradient(16, 32, 9) + 9 * number, "a red circle")

    def preprocess(first_caption):
        (tmp_path / "clips" / "0.txt").write_text(first_caption)
        jaxvideo.preprocess("tiny-wan", "clips", "data", **SETTINGS)

    def fit(output, steps, data="data"):
        training = {"data": {"data_path": data, "global_batch_size": 4}, "loop": {"max_train_steps": steps}}
        tree = {"models": {"student": {"init_from": "tiny-wan"}}, "training": training}
        return jaxvideo.fit(jaxvideo.load_config(tree, {"training.checkpoint.output_dir": output}))

    preprocess("a red circle")
    unbroken = [row["loss"] for row in fit("unbroken", 3).metrics]
    with monkeypatch.context() as patch:
        batches = Loader.batches
        patch.setattr(Loader, "batches", lambda *given, **named: preprocess("a square") or batches(*given, **named))
        fit("run", 2)
    with pytest.raises(InputError, match="data has changed"):
        fit("run", 3)
    preprocess("a red circle")
    repack("data", "copy")
    run = fit("run", 3, "copy/")
    assert [row["loss"] for row in run.metrics] == unbroken

    record = json.loads((run.export("model") / "jaxvideo.json").read_text())
    assert {name: record[name] for name in SETTINGS} == SETTINGS
