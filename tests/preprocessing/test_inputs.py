import os

import pytest

from jaxvideo.errors import InputError
from jaxvideo.preprocessing.inputs import find_inputs


def make(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)
    inputs, problems = find_inputs(folder)
    return {input.file: input.caption for input in inputs}, problems


@pytest.mark.parametrize(
    ("stored", "caption"),
    [
        (b"\xef\xbb\xbfa cat", "a cat"),
        (b"\r\na cat\r\nruns \r\n\r\n", "a cat\nruns"),
        ("一只猫 “runs”".encode(), "一只猫 “runs”"),
        (b"007", "007"),
        (b"", ""),
    ],
)
def test_captions_load_as_people_save_them(tmp_path, stored, caption):
    assert make(tmp_path, {"a.mp4": b"", "a.txt": stored}) == ({"a.mp4": caption}, {})


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ("café".encode("cp1252"), "not UTF-8"),
        ("a cat".encode("utf-16"), "not UTF-8"),
        ("a cat".encode("utf-16-le"), "not UTF-8"),
        (b"a" * 100_001, "limit"),
    ],
    ids=["cp1252", "utf-16", "utf-16 without a mark", "too long"],
)
def test_unreadable_captions_are_named(tmp_path, stored, cause):
    inputs, problems = make(tmp_path, {"a.mp4": b"", "a.txt": stored})
    assert not inputs and "a.txt" in problems["a.mp4"] and cause in problems["a.mp4"]


def test_each_clip_finds_its_own_caption(tmp_path):
    pairs = {
        "a.b.mp4": "a.b.txt",
        "a.c.mp4": "a.c.txt",
        "deep/er/a.b.mp4": "deep/er/a.b.txt",
        "IMG_1.MOV": "img_1.TXT",
        "b.png": "b.png.txt",
        "b.mp4": "b.txt",
        "cafe\u0301.mp4": "caf\u00e9.txt",
    }
    files = dict.fromkeys(pairs, b"") | {caption: caption.encode() for caption in pairs.values()}
    assert make(tmp_path, files) == (pairs, {})


def test_files_left_out_are_accounted_for(tmp_path):
    (tmp_path / "link.mp4").symlink_to(tmp_path / "nowhere")
    names = ["bare.mp4", "._x.mp4", "._x.txt", "y.heic", "y.txt", "link.txt", ".cache/z.mp4", "Thumbs.db"]
    inputs, problems = make(tmp_path, dict.fromkeys(names, b""))
    causes = {"bare.mp4": "no caption", "._x.mp4": "hidden", "y.txt": "no clip", "link.mp4": "link"}
    assert not inputs and problems.keys() == causes.keys()
    assert all(name in problems[name] and cause in problems[name] for name, cause in causes.items())


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="other systems refuse such names")
def test_a_name_that_is_not_utf8_is_refused(tmp_path):
    inputs, problems = make(tmp_path, {os.fsdecode(b"caf\xe9" + suffix): b"" for suffix in (b".mp4", b".txt")})
    assert not inputs and "Rename" in problems.popitem()[1]


@pytest.mark.parametrize(("name", "cause"), [("", "no clips"), ("absent", "not a folder")])
def test_a_folder_without_clips_is_refused(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        find_inputs(tmp_path / name)


def test_a_folder_of_precomputed_latents_is_named(tmp_path):
    with pytest.raises(InputError, match="data repack --model.*Lightricks"):
        make(tmp_path, {".precomputed/latents/a.pt": b"", ".precomputed/conditions/a.pt": b""})
