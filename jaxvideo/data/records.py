"""The lines, entries or rows of a text file that people write: txt, csv, tsv, json or jsonl."""

import contextlib
import csv
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxvideo.errors import InputError
from jaxvideo.storage.json_text import parse_json

Records = list[tuple[str, Any]]
"""Each comes after its place, such as "line 3". A table row's cells past the header are under the key None."""


def read_records(path: Path, max_bytes: int) -> Records:
    if (suffix := path.suffix.lower()) not in _READERS:
        raise InputError(f"{path} is not a list or a table. Use {', '.join(_READERS)}; for clips, give their folder.")
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path} is over the limit of {max_bytes >> 20} MiB. Split it.")
        if "\0" in (text := path.read_text(encoding="utf-8-sig")):
            raise InputError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
        return _READERS[suffix](path, text)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    except (OSError, csv.Error) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def column_name(written: str) -> str:
    return "_".join(written.lower().replace("-", " ").split())


def is_blank(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(is_blank, value.values() if isinstance(value, dict) else value))
    return value is None or (isinstance(value, str) and not value.strip())


def numbered(unit: str, rows: Iterable[Any]) -> Records:
    return [(f"{unit} {number}", row) for number, row in enumerate(rows, 1)]


def _lines(path: Path, text: str) -> Records:
    return numbered("line", text.split("\n"))


def _json_lines(path: Path, text: str) -> Records:
    return [
        (where, parse_json(line, f"{path}, {where}", trailing_commas=True) if line.strip() else None)
        for where, line in _lines(path, text)
    ]


def _json(path: Path, text: str) -> Records:
    content = parse_json(text, path, trailing_commas=True)
    if isinstance(content, dict) and content and all(Path(name).suffix for name in content):
        cells = (value if isinstance(value, dict) else {"caption": value} for value in content.values())
        return numbered("entry", ({"file_name": name} | row for name, row in zip(content, cells, strict=True)))
    entries = content.get("data") if isinstance(content, dict) else content
    if not isinstance(entries, list):
        raise InputError(f'{path} must hold a list, alone or under "data", or a caption under each file name.')
    return numbered("entry", entries)


def _table(path: Path, text: str) -> Records:
    # Captions are full of commas and semicolons, so only the header can tell the separator.
    header = text.lstrip().partition("\n")[0]
    separator = max("\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|", key=header.count)
    rows = _tab_separated(path, text) if separator == "\t" else _quoted(text, separator)
    rows = [(line, cells) for line, cells in rows if not is_blank(cells)]
    names = rows[0][1] if rows else []
    written = [column_name(name) for name in names if name.strip()]
    if twice := [name for name in written if written.count(name) > 1]:
        raise InputError(f"{path} has two columns called {twice[0]}. Rename or remove one.")
    return [
        (f"line {line}", dict.fromkeys(names) | dict(zip(names, cells, strict=False)) | {None: cells[len(names) :]})
        for line, cells in rows[1:]
    ]


def _quoted(text: str, separator: str) -> list[tuple[int, list[str]]]:
    """Each row's first line and its cells."""
    reader, rows, line = csv.reader(io.StringIO(text), delimiter=separator, strict=True), [], 1
    try:
        for cells in reader:
            rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f'line {line}: {error}. Inside a quoted cell, write a quote as "".') from error
    return rows


def _tab_separated(path: Path, text: str) -> list[tuple[int, list[str]]]:
    """Spreadsheets quote cells as in a CSV file. Scripts do not, and then a quote is only a character."""
    with contextlib.suppress(csv.Error):
        rows = _quoted(text, "\t")
        broken = [(line, cell) for line, cells in rows for cell in cells if "\n" in cell]
        if broken and "\t" not in text:
            raise InputError(
                f"{path}, line {broken[0][0]} opens a quote that closes on a later line, so it may be one row or "
                "several. Put each on one line, or save the file as .txt or .csv."
            )
        if not any("\t" in cell for _, cell in broken):  # such a cell would have swallowed a row
            return rows
    return list(enumerate((line.split("\t") for line in text.split("\n")), 1))


_READERS = {".txt": _lines, ".csv": _table, ".tsv": _table, ".json": _json, ".jsonl": _json_lines}
