"""Models, runs, exports and data on gs://, through the real clients and a double of the service."""

import json
import os
import random
import time
from pathlib import Path

import aiohttp
import fsspec
import jax
import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load, save

import jaxvideo
from jaxvideo import cli
from jaxvideo.data import open_dataset, open_writer
from jaxvideo.errors import InputError, ResourceError
from jaxvideo.models.blueprint import STACKED
from jaxvideo.models.folder import ModelFolder
from jaxvideo.runs import open_model, outbox
from jaxvideo.runs.checkpoint_writer import CheckpointWriter
from jaxvideo.runs.checkpoints import Checkpoint
from jaxvideo.runs.folder import RunFolder
from jaxvideo.storage import LockedError, bucket, locate, lock, open_file, stamps, write_atomically
from tests.cloud_storage import CloudStorage
from tests.media.clips import gradient, save_clip

TINY_WAN = Path(jaxvideo.__file__).parent / "models/wan/tiny-wan"
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def cloud(tmp_path_factory):
    """tensorstore reads its address once, so a process can have only one."""
    server = CloudStorage()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment(tmp_path_factory.mktemp("cache")).items():
            patch.setenv(name, value)
        fsspec.config.set_conf_env(fsspec.config.conf)
        from gcsfs.core import GCSFileSystem  # the class that it picks by default asks Google about each bucket

        fsspec.register_implementation("gcs", GCSFileSystem, clobber=True)
        patch.chdir(here := tmp_path_factory.mktemp("here"))
        server.put_folder("model", TINY_WAN)
        yield server
    server.shutdown()
    assert not any(here.iterdir())  # no URL was taken for a local path
    assert all("/b/absent/" in request.name for request in server.requests if request.method == "STRAY")


@pytest.fixture(autouse=True)
def nothing_refused(cloud):
    cloud.refuses = lambda method, name: False


def write_files(folder, files, rows, shape=(8, 2, 4, 4)):
    rng = np.random.default_rng(0)
    for file in range(files):
        with open_writer(folder / f"{file:02}.parquet", model="tiny-wan") as writer:
            for row in range(rows):
                tensors = {"vae_latent": rng.normal(size=shape), "text_embedding": rng.normal(size=(5, 32))}
                writer.write({"id": f"{file}-{row}"} | tensors)
    return folder


def fit(model, data, output, steps, more=None):
    tree = {
        "models": {"student": {"init_from": str(model)}},
        "training": {
            "distributed": {"mesh": {}},
            "data": {"data_path": str(data), "global_batch_size": 2},
            "optimizer": {"learning_rate": 1e-4},
            "loop": {"max_train_steps": steps},
            "checkpoint": {"output_dir": str(output), "training_state_checkpointing_steps": 1},
        },
    }
    return jaxvideo.fit(jaxvideo.load_config(tree, {"training.checkpoint.checkpoints_total_limit": 2} | (more or {})))


def touched(cloud, method, prefix, since=0):
    return [one.name for one in cloud.requests[since:] if one.method == method and (one.name or "").startswith(prefix)]


def fetched(cloud, since):
    return {request.name for request in cloud.requests[since:] if request.sent}


def copy_run(cloud, name):
    for file, data in cloud.below("run").items():
        cloud.put(f"{name}/{file}", data)
    return RunFolder(locate(f"gs://bkt/{name}"))


@pytest.fixture(scope="module")
def runs(cloud, tmp_path_factory):
    """Three steps on disk, and the same in the bucket with a stop after two."""
    data = write_files(tmp_path_factory.mktemp("data"), 2, 3)
    cloud.put_folder("data", data)
    cloud.put("prompts.csv", b"caption,num_frames,height,width,steps,guidance\na red circle,5,16,16,1,1\n")
    on_disk = fit("tiny-wan", data, tmp_path_factory.mktemp("run"), 3)
    fit("gs://bkt/model", "gs://bkt/data", "gs://bkt/run", 2)
    cloud.put("run/notes.txt", b"mine")
    cloud.put("run/checkpoints/10-best/state", b"mine")
    more = {
        "training.tracker.trackers": ["tensorboard"],
        "training.performance.profile_steps": [3, 3],
        "training.checkpoint.save_inference_checkpoint_on_validation": True,
        "callbacks.validation": {"dataset_file": "gs://bkt/prompts.csv", "every_steps": 3, "run_at_start": False},
    }
    return on_disk, fit("gs://bkt/model/", "gs://bkt/data", "gs://bkt/run/", 3, more)


def test_a_run_in_a_bucket_resumes_and_has_the_losses_of_one_on_disk(cloud, runs):
    on_disk, in_bucket = runs
    stored = cloud.below("run")
    rows = [json.loads(line) for line in stored["metrics.jsonl"].splitlines()]
    assert [(row["step"], row["loss"]) for row in rows] == [(row["step"], row["loss"]) for row in on_disk.metrics]
    assert in_bucket.metrics == rows
    assert {name.split("/")[1] for name in stored if name.startswith("checkpoints/")} == {".keep", "2", "3", "10-best"}
    assert stored["notes.txt"] == b"mine" and ".lock" not in stored
    assert stored["validation/3/prompt000-steps1-seed0.mp4"][4:8] == b"ftyp"
    assert b'src="validation/3/prompt000-steps1-seed0.mp4"' in stored["report.html"]
    assert any(name.startswith("profile/") for name in stored)
    assert "inference/3/model_index.json" in stored
    assert any(b"tokens_per_second" in data for name, data in stored.items() if name.startswith("tensorboard/events"))


def test_metrics_precede_each_checkpoint_and_retiring_one_starts_with_its_marker(cloud, runs):
    written = touched(cloud, "POST", "run/")
    ends = [written.index(f"run/checkpoints/{step}/commit_success.txt") for step in (1, 2, 3)]
    assert all("run/metrics.jsonl" in written[start:end] for start, end in zip([0, *ends], ends, strict=False))
    marker = "run/checkpoints/1/commit_success.txt"
    complete = cloud.requests.index(("POST", marker, 0))
    assert touched(cloud, "DELETE", "run/checkpoints/1/", since=complete)[0] == marker


def test_a_save_that_breaks_off_is_not_a_checkpoint_and_only_it_is_cleared(cloud, runs):
    run = copy_run(cloud, "broken")
    before, facts = cloud.below("broken"), Checkpoint.of(run).facts
    with run.claimed():
        writer = CheckpointWriter(run, 1)
        cloud.refuses = lambda method, name: method == "DELETE" or (method == "POST" and "4/commit_success" in name)
        with pytest.raises(InputError, match="Cannot save step 4"):
            writer.save({"weights": jax.numpy.ones(3)}, type(facts)(**vars(facts) | {"step": 4}))
            writer.close()
        assert cloud.below("broken/checkpoints/4") and run.steps() == [2, 3]
        cloud.refuses = lambda method, name: False
        CheckpointWriter(run, 1).close()
    assert cloud.below("broken") == before


def test_what_others_put_among_the_checkpoints_stays(cloud, runs):
    run = copy_run(cloud, "shared")
    cloud.put("shared/checkpoints/7/being-copied", b"mine")
    with pytest.raises(InputError, match="gs://bkt/shared/checkpoints/7 has no commit_success.txt"):
        CheckpointWriter(run, 1)
    del cloud.objects["shared/checkpoints/7/being-copied"]
    cloud.put("shared/checkpoints/2/notes.txt", b"mine")
    facts = Checkpoint.of(run).facts
    with run.claimed():
        writer = CheckpointWriter(run, 1)
        writer.save({"weights": jax.numpy.ones(3)}, type(facts)(**vars(facts) | {"step": 4}))
        writer.close()
    assert run.steps() == [2, 4] and "shared/checkpoints/2/notes.txt" in cloud.objects


def test_an_export_that_breaks_off_cannot_be_opened_and_a_rerun_matches_the_one_on_disk(cloud, runs, tmp_path):
    on_disk, in_bucket = runs
    cloud.refuses = lambda method, name: method == "POST" and name == f"export/{WEIGHTS}"
    with pytest.raises(InputError, match="Access denied"):
        in_bucket.export("gs://bkt/export")
    with pytest.raises(InputError, match="gs://bkt/export.* (has no model_index.json|has not finished)"):
        open_model("gs://bkt/export")
    cloud.refuses = lambda method, name: False
    jaxvideo.export("gs://bkt/run", "gs://bkt/export")
    assert touched(cloud, "POST", "export/")[-1] == "export/model_index.json"
    expected = on_disk.export(tmp_path / "export")
    files = {str(file.relative_to(expected)): file.read_bytes() for file in expected.rglob("*") if file.is_file()}
    assert cloud.below("export") == files
    for model in ("gs://bkt/export", "gs://bkt/run"):
        loaded = dict(open_model(model)[0].experts[0].tensors())
        np.testing.assert_array_equal(loaded["proj_out.weight"], load(files[WEIGHTS])["proj_out.weight"])


def test_a_lora_in_a_bucket_changes_the_weights_by_its_product(cloud):
    rng, name = np.random.default_rng(0), "blocks.0.attn1.to_q"
    base = load(cloud.objects[f"model/{WEIGHTS}"])[f"{name}.weight"].astype(np.float32)
    down, up = rng.standard_normal((2, len(base)), np.float32), rng.standard_normal((len(base), 2), np.float32)
    cloud.put("lora/one.safetensors", save({f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}))
    loras = ["gs://bkt/lora", ("gs://bkt/lora/one.safetensors", 0.5)]
    weights = dict(jaxvideo.Pipeline.from_pretrained("tiny-wan", loras=loras).family.experts[0].tensors())
    np.testing.assert_allclose(weights[name.replace(".0.", STACKED) + ".weight"][0], base + 1.5 * up @ down, atol=1e-5)


def test_generate_writes_its_videos_to_a_bucket(cloud):
    size = ["--num-frames=5", "--height=16", "--width=16", "--steps=1", "--guidance=1"]
    cli.execute(["generate", "--model=tiny-wan", "--prompt=a", "--output=gs://bkt/videos", *size])
    assert {name: data[4:8] for name, data in cloud.below("videos").items()} == {"0000-a.mp4": b"ftyp"}


def test_a_run_may_have_a_pattern_in_its_name_but_not_what_ends_a_url(cloud, runs):
    run = fit("tiny-wan", "gs://bkt/data", "gs://bkt/exp[1] *%41/run", 1)
    assert Checkpoint.at(run.path).files.has_checksums
    with pytest.raises(InputError, match="Checkpoints cannot be in gs://bkt/run#2/checkpoints"):
        fit("tiny-wan", "gs://bkt/data", "gs://bkt/run#2", 1)


def test_a_network_fault_is_not_bad_input(cloud, monkeypatch):
    def fail(*_, **__):
        raise aiohttp.ServerDisconnectedError

    (path := locate("gs://bkt/model/model_index.json")).stored()
    monkeypatch.setattr(fsspec.filesystem("gcs"), "cat_file", fail)
    with pytest.raises(ResourceError, match="The network or the service failed for gs://bkt/model/model_index.json"):
        path.read_bytes()


def test_a_folder_with_other_files_is_neither_a_run_nor_an_export(cloud, runs):
    cloud.put("taken/photo.jpg", b"mine")
    with pytest.raises(InputError, match="gs://bkt/taken holds files that are not a jaxvideo run"):
        fit("tiny-wan", "gs://bkt/data", "gs://bkt/taken", 1)
    with pytest.raises(InputError, match="gs://bkt/taken is not empty"):
        runs[1].export("gs://bkt/taken")
    assert cloud.below("taken") == {"photo.jpg": b"mine"}


def test_a_live_run_keeps_others_out_and_a_killed_one_does_not(cloud, monkeypatch):
    monkeypatch.setattr(bucket, "_SECONDS_BETWEEN_RENEWALS", 0.1)
    monkeypatch.setattr(outbox, "_SECONDS_BETWEEN_COPIES", 0.1)
    cloud.put("held/.lock", b"")
    with (run := RunFolder(locate("gs://bkt/held"))).claimed():
        for step in range(50):
            run.append_metrics({"step": step})
        with (
            pytest.raises(InputError, match="Another process is training in gs://bkt/held"),
            RunFolder(run.path).claimed(),
        ):
            pass
        deadline = time.monotonic() + 10
        while len(run.read_metrics()) < 50:
            assert time.monotonic() < deadline
    assert len(touched(cloud, "POST", "held/metrics")) <= 2


def test_of_two_restarts_that_find_one_stale_lock_only_one_takes_it(cloud, monkeypatch):
    """The slower has judged the lock stale too, and acts only once the faster holds it."""
    monkeypatch.setattr(bucket, "_SECONDS_BETWEEN_RENEWALS", 0.05)
    cloud.put("raced/.lock", b"")
    file = locate("gs://bkt/raced/.lock")
    stale = bucket._abandoned_generation(file)
    with lock(file) as lost:
        monkeypatch.setattr(bucket, "_abandoned_generation", lambda file: stale)
        with pytest.raises(LockedError), lock(file):
            pass
        assert not lost.wait(0.2)
    assert not cloud.below("raced")


def test_a_holder_whose_lock_was_taken_over_learns_it_and_leaves_the_new_one(cloud, monkeypatch):
    monkeypatch.setattr(bucket, "_SECONDS_BETWEEN_RENEWALS", 0.05)
    with lock(locate("gs://bkt/lapsed/.lock")) as lost:
        cloud.put("lapsed/.lock", b"another's")
        assert lost.wait(10)
    assert cloud.below("lapsed") == {".lock": b"another's"}


def test_an_exclusive_write_never_replaces_an_object(cloud):
    write_atomically(path := locate("gs://bkt/once/a"), "first", exclusive=True)
    with pytest.raises(FileExistsError):
        write_atomically(path, "second", exclusive=True)
    assert cloud.below("once") == {"a": b"first"}


def test_a_model_is_fetched_by_component_once_and_again_when_it_changes(cloud):
    cloud.put_folder("changing", TINY_WAN)
    cloud.put("changing/vae/../../escape.json", b"{}")
    weights, start = "vae/diffusion_pytorch_model.safetensors", len(cloud.requests)
    copy = ModelFolder.find("gs://bkt/changing").component("vae").parent / weights
    assert {name for name in fetched(cloud, start) if not name.endswith("config.json")} == {
        f"changing/{name}" for name in (weights, "model_index.json", "jaxvideo.json")
    }
    start = len(cloud.requests)
    ModelFolder.find("gs://bkt/changing").component("vae")
    assert not fetched(cloud, start)

    cloud.put(f"changing/{weights}", changed := copy.read_bytes()[::-1])
    del cloud.objects["changing/jaxvideo.json"]
    cloud.refuses = lambda method, name: name == f"changing/{weights}"
    with pytest.raises(InputError, match=f"gs://bkt/changing/{weights}"):
        ModelFolder.find("gs://bkt/changing").component("vae")
    cloud.refuses = lambda method, name: False
    ModelFolder.find("gs://bkt/changing").component("vae")
    assert copy.read_bytes() == changed and not (copy.parents[1] / "jaxvideo.json").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent", "There is no bucket gs://absent"), ("private", "Cannot open gs://private .*gcloud auth")],
)
def test_a_missing_bucket_or_login_is_one_message(name, message):
    url = f"gs://{name}/x"
    for use in (open_model, open_dataset, lambda url: fit("tiny-wan", "unread", url, 1)):
        with pytest.raises(InputError, match=f"^{message}"):
            use(url)


def test_any_range_of_an_object_with_any_name_reads_as_a_file_does(cloud):
    rng, name = random.Random(0), "odd/a b#1?x=[*]%20é"
    locate(f"gs://bkt/{name}").write_bytes(data := rng.randbytes(200_000))
    assert cloud.objects[name] == data
    with locate(f"gs://bkt/{name}").reader() as file:
        assert file.seek(0, os.SEEK_END) == len(data)
        for _ in range(20):
            start, size = file.seek(rng.randrange(210_000)), rng.randrange(100_000)
            assert file.read(size) == data[start : start + size]


def test_an_open_object_never_mixes_two_versions(cloud):
    cloud.put("versions/a", bytes(2**20))
    file, stamp = open_file(locate("gs://bkt/versions/a"))
    assert file.read(1) == b"\0" and stamps(locate("gs://bkt/versions"), ["a"]) == {"a": stamp}
    cloud.put("versions/a", b"x" * 2**20)
    with pytest.raises(FileNotFoundError):
        file.read()


def test_each_spelling_of_data_path_gives_the_rows_that_a_disk_does(cloud, tmp_path):
    cloud.put_folder("rows", write_files(tmp_path, 2, 3))
    for name in ("rows/.text/00.parquet", "rows-old/00.parquet", "rows/"):
        cloud.put(name, b"")
    expected = open_dataset({tmp_path: 2, tmp_path / "01.parquet": 1})
    for spelling in (
        "gs://bkt/rows:2, gs://bkt/rows/01.parquet",
        ["gs://bkt/rows/:2", tmp_path / "01.parquet"],
        {"gs://bkt/rows": 2, "gs://bkt/rows/01.parquet": 1},
    ):
        dataset = open_dataset(spelling)
        assert (len(dataset), dataset.fingerprint) == (15, expected.fingerprint)
    np.testing.assert_equal(dataset[4], expected[4])


def test_a_row_costs_a_few_ranged_reads(cloud, tmp_path):
    cloud.put_folder("large", write_files(tmp_path, 1, 8, shape=(8, 8, 64, 64)))
    dataset, tensors = open_dataset("gs://bkt/large"), ["vae_latent", "text_embedding"]
    dataset.read(0, tensors)
    assert sum(request.sent for request in cloud.requests if request.name == "large/00.parquet") < 3 * 2**20
    start, row = len(cloud.requests), dataset.read(5, tensors)
    assert row["vae_latent"].tobytes() == pq.read_table(tmp_path)["vae_latent_bytes"][5].as_py()
    assert len(cloud.requests) - start <= 8 and sum(request.sent for request in cloud.requests[start:]) < 1.3 * 2**20


def test_only_changed_objects_are_indexed_again(cloud, tmp_path):
    cloud.put_folder("many", write_files(tmp_path, 33, 1))
    assert len(open_dataset("gs://bkt/many")) == 33
    cloud.put("many/07.parquet", (tmp_path / "08.parquet").read_bytes())
    start, dataset = len(cloud.requests), open_dataset("gs://bkt/many")
    assert set(touched(cloud, "GET", "many/", start)) - {"many/dataset_info.json", "many/.unfinished"} == {
        "many/07.parquet"
    }
    assert dataset[7]["id"] == "8-0"


def test_preprocess_writes_to_a_bucket_and_a_rerun_does_only_what_changed(cloud, tmp_path):
    for name in "ab":
        save_clip(tmp_path / f"{name}.mp4", gradient(16, 16, 5))
        (tmp_path / f"{name}.txt").write_text("a red circle")
    size = {"height": 16, "width": 16, "num_frames": 5}
    assert jaxvideo.preprocess("gs://bkt/model", tmp_path, "gs://bkt/encoded", **size).encoded == 2
    (tmp_path / "b.txt").write_text("a blue square")
    assert jaxvideo.preprocess("gs://bkt/model", tmp_path, "gs://bkt/encoded", **size).encoded == 1
    stored = cloud.get_folder("encoded", tmp_path / ".copy")
    assert {*cloud.below("encoded")} == {
        ".aside/000000.rows",
        ".verified.json",
        "data_000000.parquet",
        "data_000001.parquet",
        "preprocess.json",
        "report.jsonl",
    }
    assert pq.read_table(sorted(stored.glob("*.parquet")))["caption"].to_pylist() == ["a red circle", "a blue square"]
    with pytest.raises(InputError, match="--input cannot be in a bucket"):
        jaxvideo.preprocess("tiny-wan", "gs://bkt/clips", tmp_path / "unused")
