"""Where generated videos go. Only an earlier generated video is ever replaced, unless the user says otherwise."""

import contextlib
import itertools
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Generator
from pathlib import Path

from jaxvideo.errors import InputError
from jaxvideo.media import check_video_path, video_comment
from jaxvideo.storage import (
    AnyPath,
    Stamp,
    atomic_file,
    check_space,
    locate,
    remove_partial_files,
    stamps,
    write_atomically,
)

logger = logging.getLogger(__name__)

COMMENT = "generate"
"""In each mp4 file, to tell it from a stranger's and from a run's validation videos."""
_LEAST_ROOM = 2**16
_EXTENSION = re.compile(r"\.[a-z][a-z0-9]{1,3}", re.IGNORECASE)

Writer = Callable[[AnyPath], None]


def names_a_folder(output: str) -> bool:
    """The `.5` of `samples-v1.5` is no extension."""
    path = locate(output)
    return output.endswith(("/", os.sep)) or not _EXTENSION.fullmatch(path.suffix) or path.is_dir()


class VideoFile:
    """One name. Building this checks it, so do that before the work of making the video."""

    def __init__(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        self._path, self._overwrite = check_video_path(path), overwrite
        self._found = self._stamp()
        if not overwrite and self._found and self._found.size and video_comment(self._path) != COMMENT:
            raise InputError(
                f"{self._path} exists, and is not a video that jaxvideo generated. Give another name, or replace it "
                "with --overwrite (in Python, overwrite=True)."
            )
        check_space(self._path, _LEAST_ROOM, "the video")

    def save(self, write: Writer, caption: str = "") -> AnyPath:
        """If another command has written there meanwhile, both results are kept: this one as `NAME-1.mp4`."""
        with tempfile.TemporaryDirectory(prefix="jaxvideo-") as folder:
            write(made := Path(folder, "video.mp4"))
            may_replace = self._overwrite or (self._found is not None and self._found == self._stamp())
            path, numbers = self._path, itertools.count(1)
            while not _copied(made, path, exclusive=not may_replace):
                path = self._path.parent / f"{self._path.stem}-{next(numbers)}.mp4"
        if path != self._path:
            logger.warning("Another command has written %s meanwhile, so this video is %s.", self._path, path)
        return path

    def _stamp(self) -> Stamp | None:
        return stamps(self._path.parent, [self._path.name])[self._path.name] if self._path.is_file() else None


class VideoFolder:
    """Numbers go on from the files that are there, and no two commands get the same one."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = locate(path)
        check_space(check_video_path(self._path / "video.mp4"), _LEAST_ROOM, "the videos")
        remove_partial_files(self._path, idle_seconds=3600)

    def save(self, write: Writer, caption: str = "") -> AnyPath:
        label = "-".join(re.findall(r"[^\W_]+", caption))[:48]
        with self._free_number() as number:
            write(path := self._path / f"{number:04}-{label}.mp4")
        return path

    @contextlib.contextmanager
    def _free_number(self) -> Generator[int]:
        """A hidden file holds the number until the video is there. One that a kill leaves costs only its number."""
        for number in itertools.count(max(self._taken(), default=-1) + 1):
            try:
                write_atomically(claim := self._path / f".{number:04}.taken", b"", exclusive=True)
            except FileExistsError:
                continue
            try:
                if number not in self._taken():
                    yield number
                    return
            finally:
                claim.unlink()

    def _taken(self) -> set[int]:
        return {int(found[1]) for path in self._path.glob("*.mp4") if (found := re.match(r"(\d{1,18})-", path.name))}


def _copied(source: Path, target: AnyPath, *, exclusive: bool) -> bool:
    try:
        with atomic_file(target, exclusive=exclusive) as scratch:
            shutil.copyfile(source, scratch)
    except FileExistsError:
        return False
    return True
