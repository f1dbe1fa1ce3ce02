"""The spellings of `data_path`, and which files below a root are for training."""

import logging
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from jaxvideo.errors import InputError
from jaxvideo.storage import AnyPath, is_whole, list_files, locate

DataPath = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | Mapping[Any, int]

SETTINGS = "preprocess.json"
ASIDE, ASIDE_SUFFIX = ".aside", ".rows"
"""Rows that have left a dataset. FastVideo would read a .parquet file even in a hidden folder."""

MAX_REPEAT = 100_000
_FASTVIDEO_VALIDATION = {"validation_dataset", "validation_parquet_dataset"}
_TRAINING = re.compile(r"(train|training|combined)(?![a-z])", re.IGNORECASE)
_HELD_OUT = re.compile(r"(validation|valid|val|eval|test)(?![a-z])", re.IGNORECASE)

logger = logging.getLogger(__name__)


def root_repeats(path: DataPath) -> Counter[AnyPath]:
    if isinstance(path, Mapping):
        entries = list(path.items())
    elif isinstance(path, str) and not _exists(path):
        entries = [_split_repeat(entry.strip()) for entry in path.split(",") if entry.strip()]
    else:
        entries = [_split_repeat(entry) for entry in ([path] if isinstance(path, str | os.PathLike) else path)]
    repeats: Counter[AnyPath] = Counter()
    for root, repeat in entries:
        if not isinstance(repeat, int) or repeat > MAX_REPEAT:
            raise InputError(f"The repeat of {root} is {repeat!r}. Give a whole number up to {MAX_REPEAT}.")
        if repeat > 0:
            repeats[locate(root).absolute()] += repeat
    return repeats


def _exists(text: str) -> bool:
    """A list of roots may be too long to be a path, and so is not given to `locate`."""
    return os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111


def _split_repeat(entry: str | os.PathLike[str]) -> tuple[str, int]:
    root, colon, repeat = os.fspath(entry).rpartition(":")
    if colon and repeat.strip().removeprefix("-").isdecimal() and not locate(entry).exists():
        return root.strip(), int(repeat)
    return os.fspath(entry), 1


def parquet_files(root: AnyPath) -> dict[str, AnyPath]:
    """By relative name."""
    if root.is_file():
        return {root.name: root}
    if not root.is_dir():
        raise InputError(f"There is no dataset at {root}. Give the output folder of `jaxvideo preprocess`.")
    if not is_whole(root):
        raise InputError(f"{root} is a copy that has not finished. Wait for it, or run `jaxvideo data repack` again.")
    names = [name for name in list_files(root) if name.suffix.lower() == ".parquet" and not name.name.startswith(".")]
    if not names:
        refuse_precomputed(root)
        raise InputError(f"{root} holds no .parquet files. Make them from clips with `jaxvideo preprocess`.")
    return {name.as_posix(): root / name for name in names}


def refuse_precomputed(root: AnyPath) -> None:
    if folder := precomputed_folder(root):
        raise InputError(
            f"{folder} holds .pt files of latents. Convert FastVideo's with `jaxvideo data repack --model`. Those of "
            "Lightricks' trainers are not read: preprocess the clips that they came from."
        )


def precomputed_folder(root: AnyPath) -> AnyPath | None:
    """FastVideo's folder of `torch.save`d samples, if `root` is one or holds one."""
    candidates = (root / ".precomputed", root)
    return next((path for path in candidates if (path / "latents").is_dir() and (path / "conditions").is_dir()), None)


def training_files(root: AnyPath) -> dict[str, AnyPath]:
    """Leaves out FastVideo's validation folders, and names such as `val` or `test` that have a `train` beside them."""
    files = parquet_files(root)
    steps = {name: _steps(name) for name in files}
    split = {above for path in steps.values() for above, part in path if _TRAINING.match(part)}
    held_out = {
        name: "/".join((*above, part))
        for name, path in steps.items()
        for above, part in path
        if part in _FASTVIDEO_VALIDATION or (above in split and _HELD_OUT.match(part))
    }
    if len(held_out) == len(files):
        raise InputError(f"{root} holds only a validation split. To train on it, give {root / min(held_out.values())}.")
    if held_out:
        logger.info("Left out %d held-out files of %s, such as %s.", len(held_out), root, min(held_out))
    return {name: path for name, path in files.items() if name not in held_out}


def _steps(name: str) -> list[tuple[tuple[str, ...], str]]:
    """Each part of a path, after the parts above it."""
    parts = tuple(name.split("/"))
    return [(parts[:depth], part) for depth, part in enumerate(parts)]
