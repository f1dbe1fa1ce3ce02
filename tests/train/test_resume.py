import shutil
import signal

import pytest

import jaxvideo
from jaxvideo import InputError
from jaxvideo.runs.folder import RunFolder
from jaxvideo.train import fit as fitting
from jaxvideo.train.methods.finetune import Finetune
from jaxvideo.train.trainer import Trainer
from tests.training import (
    SPARSE,
    assert_same_run,
    losses,
    random_rows,
    snapshot,
    stopped_copy,
    write_rows,
)

STEPS = "training.loop.max_train_steps"
SOURCE = "training.checkpoint.resume_from_checkpoint"


@pytest.fixture
def stopped(dense_run, tmp_path):
    return stopped_copy(dense_run, tmp_path / "run")


def test_a_killed_run_resumes_bit_for_bit(runs, dense_run, stopped):
    assert_same_run(runs.fit(stopped.path), dense_run)


def test_an_interrupt_saves_and_the_run_resumes_bit_for_bit(runs, sparse_run, tmp_path, monkeypatch):
    """It stops before the EMA starts, where the test above stops after."""
    advance = Trainer.advance

    def interrupt_second_step(trainer, batch):
        if trainer.step == 1:
            signal.raise_signal(signal.SIGINT)
        return advance(trainer, batch)

    monkeypatch.setattr(Trainer, "advance", interrupt_second_step)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    with pytest.raises(KeyboardInterrupt):
        runs.fit(tmp_path, SPARSE)
    assert RunFolder(tmp_path).steps() == [2]
    assert_same_run(runs.fit(tmp_path, SPARSE), sparse_run)


def test_a_run_resumes_on_another_mesh(runs, dense_run, stopped):
    run = runs.fit(stopped.path, {"training.distributed.mesh": {"data": 2, "fsdp": 2, "sequence": 2}})
    assert losses(run) == pytest.approx(losses(dense_run), abs=1e-4)


def test_an_edited_config_yaml_is_compared_with_the_checkpoint(stopped):
    stopped.config_file.write_text(stopped.config_file.read_text().replace("seed: 5", "seed: 6"))
    with pytest.raises(InputError, match="training.data.seed was 5 and is 6"):
        jaxvideo.fit(jaxvideo.load_config(stopped.config_file, {"training.checkpoint.output_dir": str(stopped.path)}))


class Mine(Finetune):
    scale: float = 1.0


def test_a_run_knows_a_method_of_the_users_own(runs, stopped, tmp_path):
    with pytest.raises(InputError, match="method._target_ was finetune and is custom"):
        runs.fit(stopped.path, method=Mine())
    run = runs.fit(tmp_path / "mine", {STEPS: 1}, method=Mine())
    with pytest.raises(InputError, match="method._target_ was custom and is finetune"):
        runs.fit(run.path)
    with pytest.raises(InputError, match="method.settings.scale was 1.0 and is 2.0"):
        runs.fit(run.path, method=Mine(scale=2))
    stored = jaxvideo.load_config(run.path / "config.yaml", {STEPS: 2})
    with pytest.raises(InputError, match=r"jaxvideo.fit\(config, method=Mine\("):
        jaxvideo.fit(stored)
    assert len(jaxvideo.fit(stored, method=Mine()).metrics) == 2


def test_the_checkpoint_is_chosen_under_the_lock(runs, dense_run, stopped, monkeypatch):
    """The run before this one saves once more as it ends."""
    claimed = RunFolder.claimed

    def save_then_release(run):
        (run.checkpoints / "6.orbax-checkpoint-tmp").rename(run.checkpoints / "6")
        return claimed(run)

    monkeypatch.setattr(RunFolder, "claimed", save_then_release)
    monkeypatch.setattr(Trainer, "advance", lambda *_: pytest.fail("it went on from step 4"))
    runs.fit(stopped.path)


def test_a_run_that_began_during_the_checks_is_not_overwritten(runs, dense_run, tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "check_space", lambda *_: shutil.copytree(dense_run.path, tmp_path / "run"))
    with pytest.raises(InputError, match="Another process has started a run"):
        runs.fit(tmp_path / "run")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"training.data.seed": 6}, "training.data.seed was 5 and is 6"),
        ({"training.optimizer.learning_rate": 0.5}, "learning_rate was 0.001 and is 0.5.*reset_lr_on_resume"),
        ({"training.data.global_batch_size": 8}, "global_batch_size was 4 and is 8"),
        ({"callbacks.ema": None}, "callbacks.ema.decay was 0.5 and is unset"),
        (SPARSE, "training.vsa.sparsity was 0.0 and is 0.6"),
        ({SOURCE: "no/such/run"}, "resume_from_checkpoint is no/such/run, .* did not begin from there"),
        ({STEPS: 3}, "past training.loop.max_train_steps"),
    ],
)
def test_another_run_is_refused_by_key_and_changes_nothing(runs, stopped, overrides, message):
    before = snapshot(stopped.path)
    with pytest.raises(InputError, match=message):
        runs.fit(stopped.path, overrides)
    assert snapshot(stopped.path) == before


def test_changed_data_or_a_second_process_is_refused(runs, stopped, tmp_path):
    with pytest.raises(InputError, match="data has changed"):
        runs.fit(stopped.path, dataset=random_rows(11))
    with stopped.claimed(), pytest.raises(InputError, match="Another process"):
        runs.fit(stopped.path)


def test_the_rate_may_be_reset_on_purpose(runs, stopped):
    run = runs.fit(
        stopped.path, {"training.optimizer.learning_rate": 1e-4, "training.checkpoint.reset_lr_on_resume": True}
    )
    assert [row["learning_rate"] for row in run.metrics] == [1e-3] * 4 + [1e-4] * 2


def test_a_longer_run_keeps_the_decay_that_it_began_with(runs, tmp_path):
    data = write_rows(tmp_path / "data", random_rows(4))
    settings = {"callbacks.ema.decay": None, "training.data.data_path": str(data)}
    runs.fit(tmp_path / "run", settings | {STEPS: 20})
    assert len(runs.fit(tmp_path / "run", settings | {STEPS: 22}).metrics) == 22
    assert "decay: 0.5\n" in (tmp_path / "run/config.yaml").read_text()


def test_timed_and_scheduled_checkpoints_are_thinned_separately(runs, tmp_path):
    saving = {"every_minutes": 1e-9, "training_state_checkpointing_steps": 3, "checkpoints_total_limit": 3}
    runs.fit(tmp_path, {f"training.checkpoint.{key}": value for key, value in saving.items()} | {STEPS: 10})
    assert RunFolder(tmp_path).steps() == [6, 7, 8, 9, 10]
