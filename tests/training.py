"""A small dataset and run for the tests of training and of what it stores."""

import shutil

import jax
import numpy as np
from orbax.checkpoint import v1 as ocp

import jaxvideo
from jaxvideo.data import open_writer
from jaxvideo.runs.folder import RunFolder
from tests.oracles import CHANNELS, TEXT_WIDTH

LATENT_SHAPE = (CHANNELS, 3, 10, 6)  # 45 tokens: odd, and ragged in any tile
SPARSE = {"training.vsa.sparsity": 0.6, "training.vsa.tile": [2, 2, 2]}


def random_rows(count=10, shape=LATENT_SHAPE, seed=0):
    rng = np.random.default_rng(seed)
    return [
        {
            "id": f"clip{number}",
            "vae_latent": 1.5 * rng.standard_normal(shape, np.float32),
            "text_embedding": rng.standard_normal((3 + number % 4, TEXT_WIDTH), np.float32),
        }
        for number in range(count)
    ]


def write_rows(folder, rows):
    with open_writer(folder / "rows.parquet", model="random") as writer:
        for row in rows:
            writer.write(row)
    return folder


class Runs:
    """Variations on one run. Those that differ only in values share one compiled step."""

    def __init__(self, model, data):
        self.model, self.data = model, data

    def config(self, output, overrides=None):
        tree = {
            "models": {"student": {"init_from": str(self.model)}},
            "training": {
                "distributed": {"mesh": {}},
                "data": {"data_path": str(self.data), "global_batch_size": 4, "training_cfg_rate": 0.3, "seed": 5},
                "optimizer": {"learning_rate": 1e-3, "weight_decay": 0.01},
                "loop": {"max_train_steps": 6},
                "checkpoint": {"output_dir": str(output)},
            },
            "callbacks": {"ema": {"decay": 0.5, "start_iter": 3}},
        }
        return jaxvideo.load_config(tree, overrides)

    def fit(self, output, overrides=None, **arguments):
        return jaxvideo.fit(self.config(output, overrides), **arguments)


def losses(run):
    return [row["loss"] for row in run.metrics]


def stored_state(path, step=None, role="student"):
    """Every tensor of one role, or with None of all roles, on the host, read with plain orbax."""
    folder = path / "checkpoints" / str(step or RunFolder(path).steps()[-1])
    state = ocp.load(folder, jax.tree.map(lambda _: np.ndarray, ocp.metadata(folder).metadata))
    return state[role] if role else state


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_run(run, unbroken):
    assert losses(run) == losses(unbroken)
    jax.tree.map(np.testing.assert_array_equal, stored_state(run.path), stored_state(unbroken.path))


def stopped_copy(dense_run, folder):
    """The dense run as a kill after its fifth step would leave it: lines past the checkpoint, and half a save."""
    run = RunFolder(shutil.copytree(dense_run.path, folder))
    (run.checkpoints / "6").rename(run.checkpoints / "6.orbax-checkpoint-tmp")
    run.metrics_file.write_text(run.metrics_file.read_text()[:-40])
    return run
