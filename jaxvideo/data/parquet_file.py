"""Random access to the rows of one parquet file."""

import base64
import bisect
import contextlib
import functools
import itertools
import re
import threading
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jaxvideo.data.identity import DIGEST_LENGTH, cells_digest, digest_sum, fingerprint_of
from jaxvideo.data.pages import PagedColumn
from jaxvideo.data.schema import (
    BATCHED,
    DIGESTS_KEY,
    ENCODERS_KEY,
    FIRST_SIZE_KEY,
    FORMAT_VERSION,
    PROVENANCE_KEYS,
    TEXT,
    VERSION_KEY,
    Shape,
    check_size,
    decode_tensor,
    frame_rate,
    tensor_names,
    tensor_shape,
)
from jaxvideo.errors import InputError
from jaxvideo.storage import AnyPath, open_file

UNREADABLE = (OSError, ValueError, LookupError, pa.ArrowException)
_MEND = "Restore the file, or delete it and preprocess its clips again."
_BATCH_BYTES = 2**24
_few_whole_reads = threading.Semaphore(2)  # each may hold a page of 600 MB

Index = dict[str, Any]
"""What opening a dataset needs from a file, as JSON. `index_file` has the keys."""


class FileChangedError(InputError):
    """The file is gone, or is not the one that was indexed."""


def index_file(path: AnyPath, read_rows: bool = False) -> Index:
    """Reads the footer, ids, shapes and frame rates. With `read_rows`, all of a file that has no digests."""
    try:
        source, stamp = open_file(path)
        with source, pq.ParquetFile(source, page_checksum_verification=True) as file:
            rows, columns, stored = file.metadata.num_rows, file.schema_arrow.names, file.metadata.metadata or {}
            cells = file.read(["id", "fps", *(f"{name}_shape" for name in BATCHED)], use_threads=False).to_pydict()
            digests = _recorded_digests(file.metadata)
            if digests is None and read_rows:
                digests = _read_digests(open_rows(source, file.metadata))
    except UNREADABLE as error:
        raise unreadable(path, error) from error
    metadata = {key: stored[key.encode()].decode(errors="replace") for key in PROVENANCE_KEYS if key.encode() in stored}
    if encoders := stored.get(ENCODERS_KEY.encode()):  # too long to cache for every file
        metadata[ENCODERS_KEY] = fingerprint_of(encoders)
    if (version := metadata.get(VERSION_KEY)) not in (None, str(FORMAT_VERSION)):
        raise InputError(f"{path} has format version {version}, not {FORMAT_VERSION}. Upgrade jaxvideo.")
    for column in (f"{TEXT}_bytes", f"{TEXT}_shape"):
        if column not in columns:
            raise InputError(f"{path} has no column {column}, so it is not preprocessed data. Move it elsewhere.")
    parsed = {name: _parse_shapes(path, name, cells.get(f"{name}_shape", [None] * rows)) for name in BATCHED}
    packed = {name: pack_shapes(column) for name, column in parsed.items()}
    fps = list(map(frame_rate, cells.get("fps", [None] * rows)))
    ids = "|".join(str(name).replace("|", "/") for name in cells.get("id", [""] * rows))
    ids = base64.b64encode(zlib.compress(ids.encode())).decode()  # they would be the largest part of the cache
    index = {"stamp": stamp, "rows": rows, "columns": columns, "metadata": metadata, "shapes": packed, "fps": fps}
    return index | {"ids": ids, "digests": digests, "digest_sum": digest_sum(digests or "")}


def read_footer(path: AnyPath) -> pq.FileMetaData:
    with open_file(path)[0] as file:
        return pq.read_metadata(file)


def open_rows(source: pa.NativeFile, footer: pq.FileMetaData | None = None) -> pq.ParquetFile:
    """For reading in order, a page at a time, with checksums."""
    return pq.ParquetFile(source, metadata=footer, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)


def _recorded_digests(footer: pq.FileMetaData) -> str | None:
    """A program that edits a file may carry its metadata over, so they count only in a file laid out as ours are."""
    digests = (footer.metadata or {}).get(DIGESTS_KEY.encode(), b"").decode(errors="replace")
    if len(digests) != DIGEST_LENGTH * footer.num_rows or not re.fullmatch("[0-9a-f]*", digests):
        return None
    if not footer.num_rows:
        return ""
    chunk = footer.row_group(0).column(0)
    is_plain = chunk.compression == "UNCOMPRESSED" and not chunk.is_stats_set and not chunk.has_dictionary_page
    return digests if is_plain and footer.num_row_groups == footer.num_rows else None


def _read_digests(file: pq.ParquetFile) -> str | None:
    """None for a damaged file, whose rows are named when they are read."""
    with _few_whole_reads:
        try:
            return "".join(cells_digest(cells) for batch in _batches(file) for cells in batch.to_pylist())
        except UNREADABLE:
            return None


def _batches(file: pq.ParquetFile) -> Iterator[pa.RecordBatch]:
    footer = file.metadata
    size = sum(footer.row_group(group).total_byte_size for group in range(footer.num_row_groups))
    return file.iter_batches(max(1, _BATCH_BYTES * footer.num_rows // max(size, 1)), use_threads=False)


def pack_shapes(shapes: Iterable[Shape]) -> list[Any]:
    """[the distinct shapes, each row's place among them]"""
    distinct: dict[Shape, int] = {}
    places = [distinct.setdefault(shape, len(distinct)) for shape in shapes]
    return [list(distinct), places]


def unpack_shapes(distinct: Iterable[Iterable[int]], places: Iterable[int]) -> list[Shape]:
    shapes = [_shared(tuple(shape)) for shape in distinct]
    return [shapes[place] for place in places]


def unreadable(path: AnyPath, error: Exception) -> InputError:
    return InputError(f"{path} is not a readable parquet file ({_first_line(error)}). {_MEND}")


class ParquetFile:
    """Opens nothing until a row is read, and keeps neither a handle nor the footer, which takes 10 kB a row."""

    def __init__(self, path: AnyPath, index: Index) -> None:
        self.path, (self.size, self._version), self._rows = path, index["stamp"], index["rows"]
        self.digests: str | None = index["digests"]
        self.digest_sum: int = index["digest_sum"]
        self._ids: str = index["ids"]
        self.metadata: dict[str, str] = index["metadata"]
        self.first_size = int(self.metadata.get(FIRST_SIZE_KEY, self.size))
        """Before any repacking."""
        self.columns: tuple[str, ...] = _shared(tuple(index["columns"]))
        self.shapes = {name: unpack_shapes(*packed) for name, packed in index["shapes"].items()}
        self.fps: tuple[float | None, ...] = _shared(tuple(index["fps"]))
        self._paged: dict[str, PagedColumn | None] = {}

    def __len__(self) -> int:
        return self._rows

    def locate(self, row: int) -> str:
        return f"{self.path}, row {row}"

    def ids(self) -> list[str]:
        """For sorting: a `|` in an id is not kept."""
        return zlib.decompress(base64.b64decode(self._ids)).decode().split("|") if self._rows else []

    def damaged_rows(self) -> list[int]:
        with contextlib.suppress(*UNREADABLE), self._open() as source, open_rows(source) as file:
            if sum(batch.num_rows for batch in _batches(file)) == len(self):
                return []
        damaged = []
        for row in range(len(self)):
            try:
                self.read(row)
            except InputError:
                damaged.append(row)
        return damaged

    def read(
        self, row: int, tensors: Collection[str] | None = None, places: Mapping[str, np.ndarray] = {}
    ) -> dict[str, Any]:
        """A row's plain columns and its tensors, or just `id` and the named tensors. Absent tensors are left out."""
        stored = tensor_names(self.columns)
        parts = {f"{name}_{part}" for name in stored for part in ("bytes", "shape", "dtype")}
        plain = [name for name in self.columns if name not in parts and (tensors is None or name == "id")]
        with self._open() as file:
            values = {name: self._cell(file, row, name) for name in plain}
            for name in (name for name in stored if tensors is None or name in tensors):
                if (tensor := self._tensor(file, row, name, places.get(name))) is not None:
                    values[name] = tensor
        return values

    def _open(self) -> pa.NativeFile:
        try:
            file, stamp = open_file(self.path)
        except FileNotFoundError as error:
            raise self._changed() from error
        except OSError as error:
            raise unreadable(self.path, error) from error
        # Without digests, a file that was only touched could not be recognised again.
        if stamp.size != self.size or (self.digests is not None and stamp.version != self._version):
            raise self._changed()
        return file

    def _changed(self) -> FileChangedError:
        return FileChangedError(f"{self.path} has changed or gone since the dataset was opened. {_MEND}")

    def _tensor(self, file: pa.NativeFile, row: int, name: str, place: np.ndarray | None) -> np.ndarray | None:
        data, dtype = self._cell(file, row, f"{name}_bytes", place), self._cell(file, row, f"{name}_dtype")
        shape = self.shapes[name][row] if name in self.shapes else self._cell(file, row, f"{name}_shape")
        try:
            return decode_tensor(data or b"", tuple(shape or ()), dtype) if shape or data else None
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(f"{self.locate(row)}, column {name}_bytes is corrupt: {error}. {_MEND}") from error

    def _cell(self, file: pa.NativeFile, row: int, name: str, place: np.ndarray | None = None) -> Any:
        if name not in self.columns:
            return None
        try:
            group = bisect.bisect_right(self._group_starts, row) - 1
            start, stop = self._group_starts[group : group + 2].tolist()
            if paged := self._paged_column(name):
                cell = paged.read(file, group, row - start, stop - start, place)
                return cell if cell is None or name.endswith("_bytes") else cell.to_pybytes().decode(errors="replace")
            reader = pq.ParquetFile(file, metadata=_footer(self), page_checksum_verification=True)
            return reader.read_row_group(group, [name], use_threads=False).column(0)[row - start].as_py()
        except (FileChangedError, FileNotFoundError) as error:
            raise self._changed() from error
        except UNREADABLE as error:
            problem = f"column {name} cannot be read ({_first_line(error)})"
            raise InputError(f"{self.locate(row)}, {problem}. {_MEND}") from error

    def _paged_column(self, name: str) -> PagedColumn | None:
        """The columns that training reads go page by page, and so need the footer only once."""
        if name not in self._paged and (name == "id" or name.endswith(("_bytes", "_dtype"))):
            self._paged[name] = PagedColumn.of(self.path, _footer(self), name)
        return self._paged.get(name)

    @functools.cached_property
    def _group_starts(self) -> np.ndarray:
        footer = _footer(self)
        return np.array([0, *itertools.accumulate(footer.row_group(n).num_rows for n in range(footer.num_row_groups))])


@functools.lru_cache(maxsize=16)
def _footer(file: ParquetFile) -> pq.FileMetaData:
    with file._open() as source:
        return pq.read_metadata(source)


@functools.cache
def _shared(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Millions of rows share a few tuples."""
    return values


def _parse_shapes(path: AnyPath, name: str, column: Iterable[Any]) -> Iterable[Shape]:
    for row, stored in enumerate(column):
        if not isinstance(stored, list | None) or not all(isinstance(n, int) and n >= 0 for n in stored or ()):
            raise InputError(f"{path}, row {row}, column {name}_shape holds {stored!r}, not a shape. {_MEND}")
        check_size(stored or (), f"{path}, row {row}: {name}")
        yield tensor_shape(name, stored)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
