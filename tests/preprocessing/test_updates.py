"""A dataset follows its input, and its runs go on."""

import os
import random
import shutil

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import jaxvideo
from jaxvideo.data import Loader, open_dataset, repack
from jaxvideo.errors import DiskFullError, InputError
from jaxvideo.preprocessing import preprocess, store
from jaxvideo.preprocessing.inspection import inspect
from jaxvideo.runs import open_model
from jaxvideo.train.batches import open_loader
from tests.media.clips import gradient, numbered, save_clip
from tests.preprocessing.helpers import add_clip, ids, report, statuses


def loader(folder):
    return Loader(open_dataset(folder), batch_size=2, seed=0, max_text_length=8)


def rows(dataset):
    return [dataset[index] for index in dataset.order()]


@pytest.mark.parametrize("seed", range(3))
def test_any_sequence_of_changes_leaves_a_fresh_dataset_and_live_readers_unharmed(model, clips, out, seed, monkeypatch):
    monkeypatch.setattr(store, "_SHARD_ROWS", 3)
    draw, history, readers, seen = random.Random(seed), [], [], set()
    options = {"num_frames": 5, "windows": 2}
    for step in range(8):
        history.append({path: path.read_bytes() for path in clips.iterdir()})
        for action in draw.choices(["write", "caption", "delete", "break", "undo"], k=2):
            path = clips / f"{draw.randrange(1, 6)}.mp4"
            if action == "write":
                add_clip(path, numbered(draw.choice([5, 10])) + draw.randrange(99))
            elif action == "caption":
                path.with_suffix(".txt").write_text("a" * draw.randrange(9))
            elif action == "delete":
                path.unlink(missing_ok=True)
            elif action == "break":
                path.write_bytes(b"")
            else:
                for file in clips.iterdir():
                    file.unlink()
                for file, data in draw.choice(history).items():
                    file.write_bytes(data)
        preprocess("model", clips, out, **options)
        preprocess("model", clips, fresh := out.with_name(f"fresh{step}"), **options)
        np.testing.assert_equal(rows(open_dataset(out)), rows(open_dataset(fresh)))
        assert loader(out).continues(loader(fresh).fingerprint)
        assert [loader(out).ids(number) for number in range(3)] == [loader(fresh).ids(number) for number in range(3)]

        usable = [clips / file for file, status in statuses(fresh).items() if status == "encoded"]
        sources = {path.name: (path, path.read_bytes(), path.with_suffix(".txt").read_text()) for path in usable}
        assert not any(sources[file] in seen for file, status in statuses(out).items() if status == "encoded")
        seen |= set(sources.values())
        readers.append((open_dataset(out), rows(open_dataset(fresh))))
    for reader, expected in readers:
        np.testing.assert_equal(rows(reader), expected)


def test_a_deleted_clips_row_is_set_aside_and_comes_back_with_it(model, clips, out, tmp_path):
    preprocess("model", clips, out)
    before = loader(out).fingerprint
    (clips / "0.mp4").rename(tmp_path / "0.mp4")
    summary = preprocess("model", clips, out)
    assert (summary.rows, summary.set_aside, statuses(out)["0.mp4"]) == (3, 1, "set aside")
    assert len(list(out.rglob("*.parquet"))) == 1 and not loader(out).continues(before)
    (tmp_path / "0.mp4").rename(clips / "0.mp4")
    assert (preprocess("model", clips, out).restored, statuses(out)["0.mp4"], model.clips) == (1, "restored", 4)
    assert loader(out).continues(before)


@pytest.mark.parametrize("writes", range(4))
def test_a_kill_while_rows_move_loses_and_doubles_none(model, clips, out, monkeypatch, writes):
    for caption in "other", "caption 0":
        (clips / "0.txt").write_text(caption)
        preprocess("model", clips, out)
    (clips / "0.txt").write_text("other")
    (clips / "1.txt").unlink()
    copy, left = store.Store._copy, iter(range(writes + 1))

    def killed_after_some(*arguments):
        done = copy(*arguments)
        if next(left) == writes:
            raise KeyboardInterrupt
        return done

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(store.Store, "_copy", killed_after_some)
        preprocess("model", clips, out)
    (clips / "1.txt").write_text("caption 1")
    preprocess("model", clips, out)
    assert (ids(out), model.clips) == (["0.mp4", "1.mp4", "2.mp4", "3.mp4"], 5)


def test_prompts_come_back_too(model, tmp_path, out):
    for text in "a cat\na dog", "a cat", "a dog\na cat":
        (tmp_path / "prompts.txt").write_text(text)
        assert preprocess("model", tmp_path / "prompts.txt", out).rows == len(ids(out)) == text.count("a ")
    assert model.captions == ["a cat", "a dog"]


@pytest.mark.parametrize("damage", ["row", "row, and the file is deleted", "footer, and the file is deleted"])
def test_the_advice_for_a_corrupt_shard_works(model, clips, out, damage):
    preprocess("model", clips, out)
    before, shard = loader(out).fingerprint, out / "data_000000.parquet"
    data = bytearray(shard.read_bytes())
    data[data.index(open_dataset(out)[2]["vae_latent"].tobytes()) if "row" in damage else -1] ^= 1
    shard.write_bytes(data)
    with pytest.raises(InputError, match="delete it and preprocess its clips again"):
        list(open_dataset(out))
    if "deleted" in damage:
        shard.unlink()
    assert preprocess("model", clips, out).encoded == (4 if "deleted" in damage else 1)
    assert len(list(open_dataset(out))) == 4 and loader(out).continues(before)


@pytest.mark.parametrize("seed", range(8))
def test_any_legal_path_is_a_dataset(model, clips, tmp_path, monkeypatch, seed):
    pieces = [
        "[1]",
        "*",
        "?",
        " ",
        "é",
        "猫",
        "😀",
        "%20",
        "#",
        ":2",
        ",",
        "'",
        '"',
        "\\",
        "\n",
        "{a}",
        "$X",
        "\udce9",
        ".x",
    ]
    draw = random.Random(seed)
    source, output, copy = (draw.choice("~-.a") + "".join(draw.sample(pieces, 6)) + end for end in "abc")
    monkeypatch.chdir(tmp_path)
    clips.rename(source)
    preprocess("model", source, output)
    os.remove(f"{source}/0.mp4")  # noqa: PTH107
    preprocess("model", source, output)
    assert repack(output, copy) == 3
    assert ids(output) == ids(copy) == ids([output]) == ids({output: 1}) == ["1.mp4", "2.mp4", "3.mp4"]
    assert not inspect(copy).problems


def test_a_full_disk_is_named_and_a_rerun_finishes(model, clips, out, tmp_path, monkeypatch):
    def fails_then_works(work):
        with monkeypatch.context() as patch, pytest.raises(DiskFullError):
            patch.setattr(
                pa, "OSFile", lambda path, mode="r", real=pa.OSFile: real(path if mode == "r" else "/dev/full", mode)
            )
            work()
        work()

    fails_then_works(lambda: preprocess("model", clips, out))
    fails_then_works(lambda: repack(out, tmp_path / "copy"))
    assert len(ids(tmp_path / "copy")) == 4


def test_the_loader_knows_what_preprocessing_knew(model, clips, out, tmp_path):
    preprocess("model", clips, out, height=32, width=48, num_frames=9, fps=12)
    repack(out, tmp_path / "copy")
    expected = {"height": 32, "width": 48, "num_frames": 9, "fps": 12}
    assert loader(out).clip_settings == loader(tmp_path / "copy").clip_settings == expected


def test_the_summary_says_what_was_left_out_and_its_options_keep_it(model, tmp_path, out):
    add_clip(tmp_path / "long.mp4", gradient(48, 80, 68), "word " * 900)
    add_clip(tmp_path / "strip.mp4", gradient(48, 200, 17))
    Image.new("RGB", (16, 10)).save(tmp_path / "small.png")
    (tmp_path / "small.txt").touch()
    for _ in range(2):
        captions, unused, cropped, enlarged = preprocess("model", tmp_path, out).omissions
    assert "512 tokens: 1" in captions and report(out)["long.mp4"]["caption_tokens"] > 900
    assert "75% (long.mp4); 60% of all" in unused and "--windows 4" in unused
    assert "60% (strip.mp4, 200x48)" in cropped and "5.0 times (small.png" in enlarged
    assert "unused" not in str(preprocess("model", tmp_path, out.with_name("more"), windows=4))
    assert "strip" not in str(preprocess("model", tmp_path, out.with_name("wide"), height=48, width=192))


def test_a_long_prompt_is_named(model, tmp_path, out):
    (tmp_path / "prompts.txt").write_text("a cat\n" + "word " * 900)
    assert "prompts.txt, line 2, loses" in str(preprocess("model", tmp_path / "prompts.txt", out))


@pytest.mark.parametrize("part", ["vae", "text_encoder"])
def test_other_encoder_weights_are_refused_and_another_precision_is_not(model, clips, out, wan_folder, tmp_path, part):
    preprocess("model", clips, out)
    config = jaxvideo.load_config({"models": {"student": {"init_from": str(wan_folder)}}})

    def changed(name, change):
        folder = shutil.copytree(wan_folder, tmp_path / name)
        for file in (folder / part).glob("*.safetensors"):
            save_file({key: change(value) for key, value in load_file(file).items()}, file)
        return open_model(folder)[0]

    open_loader(config, config.method, changed("half", np.float16), str(out))
    other = changed("other", lambda value: value * 1.1)
    with pytest.raises(InputError, match="weights differ.*into a new folder"):
        open_loader(config, config.method, other, str(out))
    model.signature = other.signature
    save_clip(clips / "0.mp4", numbered(9))
    with pytest.raises(InputError, match="weights differ"):
        preprocess("model", clips, out)
    preprocess("model", clips, tmp_path / "new")
    open_loader(config, config.method, other, str(tmp_path / "new"))


def test_a_strangers_contact_sheet_is_kept(wan_folder, model, clips, out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jaxvideo.preprocessing.inspection._contact_sheet", lambda *_: gradient(8, 8)[0])
    preprocess("model", clips, out)
    (sheet := tmp_path / "~draft.png").write_bytes(b"mine")
    with pytest.raises(InputError, match="--overwrite"):
        inspect(out, wan_folder, "~draft.png")
    assert sheet.read_bytes() == b"mine"
    for overwrite in True, False:
        assert inspect(out, wan_folder, "~draft.png", overwrite).sheet.resolve() == sheet


def test_a_dry_run_writes_nothing(model, clips, out):
    assert preprocess("model", clips, out, dry_run=True).rows == 4
    assert not out.exists() and not model.loaded
