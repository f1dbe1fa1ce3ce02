"""`preprocess` on several hosts."""

import json
import shutil
import threading
import time

import numpy as np
import pyarrow.parquet as pq
import pytest

import jaxvideo
from tests.media.clips import gradient, save_clip

SIZE = {"height": 16, "width": 16, "num_frames": 5}
FILES = [f"{number}.mp4" for number in range(7)]


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """Seven, and one that is broken."""
    folder = tmp_path_factory.mktemp("clips")
    for number in range(8):
        save_clip(folder / f"{number}.mp4", np.roll(gradient(16, 16, 5), 2 * number, axis=2))
        (folder / f"{number}.txt").write_text("a red circle" + " moving up" * (number % 3))
    (folder / "7.mp4").write_bytes(b"not a video")
    return folder


@pytest.fixture(scope="module")
def alone(clips, tmp_path_factory):
    return rows(jaxvideo.preprocess("tiny-wan", clips, tmp_path_factory.mktemp("alone"), **SIZE).output)


@pytest.fixture
def preprocess(start):
    size = [f"--{name.replace('_', '-')}={value}" for name, value in SIZE.items()]
    return lambda folders, input, output="data": start(
        folders, 1, "preprocess", "--model=tiny-wan", "--input", input, "--output", output, *size
    )


def rows(folder):
    return pq.read_table(sorted(folder.glob("*.parquet"))).sort_by("id").to_pylist()


def statuses(folder):
    return [json.loads(line)["status"] for line in (folder / "report.jsonl").read_text().splitlines()]


def assert_same_rows(found, expected):
    assert [(row["id"], row["caption"]) for row in found] == [(row["id"], row["caption"]) for row in expected]
    for column in ("vae_latent_bytes", "text_embedding_bytes"):
        one, other = (np.frombuffer(b"".join(row[column] for row in all), np.float32) for all in (found, expected))
        np.testing.assert_allclose(one, other, atol=1e-4)


def test_four_hosts_share_seven_files_and_one_reports_on_all(preprocess, clips, alone, tmp_path):
    (hosts := preprocess([tmp_path] * 4, clips)).succeed()
    data = tmp_path / "data"
    assert [row["id"] for row in alone] == FILES
    assert_same_rows(rows(data), alone)
    assert [pq.read_metadata(file).num_rows for file in sorted(data.glob("*.parquet"))] == [2, 2, 2, 1]
    assert statuses(data) == ["encoded"] * 7 + ["skipped"]
    assert [log.count("holds 7 rows") + log.count("Skipped") for log in hosts.output()] == [2, 0, 0, 0]
    assert {path.name for path in data.glob(".*")} <= {".lock", ".verified.json"}


def test_after_a_kill_more_hosts_than_files_go_on_in_a_bucket(preprocess, clips, alone, cloud, tmp_path_factory):
    """The second host loses its shard, and the first is killed as it waits for it."""
    folders = [tmp_path_factory.mktemp("host") for _ in range(4)]

    def refuse_the_second_shard(method, name):
        while name == "data/data_000001.parquet" and "data/data_000000.parquet" not in cloud.objects:
            threading.Condition(cloud.lock).wait(0.05)  # or its failure could end the first host too early
        return name == "data/data_000001.parquet"

    cloud.refuses = refuse_the_second_shard
    hosts = preprocess(folders[:2], clips, "gs://bkt/data")
    while "data/data_000000.parquet" not in cloud.objects:
        assert hosts.processes[0].poll() is None, hosts.output()
        time.sleep(0.05)
    hosts.kill()
    cloud.refuses = lambda method, name: False
    preprocess(folders, clips, "gs://bkt/data").succeed()
    data = cloud.get_folder("data", folders[0] / "data")
    assert_same_rows(rows(data), alone)
    assert statuses(data) == ["unchanged", "encoded"] * 3 + ["unchanged", "skipped"]
    assert [path.name for path in data.glob(".*")] == [".verified.json"]


def test_two_hosts_replace_changed_clips_and_share_prompts(preprocess, clips, tmp_path):
    own = shutil.copytree(clips, tmp_path / "clips")
    jaxvideo.preprocess("tiny-wan", own, tmp_path / "data", **SIZE)
    for number in (2, 3):
        (own / f"{number}.txt").write_text("a blue square")
    preprocess([tmp_path] * 2, own).succeed()
    assert [row["caption"] == "a blue square" for row in rows(tmp_path / "data")] == [n in (2, 3) for n in range(7)]
    (tmp_path / "prompts.txt").write_text("a red circle\na blue square\na green triangle\n")
    preprocess([tmp_path] * 2, "prompts.txt", "text").succeed()
    assert [pq.read_metadata(file).num_rows for file in sorted(tmp_path.glob("text/*.parquet"))] == [2, 1]
    assert len({row["caption"] for row in rows(tmp_path / "text")}) == 3


def test_an_output_that_is_not_shared_or_inputs_that_differ_are_refused(preprocess, clips, tmp_path_factory):
    folders = [tmp_path_factory.mktemp("host") for _ in range(2)]
    hosts = preprocess(folders, clips)
    assert hosts.statuses() == [2, 2]
    assert all("Host 1 does not see the files that host 0 writes" in log for log in hosts.output())
    for folder in folders:
        shutil.copytree(clips, folder / "clips")
    (folders[1] / "clips/3.mp4").unlink()
    hosts = preprocess(folders, "clips", folders[0] / "data")
    assert hosts.statuses() == [2, 2]
    assert all("Host 1 has other clips or captions" in log for log in hosts.output())
    assert not list(folders[0].glob("data/*.parquet"))
