"""Finding clips and their captions."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jaxvideo.data.paths import refuse_precomputed
from jaxvideo.errors import InputError
from jaxvideo.media import HeldClip
from jaxvideo.preprocessing.manifests import Entry, manifests_among, read_manifest
from jaxvideo.preprocessing.names import SUFFIXES, is_media, name_key
from jaxvideo.storage import list_files
from jaxvideo.storage.json_text import check_text

MAX_CAPTION_BYTES = 100_000
_TABLES = (".json", ".jsonl", ".csv", ".tsv", ".parquet")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Input:
    file: str
    """The path below the input folder, suffix included. It is the row's id."""
    path: Path
    caption: str
    load: Callable[[], HeldClip] | None = None
    """For a clip inside a dataset. `path` is then a file that changes when the dataset does."""

    def media(self) -> Path | HeldClip:
        return self.load() if self.load else self.path


def find_inputs(input: Path, legacy: bool = False) -> tuple[list[Input], dict[str, str]]:
    """The captioned clips and stills of a folder or a manifest, and for each file that is left out, why.

    `legacy` finds captions as version 1 datasets did, where a manifest wins over a .txt file that differs from it.
    """
    if input.is_file():
        found = _Found(input.parent)
        found.add_listed(read_manifest(input))
    elif input.is_dir():
        found, names = _Found(input), list_files(input)
        if not any(is_media(name.name) for name in names):
            refuse_precomputed(input)
        manifests = manifests_among(input, names, legacy)
        for manifest in manifests:
            found.add_listed(read_manifest(input / manifest))
        found.add_paired([name for name in names if name not in manifests], report_spare_captions=not manifests)
        if found.conflicts:
            conflict = (
                f"{found.conflicts[0]} differs from the caption in {input / manifests[0]}; {len(found.conflicts)} such "
                "files do. Make them agree or remove one, or give the manifest itself as --input."
            )
            if not legacy:
                raise InputError(conflict)
            logger.warning("%s Until then the manifest counts.", conflict)
    else:
        raise InputError(f"{input} is not a folder or a file. Give a folder of clips, a manifest or a list of prompts.")
    if not found.inputs and not found.problems:
        raise InputError(f"{input} holds no clips or stills. The known types are {' '.join(SUFFIXES)}.")
    return sorted(found.inputs.values(), key=lambda input: Path(input.file)), found.problems


@dataclass
class _Found:
    folder: Path
    inputs: dict[str, Input] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    conflicts: list[Path] = field(default_factory=list)
    """Caption files that say something other than the manifest does."""

    def add_listed(self, entries: Iterable[Entry]) -> None:
        folder = Path(os.path.abspath(self.folder))  # noqa: PTH100 (resolve would follow links)
        for source, path, caption in entries:
            path = Path(os.path.abspath(path))  # noqa: PTH100
            file = (path.relative_to(folder) if path.is_relative_to(folder) else path).as_posix()
            if file in self.inputs:
                if caption != self.inputs[file].caption:
                    self.problems[source] = f"{source} lists {file} again. Its first caption is used."
                continue
            try:
                if not os.path.isfile(path):  # noqa: PTH113 (Path raises for a name that is too long)
                    raise InputError(f"{source} lists {path}, but there is no such file.")
                if caption is None:
                    raise InputError(f"{source} has no caption for {file}. Give text; it may be empty.")
                check_text(file + caption, source)
                if len(caption.encode()) > MAX_CAPTION_BYTES:
                    raise InputError(f"{source} is over the limit of {MAX_CAPTION_BYTES:,} bytes for a caption.")
                self.problems.pop(file, None)
                self.inputs[file] = Input(file, path, caption)
            except InputError as error:
                self.problems[file] = str(error)

    def add_paired(self, names: Sequence[Path], report_spare_captions: bool) -> None:
        """Each clip that no manifest lists, with the .txt file beside it."""
        captions, paired = defaultdict(list), set()
        for name in names:
            if name.suffix.lower() == ".txt" and not name.name.startswith("."):
                captions[name.parent, name_key(name.stem)].append(name)
        tables = [self.folder / name for name in names if name.suffix.lower() in _TABLES]
        unread = f" If {tables[0]} has the captions, give it as --input." if tables and report_spare_captions else ""
        for name in names:
            if not is_media(name.name) or (file := name.as_posix()) in self.problems:
                continue
            stems, path = (name.name, name.stem), self.folder / name  # a.mp4.txt, then a.txt
            beside = [caption for stem in stems for caption in captions.get((name.parent, name_key(stem)), [])]
            exact = [caption for caption in beside if caption.stem in stems]
            paired.update(beside)
            caption = self.folder / (exact or beside)[0] if exact or len(beside) == 1 else None
            try:
                if file in self.inputs:
                    if caption and read_caption(caption).split() != self.inputs[file].caption.split():
                        self.conflicts.append(caption)
                    continue
                _check_name(self.folder, name)
                if caption is None:
                    advice = f"Write {name.stem}.txt beside it; it may be empty.{unread}"
                    raise InputError(f"{path} has no caption. {advice}")
                self.inputs[file] = Input(file, path, read_caption(caption))
            except InputError as error:
                self.problems[caption.name if caption and file in self.inputs else file] = str(error)
        if report_spare_captions:
            for name in sorted({name for group in captions.values() for name in group} - paired):
                self.problems[name.as_posix()] = f"{self.folder / name} has no clip or still of a known type beside it."


def read_caption(path: Path) -> str:
    try:
        if not path.is_file():
            raise InputError(f"{path} is not a regular file. Mend the link, or write the caption there.")
        if path.stat().st_size > MAX_CAPTION_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_CAPTION_BYTES:,} bytes for a caption. Shorten it.")
        caption = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in caption:
        raise InputError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return caption.strip()


def _check_name(folder: Path, name: Path) -> None:
    if name.name.startswith("."):
        raise InputError(f"{folder / name} is a hidden file. If it is a real clip, take the dot off its name.")
    if not (folder / name).is_file():
        raise InputError(f"{folder / name} is not a regular file. Mend the link, or put the clip there.")
    try:
        name.as_posix().encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The name {str(folder / name)!r} is not UTF-8. Rename the file.") from error
