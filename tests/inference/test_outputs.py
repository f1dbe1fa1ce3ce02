import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from jaxvideo import InputError, Video
from jaxvideo.errors import DiskFullError
from jaxvideo.inference.outputs import VideoFile, VideoFolder, names_a_folder
from jaxvideo.media import read_clip, write_video


def grey(level):
    return Video(np.full((1, 16, 16, 3), level, np.uint8), 16)


def level_of(path):
    return read_clip(path, height=16, width=16, fps=16, max_frames=1).frames.mean()


@pytest.mark.parametrize(
    ("output", "is_folder"),
    [
        ("samples-v1.5/", True),
        ("samples-v1.5", True),
        ("out", True),
        ("a.mp4/", True),
        ("v1.5.mp4", False),
        ("a.avi", False),
    ],
)
def test_what_names_a_folder(output, is_folder):
    assert names_a_folder(output) == is_folder


def test_only_a_generated_video_is_replaced(tmp_path):
    write_video(path := tmp_path / "validation.mp4", [grey(50).frames], 16)
    with pytest.raises(InputError, match="overwrite=True"):
        grey(100).save(path)
    assert level_of(path) == pytest.approx(50, abs=2)
    grey(100).save(path, overwrite=True)
    assert level_of(grey(150).save(path)) == level_of(path) == pytest.approx(150, abs=2)


@pytest.mark.parametrize("was_there", [False, True])
def test_a_video_that_appears_during_sampling_is_kept_and_so_is_ours(tmp_path, was_there):
    if was_there:
        grey(10).save(tmp_path / "a.mp4")
    slow = VideoFile(tmp_path / "a.mp4")
    grey(100).save(tmp_path / "a.mp4")
    assert slow.save(lambda path: grey(200).save(path)) == tmp_path / "a-1.mp4"
    assert [level_of(tmp_path / name) for name in ("a.mp4", "a-1.mp4")] == pytest.approx([100, 200], abs=2)


def test_commands_that_share_a_folder_never_share_a_number(tmp_path):
    def command(number):
        folder = VideoFolder(tmp_path / "out")
        return [folder.save(lambda path: path.write_text(path.name), f"cat {number % 2}") for _ in range(10)]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(command, range(4)))
    files = list((tmp_path / "out").iterdir())
    assert len({file.name[:4] for file in files}) == len(files) == 40


def test_a_full_disk_is_named_before_sampling_or_after_and_loses_nothing(tmp_path, monkeypatch):
    def fail(*paths):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = grey(100).save(path := tmp_path / "a.mp4").read_bytes()
    monkeypatch.setattr(shutil, "copyfile", fail)
    with pytest.raises(DiskFullError, match="a.mp4"):
        grey(200).save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    for output in (VideoFile, VideoFolder):
        with pytest.raises(DiskFullError):
            output(tmp_path / "b.mp4")
