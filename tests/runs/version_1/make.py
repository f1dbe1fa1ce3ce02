"""Writes runs.tar.xz: a very small model, its data, and the runs and exports that commit 3eed038 makes of them.

Run it with that commit's package and tests first on the path, in an environment that has the test extra:

    PYTHONPATH=CHECKOUT_OF_3eed038 python tests/runs/version_1/make.py

Each run took four steps. Its last checkpoint is then removed, so that a later release can take steps 3 and 4 again.
"""

import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np

import jaxvideo
from jaxvideo.data import open_writer
from jaxvideo.runs.checkpoints import VERSION
from jaxvideo.train.methods.finetune import Finetune
from tests.oracles import random_transformer, random_vae, write_random_wan
from tests.training import random_rows

DMD2 = {"_target_": "dmd2", "rollout_mode": "data_latent", "generator_update_interval": 2}
RUNS = {
    "full": {},
    "lora": {"models.student.lora": {"enable": True, "rank": 2, "alpha": 5}, "callbacks.ema": {"decay": 0.5}},
    "dmd2": {"method": DMD2, "callbacks.ema": {"decay": 0.5}, "callbacks.collapse_watch.every_steps": 0},
    "own-method": {},
}


class Mine(Finetune):
    pass


def write_inputs(root):
    transformer = random_transformer(num_attention_heads=1, attention_head_dim=12, freq_dim=8, ffn_dim=16, num_layers=1)
    write_random_wan(root / "model", transformer=transformer, vae=random_vae(base_dim=2, dim_mult=[1, 1, 1, 1]))
    rows = random_rows(8, (4, 2, 4, 4))
    for name, own in (("a", rows[5:]), ("b", rows[:5])):
        with open_writer(root / f"data/{name}.parquet", model="random") as writer:
            for row in own:
                writer.write(row)


def write_run(root, name):
    training = {
        "data": {"data_path": str(root / "data"), "global_batch_size": 2, "training_cfg_rate": 0.3},
        "optimizer": {"learning_rate": 1e-2},
        "loop": {"max_train_steps": 4},
        "checkpoint": {"output_dir": str(root / name), "training_state_checkpointing_steps": 2},
        "distributed": {"mesh": {}},
    }
    tree = {"models": {"student": {"init_from": str(root / "model")}}, "training": training}
    (root / f"{name}.json").write_text(json.dumps({"tree": tree, "overrides": RUNS[name]}))
    run = jaxvideo.fit(jaxvideo.load_config(tree, RUNS[name]), method=Mine() if name == "own-method" else None)
    shutil.rmtree(root / name / "checkpoints/4")
    if name != "own-method":
        run.export(root / f"{name}-export")
        noise = np.random.default_rng(0).standard_normal((4, 2, 4, 4), np.float32)
        np.save(
            root / f"{name}.npy", run.pipeline()("a cat", latents=noise, steps=None if name == "dmd2" else 2).frames
        )


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    assert VERSION == 1, "this must run with commit 3eed038"
    with tempfile.TemporaryDirectory(prefix="jaxvideo-") as folder:
        write_inputs(root := Path(folder))
        for name in RUNS:
            write_run(root, name)
        (root / "root.txt").write_text(folder)
        with tarfile.open(Path(__file__).with_name("runs.tar.xz"), "w:xz") as archive:
            archive.add(root, ".", filter=anonymous)
