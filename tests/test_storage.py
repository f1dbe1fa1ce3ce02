"""Writing files and folders on a disk. tests/test_buckets.py has the same for buckets."""

import errno
import os
import resource
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save_file

from jaxvideo.errors import DiskFullError, InputError
from jaxvideo.storage import (
    atomic_file,
    is_whole,
    locate,
    remove_partial_files,
    staged_folder,
    stamps,
    write_atomically,
)

NOISE = np.random.default_rng(0).integers(0, 256, 2**21, np.uint8)


def names(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


def killed(program, *arguments):
    status = subprocess.call([sys.executable, "-c", f"import os, sys; from pathlib import Path\n{program}", *arguments])
    assert status == -signal.SIGKILL


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_files_follow_the_umask_even_if_their_writer_does_not(tmp_path, umask):
    before = os.umask(umask)
    try:
        with atomic_file(tmp_path / "file") as scratch:
            save_file({"a": NOISE}, scratch)
        with staged_folder(tmp_path / "folder") as staged:
            save_file({"a": NOISE}, staged / "file")
    finally:
        os.umask(before)
    modes = [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("file", "folder/file", "folder")]
    assert modes == [0o666 & ~umask, 0o666 & ~umask, 0o777 & ~umask]


def test_of_many_exclusive_writers_exactly_one_gets_the_name(tmp_path):
    def claim(number):
        try:
            write_atomically(tmp_path / "video", str(number), exclusive=True)
        except FileExistsError:
            return None
        return str(number)

    with ThreadPoolExecutor(8) as pool:
        assert [winner for winner in pool.map(claim, range(16)) if winner] == [(tmp_path / "video").read_text()]
    assert names(tmp_path) == ["video"]


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_bytes(NOISE.tobytes()),
        lambda path: save_file({"a": NOISE}, path),
        lambda path: pq.write_table(pa.table({"a": NOISE}), path),
    ],
)
def test_no_room_is_one_error_from_any_writer_and_the_old_file_stays(tmp_path, write):
    (tmp_path / "file").write_text("old")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, before[1]))
    try:
        with pytest.raises(DiskFullError, match="Cannot write .*/file: File too large"):  # noqa: SIM117
            with atomic_file(tmp_path / "file") as scratch:
                write(scratch)
        with pytest.raises(DiskFullError, match="/folder: "), staged_folder(tmp_path / "folder") as staged:
            write(staged / "file")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert names(tmp_path) == ["file"] and (tmp_path / "file").read_text() == "old"


def test_another_error_is_not_called_a_full_disk(tmp_path):
    with pytest.raises(OSError, match="Input/output"), atomic_file(tmp_path / "file"):
        raise OSError(errno.EIO, os.strerror(errno.EIO))


@pytest.mark.parametrize("kind", ["new", "here", "mount point", "link", "dangling link"])
def test_a_staged_folder_may_be_any_empty_place(tmp_path, monkeypatch, kind):
    real = output = tmp_path / "real"
    if "link" in kind:
        (output := tmp_path / "link").symlink_to(real)
    if kind not in ("new", "dangling link"):
        real.mkdir()
        identity = real.stat().st_ino  # a mount point cannot be replaced, and a shell would be left in the old folder
    if kind == "here":
        monkeypatch.chdir(real)
        output = Path()
    if kind == "mount point":
        (real / "lost+found").mkdir()
    with staged_folder(output) as staged:
        write_atomically(staged / "a/b", "b")
        assert not is_whole(output)
    assert is_whole(output) and (output / "a/b").read_text() == "b"
    assert set(names(tmp_path)) - {"link", "real/lost+found"} == {"real", "real/a", "real/a/b"}
    assert kind in ("new", "dangling link") or real.stat().st_ino == identity


@pytest.mark.parametrize("moment", ["writing a new folder", "writing", "moving"])
def test_a_rerun_clears_what_a_kill_left(tmp_path, moment):
    if "new" not in moment:
        (tmp_path / "out").mkdir()
    program = """
from jaxvideo.storage import staged_folder
rename = Path.rename
Path.rename = lambda *paths: os.kill(os.getpid(), 9) if paths[0].name == "index" else rename(*paths)
with staged_folder(Path(sys.argv[1]), last="index") as staged:
    for name in ("index", "old"):
        (staged / name).touch()
    if sys.argv[2] != "moving":
        os.kill(os.getpid(), 9)
"""
    killed(program, tmp_path / "out", moment)
    assert not is_whole(tmp_path / "out") and (tmp_path / "out/old").exists() == (moment == "moving")
    with staged_folder(tmp_path / "out") as staged:
        (staged / "new").touch()
    assert names(tmp_path) == ["out", "out/new"]


def test_a_staged_folder_can_be_resumed_and_is_never_shared_or_put_over_files(tmp_path):
    with pytest.raises(KeyboardInterrupt), staged_folder(tmp_path / "out", resume=True) as staged:
        (staged / "first").touch()
        with pytest.raises(InputError, match="Another process is writing"), staged_folder(tmp_path / "out"):
            pass
        raise KeyboardInterrupt
    with staged_folder(tmp_path / "out", resume=True) as staged:
        (staged / "second").touch()
    with pytest.raises(InputError, match="not empty"), staged_folder(tmp_path / "out"):
        pass
    assert names(tmp_path) == ["out", "out/first", "out/second"]


def test_partial_files_go_but_not_from_under_a_live_writer(tmp_path):
    program = "from jaxvideo.storage import atomic_file\nwith atomic_file(Path(sys.argv[1])): os.kill(os.getpid(), 9)"
    killed(program, tmp_path / "a")
    os.utime(next(tmp_path.iterdir()), (0, 0))
    with atomic_file(tmp_path / "b"):
        remove_partial_files(tmp_path, idle_seconds=3600)
    assert names(tmp_path) == ["b"]


def test_a_stamp_changes_with_the_file_even_if_its_time_is_put_back(tmp_path):
    (file := tmp_path / "a").write_text("one")
    os.utime(file, (0, 0))
    before, changed_at = stamps(tmp_path, ["a"]), file.stat().st_ctime_ns
    while file.stat().st_ctime_ns == changed_at:
        file.write_text("two")
        os.utime(file, (0, 0))
    assert before["a"].size == 3 and stamps(tmp_path, ["a"]) != before


@pytest.mark.parametrize("text", ["a\0b", "\ud83d.png", "x" * 256, "s3://bucket/run"])
def test_what_cannot_be_a_path_is_refused(text):
    with pytest.raises(InputError):
        locate(text)


def test_a_tilde_is_a_home_only_where_there_is_one():
    assert (locate("~/a"), locate("~draft.png")) == (Path.home() / "a", Path("~draft.png"))


def test_storage_imports_without_the_packages_that_only_buckets_need():
    program = "import sys, jaxvideo.storage; print(*sys.modules)"
    assert not {"platformdirs", "gcsfs", "jax"} & set(
        subprocess.check_output([sys.executable, "-c", program], text=True).split()
    )
