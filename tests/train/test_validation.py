import errno
import json
import os
import shutil

import av
import jax
import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

from jaxvideo import InputError, Pipeline, preprocess
from jaxvideo.models.text import T5TextEncoder
from jaxvideo.runs.folder import RunFolder
from jaxvideo.storage import reporting_full_disk
from jaxvideo.train import tracking, validation
from jaxvideo.train.methods.finetune import Finetune
from tests.oracles import pixel_gap
from tests.training import losses, random_rows, write_rows

SIZE = {"num_frames": 9, "height": 32, "width": 48}
TRACKERS = {"training.tracker.trackers": ["wandb", "tensorboard"]}


def frames_of(path):
    with av.open(path) as file:
        return np.array([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("held-out")
    prompts = [{"caption": "a cat <b>"} | SIZE, {"caption": "a dog", "num_inference_steps": 1, "seed": 9} | SIZE]
    (folder / "prompts.json").write_text(json.dumps({"data": prompts}))
    return {
        "callbacks.validation": {
            "dataset_file": str(folder / "prompts.json"),
            "data_path": str(write_rows(folder, random_rows(8, seed=1))),
            "loss_rows": 8,
            "every_steps": 2,
            "sampling_steps": [2, 3],
            "guidance_scale": 2.0,
        },
        "training.checkpoint.save_inference_checkpoint_on_validation": True,
        "training.checkpoint.inference_checkpoints_total_limit": 2,
    }


@pytest.fixture(scope="module")
def run(runs, settings, tmp_path_factory):
    """Stopped after step 4 and resumed, with both trackers."""
    folder = tmp_path_factory.mktemp("validated")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp("wandb")))
        runs.fit(folder, settings | TRACKERS | {"training.loop.max_train_steps": 4})
        return runs.fit(folder, settings | TRACKERS)


def test_validation_does_not_change_training(run, dense_run):
    assert losses(run) == losses(dense_run)


def test_each_prompt_is_sampled_with_its_own_settings(run):
    assert sorted(path.name for path in (run.path / "validation").iterdir()) == ["0", "2", "4", "6"]
    indexes = [json.loads((run.path / f"validation/{step}/samples.json").read_text()) for step in (2, 6)]
    assert [index["weights"] for index in indexes] == ["live", "ema"]
    made = [(s["caption"], s["steps"], s["seed"], s["guidance"]) for s in indexes[1]["samples"]]
    assert made == [("a cat <b>", 2, 5, 2.0), ("a cat <b>", 3, 5, 2.0), ("a dog", 1, 9, 2.0)]


def test_generating_from_the_run_reproduces_its_validation_video(run, tmp_path):
    again = run.pipeline()("a cat <b>", steps=3, guidance=2.0, seed=5, **SIZE).save(tmp_path / "again.mp4")
    assert pixel_gap(frames_of(again), frames_of(run.path / "validation/6/prompt000-steps3-seed5.mp4")) == 0
    assert pixel_gap(frames_of(again), frames_of(run.path / "validation/0/prompt000-steps3-seed5.mp4")) > 20


def test_only_the_newest_inference_checkpoints_stay(run):
    assert sorted(path.name for path in (run.path / "inference").iterdir()) == ["4", "6"]
    name = "blocks.N.attn1.to_q.weight"
    exported = Pipeline.from_pretrained(run.path / "inference/6").weights[name]
    np.testing.assert_array_equal(exported, run.pipeline().weights[name].astype("bfloat16").astype("float32"))


def test_the_held_out_loss_moves_only_with_the_model_on_any_mesh(runs, run, settings, tmp_path):
    start = json.loads((run.path / "validation/0/samples.json").read_text())["validation_loss"]
    assert [row["step"] for row in run.metrics if row.get("validation_loss", start) < start] == [2, 4, 6]
    still = {"training.optimizer.learning_rate": 1e-30, "training.loop.max_train_steps": 2}
    mesh = {"training.distributed.mesh": {"data": 2, "fsdp": 2, "sequence": 2}}
    assert runs.fit(tmp_path, settings | still | mesh).metrics[-1]["validation_loss"] == pytest.approx(start, abs=1e-5)
    video = "validation/0/prompt001-steps1-seed9.mp4"
    assert np.abs(frames_of(tmp_path / video).astype(int) - frames_of(run.path / video)).mean() < 2


def test_a_validation_cut_short_is_done_on_resume(runs, run, settings, tmp_path):
    folder = shutil.copytree(run.path, tmp_path / "run", ignore=shutil.ignore_patterns("wandb"))
    shutil.rmtree(folder / "validation/6")
    runs.fit(folder, settings)
    assert (folder / "validation/6/samples.json").read_text() == (run.path / "validation/6/samples.json").read_text()


def test_a_finished_run_without_its_checkpoints_keeps_its_exports(runs, run, settings, tmp_path):
    folder = shutil.copytree(run.path, tmp_path / "run", ignore=shutil.ignore_patterns("wandb"))
    for checkpoint in folder.glob("checkpoints/*"):
        shutil.rmtree(checkpoint)
    with pytest.raises(InputError, match="finished run with no checkpoint left"):
        runs.fit(folder, settings)
    assert (folder / "inference/6/model_index.json").exists()


def test_encoded_prompts_give_the_same_videos_with_no_text_encoder(runs, run, settings, tmp_path, monkeypatch):
    section = settings["callbacks.validation"]
    preprocess(runs.model, section["dataset_file"], tmp_path / "prompts.parquet")
    monkeypatch.setattr(T5TextEncoder, "__call__", lambda *_: pytest.fail("the text encoder ran"))
    encoded = section | {"dataset_file": str(tmp_path / "prompts.parquet"), "data_path": None, "loss_rows": None}
    again = runs.fit(tmp_path / "run", {"callbacks.validation": encoded, "training.loop.max_train_steps": 1})
    video = "validation/0/prompt001-steps1-seed9.mp4"
    assert pixel_gap(frames_of(again.path / video), frames_of(run.path / video)) == 0


def test_a_full_disk_for_videos_and_metrics_costs_no_steps(runs, dense_run, settings, tmp_path, monkeypatch, caplog):
    def fail(path, *_):
        with reporting_full_disk(path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    append = RunFolder.append_metrics
    monkeypatch.setattr(validation, "write_video", fail)
    monkeypatch.setattr(validation, "write_model", lambda path, *_, **__: fail(path))
    monkeypatch.setattr(
        RunFolder, "append_metrics", lambda run, *rows: fail(run.path) if rows[-1]["step"] < 4 else append(run, *rows)
    )
    assert losses(runs.fit(tmp_path, settings)) == losses(dense_run)
    assert "Validation at step 6 is incomplete" in caplog.text and "No space left on device" in caplog.text
    assert RunFolder(tmp_path).steps() == [6] and not list(tmp_path.glob("validation/*/samples.json"))


@pytest.mark.parametrize("part", ["losses", "sample"])
def test_a_validation_that_crashes_is_raised_once_its_step_is_saved(runs, settings, tmp_path, monkeypatch, part):
    def fail(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(validation.Validator, part, fail)
    with pytest.raises(jax.errors.JaxRuntimeError):
        runs.fit(tmp_path, settings | {"callbacks.validation.run_at_start": False})
    assert RunFolder(tmp_path).steps() == [2] and len(RunFolder(tmp_path).read_metrics()) == 2


def test_another_methods_objective_is_not_called_the_validation_loss(runs, tmp_path):
    class Mine(Finetune):
        pass

    only_loss = {"callbacks.validation": {"data_path": str(runs.data), "loss_rows": 4}}
    [row] = runs.fit(tmp_path, only_loss | {"training.loop.max_train_steps": 1}, method=Mine()).metrics
    assert [key for key in row if key.startswith("validation")] == ["validation_objective"]


def test_a_bad_prompt_setting_is_refused_at_the_start(runs, tmp_path):
    (tmp_path / "p.csv").write_text("caption,height\na cat,32\na dog,50\n")
    with pytest.raises(InputError, match="p.csv, line 3: height 50 .* 48 or 64"):
        runs.fit(tmp_path / "run", {"callbacks.validation.dataset_file": str(tmp_path / "p.csv")})


def framed_records(path, start, header_size, length_at, trailer_size):
    content = path.read_bytes()
    while start < len(content):
        length = int.from_bytes(content[start:][length_at], "little")
        yield content[start + header_size : start + header_size + length]
        start += header_size + length + trailer_size


def test_wandb_gets_one_run_with_its_config_scalars_and_videos(run):
    from wandb.proto.wandb_internal_pb2 import Record

    files = sorted(run.path.glob("wandb/offline-run-*/run-*.wandb"))
    assert {file.name for file in files} == {f"run-{(run.path / 'wandb_id').read_text()}.wandb"}
    records = [Record.FromString(data) for file in files for data in framed_records(file, 7, 7, slice(4, 6), 0)]
    config = {item.key: json.loads(item.value_json) for record in records for item in record.run.config.update}
    assert config["pipeline"]["flow_shift"] == 3.0  # which only the model's files say
    rows = [{".".join(item.nested_key) or item.key: item.value_json for item in r.history.item} for r in records]
    assert [(int(row["step"]), float(row["loss"])) for row in rows if "loss" in row] == list(enumerate(losses(run), 1))
    assert len(list(run.path.glob("wandb/offline-run-*/files/media/videos/*.mp4"))) == 4 * 3


def test_tensorboard_gets_scalars_and_videos(run):
    files = sorted(run.path.glob("tensorboard/events.*"))
    events = [Event.FromString(data) for file in files for data in framed_records(file, 0, 12, slice(0, 8), 4)]
    values = [(event.step, value) for event in events for value in event.summary.value]
    assert [value.simple_value for _, value in values if value.tag == "loss"] == pytest.approx(losses(run))
    assert [step for step, value in values if value.image.encoded_image_string.startswith(b"GIF")][::3] == [0, 2, 4, 6]


def test_no_tracker_runs_unasked(dense_run):
    names = {path.name for path in dense_run.path.glob("[!.]*")}
    assert names == {"checkpoints", "config.yaml", "metrics.jsonl", "report.html"}


def test_failing_trackers_never_stop_training(runs, dense_run, tmp_path, monkeypatch, caplog):
    def fail(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(tracking.Wandb, "__init__", fail)
    monkeypatch.setattr(tracking.TensorBoard, "scalars", fail)
    assert losses(runs.fit(tmp_path, TRACKERS)) == losses(dense_run)
    assert caplog.text.count("no route") == 2
