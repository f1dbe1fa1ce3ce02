"""Files that list clips and their captions: tables, FastVideo's `merge.txt`, and two lists aligned by line."""

import itertools
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from jaxvideo.data.parquet_file import UNREADABLE, read_footer, unreadable
from jaxvideo.data.records import Records, column_name, is_blank, read_records
from jaxvideo.data.schema import TEXT
from jaxvideo.errors import InputError
from jaxvideo.preprocessing.names import Finder, is_media, written_path

MAX_MANIFEST_BYTES = 2**30
_MERGE = "merge.txt"
_FOUND_IN_FOLDERS = ("videos2caption.json", "metadata.jsonl", "metadata.csv", "videos.txt")  # the first one counts
_FOUND_IF_THEY_LIST_CLIPS = (
    *(f"{stem}.{kind}" for stem in ("metadata", "captions", "dataset") for kind in ("jsonl", "json", "csv", "tsv")),
    *("video.txt", "images.txt", "image.txt"),
)
_CAPTION_LISTS = ("prompt.txt", "prompts.txt", "captions.txt", "caption.txt")
_FILE_COLUMNS = ("file_name", "path", "file", "filename")
_MEDIA_COLUMNS = ("video", "video_path", "media_path", "image", "image_path")
_CAPTION_COLUMNS = ("caption", "cap", "text", "prompt")

logger = logging.getLogger(__name__)


class Entry(NamedTuple):
    source: str
    """The manifest and its line, for messages."""
    path: Path
    caption: str | None


def manifests_among(folder: Path, names: Sequence[Path], legacy: bool) -> list[Path]:
    """At most one for each folder of a listing. A `merge.txt` at the top speaks for all of them.

    Version 1 datasets, which `legacy` is for, knew fewer names.
    """
    chosen = [name for name in names if name.as_posix().lower() == _MERGE][:1]
    if not chosen:
        order = _FOUND_IN_FOLDERS + (() if legacy else _FOUND_IF_THEY_LIST_CLIPS)
        known = [name for name in names if name.name.lower() in order and _lists_clips(folder / name)]
        known.sort(key=lambda name: order.index(name.name.lower()), reverse=True)
        chosen = sorted({name.parent: name for name in known}.values())
    if chosen:
        logger.info("Captions come from %s%s.", chosen[0], f" and {len(chosen) - 1} more" if chosen[1:] else "")
    return chosen


def is_manifest(path: Path) -> bool:
    """Whether a file lists clips, where it might list prompts. One clip is enough."""
    if path.name.lower() in (_MERGE, *_FOUND_IN_FOLDERS):
        return True
    if path.suffix.lower() == ".parquet":
        _refuse_parquet_manifest(path)
        return False
    rows = [row for _, row in _filled(path)]
    lines = [
        row for row in rows if isinstance(row, str) and (is_media(row) or _is_merge_line(row) or _is_table_line(row))
    ]
    # A prompt may end as a file name does, so one line counts only if there is such a file.
    if 2 * len(lines) > len(rows) or any(_is_file(path.parent, line) for line in lines):
        return True
    return any(_names_a_clip(path.parent, _cells(row)) for row in rows)


def read_manifest(path: Path) -> list[Entry]:
    finder = Finder()
    if path.suffix.lower() != ".txt":
        return list(_table(path, path.parent, finder))
    lines = _filled(path)
    if path.name.lower() == _MERGE or any(_is_merge_line(line) for _, line in lines):
        return [entry for where, line in lines for entry in _merged(path, where, line, finder)]
    if lines and all(_is_table_line(line) and not is_media(line) for _, line in lines[1:] or lines):
        raise InputError(
            f"{path} has a clip and its caption on each line. Save it as .csv or .tsv, with file_name and caption in "
            "a first row."
        )
    return _aligned(path, finder)


def _table(path: Path, folder: Path, finder: Finder) -> Iterator[Entry]:
    for where, row in _filled(path):
        source, cells = f"{path}, {where}", _cells(row)
        if not isinstance(file := _file_of(cells), str):
            raise InputError(f"{source} names no file. Put it in a column called file_name, named in the first row.")
        if not is_blank(row.get(None)):
            raise InputError(f"{source}: more cells than the header has. Put quotes around a caption with commas.")
        caption = next((cells[name] for name in _CAPTION_COLUMNS if name in cells), None)
        if isinstance(caption, list):
            caption = next(iter(caption), None)
        if caption is None and cells.keys().isdisjoint(_CAPTION_COLUMNS):
            raise InputError(f"{source} has no caption. Put it in a column called {' or '.join(_CAPTION_COLUMNS)}.")
        yield Entry(source, _clip(folder, file, finder), caption.strip() if isinstance(caption, str) else None)


def _merged(path: Path, where: str, line: str, finder: Finder) -> Iterator[Entry]:
    if not _is_merge_line(line):
        raise InputError(f"{path}, {where} must be a folder of clips, a comma and a .json file.")

    def locate(text: str) -> Path:
        """FastVideo reads these from the working folder, which for a dataset that has moved is gone."""
        written = written_path(text)
        tails = [(path.parent, PurePosixPath(*written.parts[start:])) for start in range(len(written.parts) + 1)]
        for base, tail in (tails[0], (Path.cwd(), written), *tails[1:]):
            if (found := finder.find(base, tail)) and (tail.parts or written.suffix.lower() != ".json"):
                return found
        raise InputError(f"{path}, {where} names {written}, which is neither beside it nor in the working folder.")

    folder, _, table = line.rpartition(",")
    return _table(locate(table), locate(folder), finder)


def _aligned(path: Path, finder: Finder) -> list[Entry]:
    beside = (finder.find(path.parent, PurePosixPath(name)) for name in _CAPTION_LISTS)
    if (other := next(filter(None, beside), None)) is None:
        raise InputError(f"{path} lists clips. Put their captions in prompt.txt beside it, one on each line.")
    files, captions = _filled(path), _filled(other)
    if len(files) != len(captions):
        # A blank line is an empty caption only if all the others, and the last, line up.
        by_line = dict(captions)
        if not (by_line.keys() < dict(files).keys() and files[-1][0] in by_line):
            raise InputError(
                f"{path} lists {len(files)} clips, but {other} has {len(captions)} captions. Line them up."
            )
        where, file = next((where, file) for where, file in files if where not in by_line)
        logger.warning("%s, %s is blank, so %s has an empty caption.", other, where, file.strip())
        captions = [(where, by_line.get(where, "")) for where, _ in files]
    elif (lines := _line_numbers(files)) != (own := _line_numbers(captions)):
        for list_path, numbers in (other, own), (path, lines):
            if len({after - before for before, after in itertools.pairwise(numbers)}) > 1:  # not just double-spaced
                blank = next(before + 1 for before, after in itertools.pairwise(numbers) if after > before + 1)
                raise InputError(
                    f"{list_path}, line {blank} is blank, so the lines of {path.name} and {other.name} may not belong "
                    "together after it. Remove it, or put each caption on the line of its clip."
                )
    return [
        Entry(f"{path}, {where}", _clip(path.parent, file, finder), caption.strip())
        for (where, file), (_, caption) in zip(files, captions, strict=True)
    ]


def _clip(folder: Path, text: str, finder: Finder) -> Path:
    """FastVideo keeps the clips of a manifest in `videos/` beside it."""
    written = written_path(text)
    return finder.find(folder, written) or finder.find(folder, "videos" / written) or folder / written


def _filled(path: Path) -> Records:
    return [(where, row) for where, row in read_records(path, MAX_MANIFEST_BYTES) if not is_blank(row)]


def _cells(row: Any) -> Mapping[str, Any]:
    return {column_name(name): value for name, value in row.items() if name} if isinstance(row, dict) else {}


def _line_numbers(lines: Records) -> list[int]:
    return [int(where.removeprefix("line ")) for where, _ in lines]


def _file_of(cells: Mapping[str, Any]) -> Any:
    """From a known column, or else from the only other one that names a clip or still."""
    named = [cells[name] for name in (*_FILE_COLUMNS, *_MEDIA_COLUMNS) if not is_blank(cells.get(name))]
    if known := [file for file in named if is_media(file)]:
        return known[0]
    others = _media_cells(cells)
    return others[0] if len(others) == 1 else next(iter(named), None)


def _media_cells(cells: Mapping[str, Any]) -> list[str]:
    return [cell for name, cell in cells.items() if is_media(cell) and name not in _CAPTION_COLUMNS]


def _names_a_clip(folder: Path, cells: Mapping[str, Any]) -> bool:
    if _media_cells(cells) or not all(is_blank(cells.get(name)) for name in _MEDIA_COLUMNS):
        return True
    return isinstance(file := _file_of(cells), str) and _is_file(folder, file)


def _is_file(folder: Path, text: str) -> bool:
    return os.path.isfile(folder / written_path(text))  # noqa: PTH113 (Path raises for a name that is too long)


def _lists_clips(path: Path) -> bool:
    """A file with a common name may be a trainer's settings, or one clip's caption."""
    try:
        return is_manifest(path)
    except InputError:
        return False


def _refuse_parquet_manifest(path: Path) -> None:
    try:
        columns = read_footer(path).schema.to_arrow_schema().names
    except UNREADABLE as error:
        raise unreadable(path, error) from error
    files = [name for name in columns if column_name(name) in (*_FILE_COLUMNS, *_MEDIA_COLUMNS)]
    if files and f"{TEXT}_bytes" not in columns:
        raise InputError(
            f"{path} lists clips in its column {files[0]}, and parquet manifests are not read. Save it as jsonl or "
            "csv, with the clips as files."
        )


def _is_table_line(line: str) -> bool:
    return is_media(re.split("[,;|\t]", line)[0])


def _is_merge_line(row: Any) -> bool:
    return isinstance(row, str) and "," in row and row.strip().lower().endswith(".json")
