"""What the first release stored, in files that it wrote."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jaxvideo
from jaxvideo.data import Loader, open_dataset, open_writer, repack
from jaxvideo.errors import InputError
from jaxvideo.train.cast import open_cast
from jaxvideo.train.methods.base import Setup
from jaxvideo.train.resolve import resolve, with_roles
from tests.data.version_1.make import HERE, KD, SIZE, add_clip
from tests.media.clips import gradient

EXPECTED = json.loads((HERE / "expected.json").read_text())


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE, tmp_path / "copy"))


def loader(folder):
    return Loader(open_dataset(folder), batch_size=2, seed=0, max_text_length=8)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_checkpoints_fingerprint_gives_its_batches_and_so_do_later_ones(name):
    repack(name, "repacked")
    fingerprint = EXPECTED[name]["fingerprint"]
    for folder in name, "repacked", name:
        resumed = loader(folder)
        assert not resumed.continues("0" * 32) and resumed.continues(fingerprint)
        assert [resumed.ids(number) for number in range(8)] == EXPECTED[name]["batches"]
        fingerprint = resumed.fingerprint
    assert [loader(name).ids(number) for number in range(8)] != EXPECTED[name]["batches"]


def test_a_dataset_is_left_as_it_is_and_grows_under_its_own_rules():
    assert jaxvideo.preprocess("tiny-wan", "clips", "data", **SIZE).encoded == 0
    Path("prompts.txt").write_text("a red circle\na blue square\na green circle\n")
    assert jaxvideo.preprocess("tiny-wan", "prompts.txt", "prompts").encoded == 0
    assert all(loader(name).continues(EXPECTED[name]["fingerprint"]) for name in EXPECTED)

    add_clip(Path("clips/long.mp4"), gradient(16, 16, 32), "a red circle")
    Image.new("RGBA", (16, 16), (0, 0, 0, 0)).save("clips/clear.png")
    Image.new("RGB", (16, 16)).save("clips/black.png")
    for name in "clear", "black":
        Path(f"clips/{name}.txt").write_text("a red circle")
    jaxvideo.preprocess("tiny-wan", "clips", "data", **SIZE)
    rows = {row["id"]: row for row in open_dataset("data")}
    assert "gone.mp4" in rows and rows["long.mp4"]["duration_sec"] == 25 / 16
    np.testing.assert_array_equal(rows["clear.png"]["vae_latent"], rows["black.png"]["vae_latent"])


def prepare(prompts):
    config = jaxvideo.load_config(KD)
    config = with_roles(config, config.method)
    config, _ = resolve(config, config.method, cast := open_cast(config, None), None)
    return config.method.prepare(Setup(config, {}), cast, open_dataset(prompts)).rows


def test_trajectories_are_used_again_and_missing_ones_are_made_in_their_order():
    stored = [row["id"] for row in open_dataset("run-trajectories")]
    trajectories = prepare("prompts")
    assert [trajectories[index]["id"] for index in trajectories.order()] == stored
    assert loader("prompts").continues(trajectories.fingerprint)
    Path("run-trajectories/000000000.parquet").unlink()
    assert [row["id"] for row in prepare("prompts")] == stored


def test_trajectories_of_other_prompts_are_refused_even_if_sizes_agree():
    file, prompts = Path("prompts/data_000000.parquet"), list(open_dataset("prompts"))
    size = file.stat().st_size
    with open_writer(file, model="tiny-wan", text_only=True) as writer:
        for row in prompts:
            writer.write(row | {"text_embedding": -row["text_embedding"]})
        writer.annotate("jaxvideo.first_size", str(size))
    with pytest.raises(InputError, match="made from other prompts"):
        prepare("prompts")
