"""Writes the files beside it. Run it with jaxvideo 0.1.0 (commit 3eed038) first on PYTHONPATH: python make.py"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import jaxvideo
from jaxvideo.data import Loader, open_dataset
from tests.media.clips import gradient, save_clip

HERE = Path(__file__).absolute().parent
SIZE = {"height": 16, "width": 16, "num_frames": 33}
KD = {
    "models": {"student": {"init_from": "tiny-wan"}},
    "method": {"_target_": "kd", "teacher_inference_steps": 2, "student_sample_steps": 1},
    "training": {
        "data": {"data_path": "prompts", "global_batch_size": 2, "num_frames": 1, "num_height": 16, "num_width": 16},
        "loop": {"max_train_steps": 1},
        "checkpoint": {"output_dir": "run"},
    },
}


def add_clip(path, frames, caption):
    save_clip(path, frames).with_suffix(".txt").write_text(caption)


def describe(folder):
    loader = Loader(open_dataset(folder), batch_size=2, seed=0, max_text_length=8)
    return {"fingerprint": loader.fingerprint, "batches": [loader.ids(number) for number in range(8)]}


def main():
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        # Two passes, so that the rows are not stored in the order of their names, and one outlives its clip.
        for name, caption in ("z", "a red circle"), ("y", "a blue square"), ("gone", "a green circle"):
            add_clip(Path("clips", f"{name}.mp4"), gradient(16, 16, 5) + len(caption), caption)
        jaxvideo.preprocess("tiny-wan", "clips", "data", **SIZE)
        for path in Path("clips").glob("gone.*"):
            path.unlink()
        add_clip(Path("clips", "a.mp4"), gradient(16, 16, 5), "a red square")
        jaxvideo.preprocess("tiny-wan", "clips", "data", **SIZE)
        Path("prompts.txt").write_text("a red circle\na blue square\na green circle\n")
        jaxvideo.preprocess("tiny-wan", "prompts.txt", "prompts")
        jaxvideo.fit(jaxvideo.load_config(KD))

        for name in "clips", "data", "prompts", "run-trajectories":
            shutil.rmtree(HERE / name, ignore_errors=True)
            shutil.copytree(name, HERE / name, ignore=shutil.ignore_patterns(".*", "report.jsonl"))
        (HERE / "expected.json").write_text(json.dumps({name: describe(name) for name in ("data", "prompts")}) + "\n")


if __name__ == "__main__":
    main()
