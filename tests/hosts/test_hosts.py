"""Commands on several hosts, each a real process on loopback."""

import json
import os
import random
import resource
import signal
import time

import av
import jax
import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp

from jaxvideo.data import Loader, open_dataset, open_writer
from jaxvideo.runs.checkpoints import Checkpoint
from jaxvideo.runs.folder import RunFolder

KILLS = int(os.environ.get("KILLS", 2))
STEPS = 30 + 5 * KILLS  # enough that no attempt finishes before its kill
RUN_FILE = """
models: {{student: {{init_from: tiny-wan}}}}
training:
  data: {{data_path: {data}, global_batch_size: 4, training_cfg_rate: 0.2}}
  optimizer: {{learning_rate: 1e-4}}
  loop: {{max_train_steps: {steps}, gradient_accumulation_steps: 2}}
  checkpoint: {{output_dir: run, training_state_checkpointing_steps: 3, checkpoints_total_limit: 2}}
  model: {{enable_gradient_checkpointing_type: full}}
callbacks: {{ema: {{decay: 0.9}}}}
"""
SHARDED = ["--training.distributed.mesh.fsdp", "2", "--training.distributed.mesh.sequence", "2"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Holds the run file, and 42 rows in 7 files."""
    folder, rng = tmp_path_factory.mktemp("home"), np.random.default_rng(0)
    for file in range(7):
        with open_writer(folder / f"data/{file}.parquet", model="tiny-wan") as writer:
            for row in range(6):
                tensors = {"vae_latent": rng.normal(size=(8, 3, 6, 6)), "text_embedding": rng.normal(size=(5, 32))}
                writer.write({"id": f"{file}-{row}"} | tensors)
    (folder / "run.yaml").write_text(RUN_FILE.format(data=folder / "data", steps=STEPS))
    (folder / "prompts.csv").write_text("caption,num_frames,steps\n" + "a red circle moving up,5,2\n" * 3)
    return folder


@pytest.fixture(scope="module")
def train(start, home):
    return lambda folders, devices, *more: start(folders, devices, "train", "--config", home / "run.yaml", *more)


@pytest.fixture(scope="module")
def unbroken(train, home, tmp_path_factory):
    """The run, validated, on one device and on two hosts of two."""
    validation = {
        "dataset_file": home / "prompts.csv",
        "data_path": home / "data",
        "loss_rows": 4,
        "run_at_start": "false",
    }
    settings = [f"--callbacks.validation.{key}={value}" for key, value in validation.items()]
    settings += ["--training.checkpoint.save_inference_checkpoint_on_validation=true"]
    one, two = tmp_path_factory.mktemp("one"), tmp_path_factory.mktemp("two")
    train([one], 1, *settings).succeed()
    train([two, two], 2, *settings, *SHARDED).succeed()
    return one, two


def metrics(folder):
    return RunFolder(folder / "run").read_metrics()


def losses(folder):
    return [row["loss"] for row in metrics(folder)]


def final_state(folder):
    path = folder / "run/checkpoints" / str(metrics(folder)[-1]["step"])
    return ocp.load(path, jax.tree.map(lambda _: np.ndarray, ocp.metadata(path).metadata))


def mean_gap(*paths):
    one, other = (
        np.array([f.to_ndarray(format="rgb24") for f in av.open(path).decode(video=0)], int) for path in paths
    )
    return np.abs(one - other).mean()


def test_two_hosts_train_and_validate_as_one_device_does_and_one_of_them_logs(unbroken):
    one, two = unbroken
    assert [row["step"] for row in metrics(two)] == list(range(1, STEPS + 1))
    assert losses(two) == pytest.approx(losses(one), abs=1e-4)
    assert metrics(two)[-1]["validation_loss"] == pytest.approx(metrics(one)[-1]["validation_loss"], abs=1e-4)
    assert mean_gap(*(folder / f"run/validation/{STEPS}/prompt002-steps2-seed0.mp4" for folder in unbroken)) < 1
    checkpoint = Checkpoint.at(two / "run").files  # each host read back its own share
    assert json.loads((checkpoint.path / "checksums.json").read_text()) == checkpoint.compute_checksums()
    assert ["Step 1/" in (two / f"host{number}.log").read_text() for number in (0, 1)] == [True, False]


def test_two_hosts_export_and_generate_what_validation_made(start, home, unbroken):
    _, two = unbroken
    start([two, two], 2, "export", "--run", "run", "--output", "model").succeed()
    start([two, two], 2, "generate", "--model", "model", "--prompts", home / "prompts.csv", "--output", "out").succeed()
    assert len(videos := sorted((two / "out").iterdir())) == 3
    assert mean_gap(videos[2], two / f"run/validation/{STEPS}/prompt002-steps2-seed0.mp4") < 1
    assert json.loads((two / f"run/inference/{STEPS}/jaxvideo.json").read_text())["steps"] == 16


def test_sigterm_to_one_host_saves_and_ends_all_and_one_device_goes_on(train, unbroken, tmp_path):
    hosts = train([tmp_path] * 2, 2, *SHARDED, "--training.checkpoint.training_state_checkpointing_steps=0")
    hosts.wait_until(lambda: len(metrics(tmp_path)) >= 2)
    hosts.processes[1].terminate()
    assert hosts.statuses() == [-signal.SIGTERM] * 2, hosts.output()
    assert RunFolder(tmp_path / "run").steps() == [len(metrics(tmp_path))] < [STEPS]
    train([tmp_path], 1).succeed()
    assert losses(tmp_path) == pytest.approx(losses(unbroken[0]), abs=1e-4)


def test_a_host_reads_only_its_rows_and_a_bad_one_stops_all_with_a_save(train, home, tmp_path):
    dataset = open_dataset(home / "data")
    third = next(Loader(dataset, batch_size=4, seed=0, max_text_length=512).batches(2))
    for file in (home / "data").iterdir():
        content = file.read_bytes().replace(third.latents[2].tobytes(), bytes(third.latents[2].nbytes))
        (tmp_path / file.name).write_bytes(content)
    hosts = train([tmp_path] * 2, 1, "--training.distributed.mesh.fsdp=2", "--training.data.data_path", tmp_path)
    assert hosts.statuses() == [2, 2], hosts.output()
    assert ["cannot be read" in log for log in hosts.output()] == [False, True]
    assert RunFolder(tmp_path / "run").steps() == [2]


def test_two_hosts_with_no_shared_disk_train_in_a_bucket_and_one_resumes(train, home, cloud, tmp_path_factory):
    cloud.put_folder("data", home / "data")
    one, *two = (tmp_path_factory.mktemp("host") for _ in range(3))
    urls = ["--training.data.data_path=gs://bkt/data", "--training.checkpoint.output_dir=gs://bkt/run"]
    train(two, 2, *urls, *SHARDED, "--training.loop.max_train_steps=7").succeed()
    train([one], 1, *urls, "--training.loop.max_train_steps=9").succeed()
    train([one], 1, "--training.loop.max_train_steps=9").succeed()
    assert RunFolder(cloud.get_folder("run", two[0] / "run")).steps() == [7, 9]
    assert losses(two[0]) == pytest.approx(losses(one), abs=1e-4)


def test_an_output_folder_that_is_not_shared_is_refused(train, tmp_path_factory):
    hosts = train([tmp_path_factory.mktemp("host") for _ in range(2)], 2, *SHARDED)
    assert hosts.statuses() == [2, 2]
    assert all("Host 1 does not see the files that host 0 writes" in log for log in hosts.output())


@pytest.mark.parametrize("layouts", [[(2, 2)], [(2, 2), (1, 4), (1, 1), (2, 1)]], ids=["one mesh", "changing hosts"])
def test_a_run_killed_at_random_has_the_losses_of_an_unbroken_one(train, unbroken, tmp_path, layouts):
    """Half the kills hit a save. In the first, only one host dies, and the other must not hang."""
    rng, run = random.Random(0), RunFolder(tmp_path / "run")
    every_step = ["--training.checkpoint.training_state_checkpointing_steps=1"]
    in_a_save = 0
    for attempt in range(KILLS + 1):
        count, devices = layouts[attempt % len(layouts)]
        last, began = max(run.steps(), default=0), time.time()
        hosts = train(
            [tmp_path] * count, devices, *(SHARDED if count * devices == 4 else []), *every_step * (attempt < KILLS)
        )
        if attempt == KILLS:
            break
        hosts.wait_until(lambda last=last: max(run.steps(), default=0) > last)
        if attempt % 2:
            hosts.wait_until(lambda: any(run.checkpoints.glob("*tmp*")))
        time.sleep(rng.uniform(0, 0.05 if attempt % 2 else 0.3))
        if attempt == 0:
            hosts.processes[1].kill()
            assert 0 not in hosts.statuses()
        hosts.kill()
        in_a_save += any(run.checkpoints.glob("*tmp*"))
        print(f"{count} x {devices}: killed with step {run.steps()[-1]} saved, after {time.time() - began:.0f} s")
    hosts.succeed()
    print(f"{in_a_save} of {KILLS} kills hit a save")
    assert in_a_save
    assert losses(tmp_path) == pytest.approx(losses(unbroken[1]), abs=1e-4 * (len(layouts) > 1), rel=0)
    if len(layouts) == 1:
        jax.tree.map(np.testing.assert_array_equal, final_state(tmp_path), final_state(unbroken[1]))


def test_a_full_disk_keeps_the_previous_checkpoint(train, unbroken, tmp_path):
    train([tmp_path], 1, "--training.loop.max_train_steps=2").succeed()
    hosts = train([tmp_path], 1, "--training.checkpoint.checkpoints_total_limit=1")
    resource.prlimit(hosts.processes[0].pid, resource.RLIMIT_FSIZE, (2**18, 2**18))  # long before its first save
    assert hosts.statuses() == [2], hosts.output()
    assert "Cannot save step 3" in hosts.output()[0] and "Traceback" not in hosts.output()[0]
    assert RunFolder(tmp_path / "run").steps() == [2]
    train([tmp_path], 1).succeed()
    assert not list(tmp_path.glob("run/checkpoints/*tmp*"))
    assert losses(tmp_path) == losses(unbroken[0])
