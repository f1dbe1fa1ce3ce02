"""One cell of a column of bytes or text, read from its own page.

pyarrow's smallest unit is the row group, which in FastVideo's files is 64 rows and 600 MB.
"""

import functools
import logging
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from zlib_ng.zlib_ng import crc32  # six times as fast as the standard one, which took a third of a row's time

from jaxvideo.data.page_header import PageHeader, decode_runs
from jaxvideo.storage import AnyPath, open_file

_CODECS = {"UNCOMPRESSED": None, "ZSTD": "zstd", "SNAPPY": "snappy", "GZIP": "gzip", "LZ4": "lz4_raw"}
_ENCODINGS = {"PLAIN", "RLE", "PLAIN_DICTIONARY", "RLE_DICTIONARY"}
_LONGEST_HEADER = 20_000  # its statistics hold up to four values of 4 KiB
_LONGEST_PREFIX = 10  # a flag's run with its length, then the value's length
_LARGE_PAGE = 100 * 2**20
_SKIP_BYTES = 2**20
_one_large_page_at_a_time = threading.Lock()

logger = logging.getLogger(__name__)


class PagedColumn:
    """Keeps a few integers for each page, and no footer."""

    def __init__(self, path: AnyPath, starts: np.ndarray, codec: str | None, nullable: bool) -> None:
        self._path, self._starts, self._codec, self._nullable = path, starts, codec, nullable
        self._pages: dict[int, np.ndarray] = {}

    @classmethod
    def of(cls, path: AnyPath, footer: pq.FileMetaData, name: str) -> "PagedColumn | None":
        """None if the column is stored in a way that only pyarrow reads."""
        schema = footer.schema
        number = next((number for number in range(len(schema)) if schema.column(number).path == name), None)
        if number is None or schema.column(number).physical_type != "BYTE_ARRAY":
            return None
        chunks = [footer.row_group(group).column(number) for group in range(footer.num_row_groups)]
        codec = chunks[0].compression
        if codec not in _CODECS or any(c.compression != codec or set(c.encodings) - _ENCODINGS for c in chunks):
            return None
        starts = np.array([chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks])
        return cls(path, starts, _CODECS[codec], schema.column(number).max_definition_level > 0)

    def read(
        self, file: pa.NativeFile, group: int, row: int, group_rows: int, place: np.ndarray | None = None
    ) -> pa.Buffer | None:
        """The cell in `row` of `group`, or None for a null. If it can be read straight into `place`, it is."""
        start = int(self._starts[group])
        if (pages := self._pages.get(group)) is None:
            if (first := _read_header(file, start)).rows == group_rows:
                if place is not None and not self._codec and _read_into(place, file, start + first.length, first):
                    return pa.py_buffer(place)
                return self._value(file, start, first, row, dictionary=None)
            pages = self._pages[group] = _find_pages(file, start, group_rows)
        first_row, offset = pages[np.searchsorted(pages[:, 0], row, "right") - 1].tolist()
        return self._value(file, offset, _read_header(file, offset), row - first_row, dictionary=start)

    def _value(
        self, file: pa.NativeFile, offset: int, header: PageHeader, place: int, dictionary: int | None
    ) -> pa.Buffer | None:
        levels, values = self._open_page(file, offset + header.length, header)
        if self._nullable and header.rows:
            *before, present = decode_runs(_next_value(values).to_pybytes() if levels is None else levels, 1, place + 1)
            if not present:
                return None
            place = sum(before)
        if header.holds_indices:
            if dictionary is None:
                raise ValueError("a dictionary page is missing")
            indices = values.read_buffer(header.plain_bytes).to_pybytes()
            entry = decode_runs(indices[1:], indices[0], place + 1)[-1]
            return self._value(file, dictionary, _read_header(file, dictionary), entry, dictionary=None)
        for _ in range(place):
            _skip_value(values)
        value = _next_value(values)
        if header.plain_bytes > max(_LARGE_PAGE, 4 * len(value)):
            _suggest_repacking(self._path.parent)
            return pa.py_buffer(value.to_pybytes())  # or the row would keep the whole page alive
        return value

    def _open_page(self, file: pa.NativeFile, start: int, header: PageHeader) -> tuple[bytes | None, pa.NativeFile]:
        """The null flags, if they are stored apart, and a stream of the rest."""
        if start + header.stored_bytes > file.size():
            raise ValueError("a page runs past the end of the file")
        codec, apart = self._codec if header.compressed else None, header.level_bytes or 0
        levels = None if header.level_bytes is None else file.read_at(apart, start)
        if codec in (None, "zstd") and header.checksum is None:
            # Streaming stops at the wanted value, and takes no more memory than it does.
            stored = file.get_stream(start + apart, header.stored_bytes - apart)
            return levels, pa.CompressedInputStream(stored, codec) if codec else stored
        if codec and header.plain_bytes > _LARGE_PAGE:
            with _one_large_page_at_a_time:
                return levels, pa.BufferReader(_last_large_page(self._path, start, header, codec))
        return levels, pa.BufferReader(_whole_page(file, start, header, codec))


def _find_pages(file: pa.NativeFile, offset: int, rows: int) -> np.ndarray:
    """The first row and the offset of each page of a column chunk, leaving out its dictionary."""
    pages, row = [], 0
    while row < rows:
        header = _read_header(file, offset)
        if header.rows:
            pages.append((row, offset))
        row, offset = row + header.rows, offset + header.length + header.stored_bytes
    return np.array(pages)


def _read_header(file: pa.NativeFile, offset: int) -> PageHeader:
    try:
        return PageHeader.parse(file.read_at(_LONGEST_HEADER, offset))
    except (LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError("a page header is damaged") from error


def _read_into(place: np.ndarray, file: pa.NativeFile, start: int, header: PageHeader) -> bool:
    """Spare a copy where an uncompressed page is a null flag, a length, and one value that just fills `place`."""
    before = header.stored_bytes - place.nbytes
    if header.rows != 1 or header.holds_indices or not 4 <= before <= _LONGEST_PREFIX or not place.flags.c_contiguous:
        return False
    file.seek(start)
    if int.from_bytes((prefix := file.read(before))[-4:], "little") != place.nbytes:
        return False
    if file.readinto(target := place.reshape(-1).view(np.uint8)) < place.nbytes:
        raise ValueError("a page ends early")
    if header.checksum is not None and crc32(target, crc32(prefix)) != header.checksum:
        raise ValueError("its checksum is wrong")
    return True


def _whole_page(file: pa.NativeFile, start: int, header: PageHeader, codec: str | None) -> pa.Buffer:
    # The page ends on a boundary, so that a tensor at its end is aligned and needs no copy.
    padding = -header.stored_bytes % 8
    file.seek(start - padding)
    stored = file.read_buffer(padding + header.stored_bytes)[padding:]
    if header.checksum is not None and crc32(stored) != header.checksum:
        raise ValueError("its checksum is wrong")
    apart = header.level_bytes or 0
    return pa.decompress(stored[apart:], header.plain_bytes - apart, codec) if codec else stored[apart:]


@functools.lru_cache(maxsize=1)
def _last_large_page(path: AnyPath, start: int, header: PageHeader, codec: str) -> pa.Buffer:
    with open_file(path)[0] as file:
        return _whole_page(file, start, header, codec)


def _next_value(values: pa.NativeFile) -> pa.Buffer:
    return _exactly(values, _next_length(values))


def _skip_value(values: pa.NativeFile) -> None:
    length = _next_length(values)
    for done in range(0, length, _SKIP_BYTES):
        _exactly(values, min(_SKIP_BYTES, length - done))


def _next_length(values: pa.NativeFile) -> int:
    return int.from_bytes(_exactly(values, 4), "little")


def _exactly(values: pa.NativeFile, size: int) -> pa.Buffer:
    if len(data := values.read_buffer(size)) < size:
        raise ValueError("a page ends early")
    return data


@functools.cache
def _suggest_repacking(folder: AnyPath) -> None:
    logger.warning("Many rows share a page in %s, which is slow to read. `jaxvideo data repack` mends that.", folder)
