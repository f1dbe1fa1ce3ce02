"""Runs that branch, roll back, move, stand on each other and diverge."""

import shutil
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
import pytest

import jaxvideo
from jaxvideo import InputError
from jaxvideo.errors import DivergenceError
from jaxvideo.runs import open_model
from jaxvideo.runs.folder import RunFolder
from jaxvideo.train.losses import Loss
from jaxvideo.train.methods import Method
from tests.training import assert_same_run, losses, random_rows, snapshot, stopped_copy, stored_state

STEPS = "training.loop.max_train_steps"
SOURCE = "training.checkpoint.resume_from_checkpoint"


@pytest.fixture
def stopped(dense_run, tmp_path):
    return stopped_copy(dense_run, tmp_path / "run")


def test_the_advice_to_roll_back_works_and_derived_files_follow(runs, dense_run, stopped):
    exporting = {
        "callbacks.validation": {"data_path": str(runs.data), "loss_rows": 4, "every_steps": 2, "run_at_start": False},
        "training.checkpoint.save_inference_checkpoint_on_validation": True,
        "training.checkpoint.inference_checkpoint_dtype": "float32",
    }
    runs.fit(stopped.path, exporting)
    assert (stopped.path / "inference/6").exists() and (stopped.path / "validation/6").exists()
    back = exporting | {SOURCE: str(stopped.checkpoints / "2")}
    back |= {"training.optimizer.learning_rate": 0.1, "training.checkpoint.reset_lr_on_resume": True}
    with pytest.raises(InputError, match="has trained to step 6.* move the later checkpoints out of"):
        runs.fit(stopped.path, back)
    for step in "46":
        (stopped.checkpoints / step).rename(stopped.path / f"abandoned-{step}")
    runs.fit(stopped.path, back | {STEPS: 4})
    run = runs.fit(stopped.path, back | {STEPS: 4})  # the same command still restarts
    assert [[path.name for path in run.path.glob(f"{name}/[!2]")] for name in ("inference", "validation")] == [
        ["4"]
    ] * 2
    exported = dict(open_model(run.path / "inference/4")[0].experts[0].tensors())["proj_out.weight"]
    np.testing.assert_array_equal(exported, stored_state(run.path)["ema"]["proj_out.weight"])
    assert np.abs(exported - stored_state(dense_run.path, 4)["ema"]["proj_out.weight"]).max() > 0.01


def test_a_project_that_has_moved_exports_and_resumes(runs, dense_run, tmp_path):
    base = shutil.copytree(runs.model, tmp_path / "old/models/base")
    runs.fit(tmp_path / "old/runs/a", {"models.student.init_from": str(base), STEPS: 3})
    run = jaxvideo.Run((tmp_path / "old").rename(tmp_path / "new") / "runs/a")
    other = run.export(tmp_path / "export")
    with pytest.raises(InputError, match="models.student.init_from was .*new/models/base and is .*export"):
        runs.fit(run.path, {"models.student.init_from": str(other)})
    assert_same_run(runs.fit(run.path, {"models.student.init_from": str(tmp_path / "new/models/base")}), dense_run)


def test_a_lora_keeps_the_checkpoint_that_it_stands_on_and_exports_without_it(runs, stopped, tmp_path):
    lora = {"models.student": {"init_from": str(stopped.path), "lora": {"enable": True, "rank": 2}}, STEPS: 1}
    run = runs.fit(tmp_path / "lora", lora)
    thinning = {"training.checkpoint.checkpoints_total_limit": 1}
    runs.fit(stopped.path, thinning)
    assert stopped.steps() == [4, 6]
    merged = run.export(tmp_path / "merged", merge_lora=True)
    name, weights = "proj_out.weight", dict(open_model(merged)[0].experts[0].tensors())
    np.testing.assert_array_equal(weights[name], stored_state(stopped.path, 4)["ema"][name])
    next(stopped.checkpoints.glob("4/used-by-*.txt")).unlink()
    runs.fit(stopped.path, thinning | {STEPS: 7})
    assert stopped.steps() == [7]
    assert (run.export(tmp_path / "adapter") / "lora.safetensors").exists()


def test_a_new_folder_can_branch_from_a_checkpoint_and_restart_without_it(runs, dense_run, stopped, tmp_path):
    runs.fit(tmp_path / "branch", {SOURCE: str(stopped.checkpoints / "4"), STEPS: 5})
    with pytest.raises(InputError, match="did not begin from there"):
        runs.fit(tmp_path / "branch", {SOURCE: str(stopped.checkpoints / "2")})
    shutil.rmtree(stopped.path)
    assert losses(runs.fit(tmp_path / "branch", {SOURCE: f"{stopped.path}/"})) == losses(dense_run)[4:]


def test_one_folder_holds_one_runs_validation_wherever_that_run_moves(runs, tmp_path):
    def fit(name, steps, folder="videos"):
        only_loss = {"data_path": str(runs.data), "loss_rows": 4, "output_dir": str(tmp_path / folder)}
        return runs.fit(tmp_path / name, {"callbacks.validation": only_loss, "training.loop.max_train_steps": steps})

    fit("first", 1).path.rename(tmp_path / "moved")
    before = snapshot(tmp_path / "videos")
    with pytest.raises(InputError, match="videos holds the validation of another run, at .*first"):
        fit("second", 1)
    assert snapshot(tmp_path / "videos") == before
    fit("second", 1, "others")
    fit("moved", 2)
    assert sorted(path.parent.name for path in tmp_path.glob("videos/*/samples.json")) == ["0", "1", "2"]


class Overflowing(Method):
    """Like DMD2 with a teacher that overflows: the student's every update is not finite, and the critic's are."""

    roles: ClassVar[tuple[str, ...]] = ("student", "critic")

    def losses(self, setup):
        def loss(networks, batch):
            return jnp.mean(networks.learner(batch.latents, jnp.full((len(batch.text), 1), 500.0), batch.text) ** 2)

        return [Loss("student", lambda *given: loss(*given) * jnp.inf, every=2), Loss("critic", loss)]


@pytest.mark.parametrize(("steps", "count"), [(30, 10), (5, 2)])
def test_a_healthy_critic_does_not_hide_a_student_that_never_moves(runs, tmp_path, steps, count):
    settings = {"training.data.global_batch_size": 1, "training.loop.max_train_steps": steps}
    with pytest.raises(DivergenceError, match=f"{count} steps in a row of the student"):
        runs.fit(tmp_path, settings, dataset=random_rows(1, (4, 1, 2, 2)), method=Overflowing())
    state = stored_state(tmp_path, role=None)
    assert state["student"]["updates"] == 0 and state["critic"]["updates"] == RunFolder(tmp_path).steps()[-1]
