"""Rewriting a dataset with one row in each group, which is the fastest to read."""

import os
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from tqdm.auto import tqdm

from jaxvideo.data.parquet_file import UNREADABLE, unreadable
from jaxvideo.data.paths import parquet_files
from jaxvideo.data.schema import FIRST_SIZE_KEY
from jaxvideo.data.writer import open_parquet
from jaxvideo.errors import InputError
from jaxvideo.storage import on_disk
from jaxvideo.storage.files import check_writable, list_files

_SOURCE_KEY = b"jaxvideo.repacked_from"
_FILES_AT_ONCE = 2  # each may hold a page of 600 MB


def repack(path: str | os.PathLike[str], output: str | os.PathLike[str]) -> int:
    """Copy each parquet file below `path` to the same name below `output`, and return the number of rows.

    Values, order and fingerprint stay the same, so a run continues on the copy. The folder appears once it is
    whole, and a rerun after a kill keeps the files that were done.
    """
    root, output = on_disk(path, "A dataset to repack").resolve(), on_disk(output, "A repacked dataset").resolve()
    files = {name: Path(file) for name, file in parquet_files(root).items()}
    if output.is_relative_to(root):
        raise InputError(f"{output} is inside {root}, which would then hold each row twice. Give a folder outside it.")
    if output.is_file() or any(output.glob("*")):
        raise InputError(f"{output} is not empty, and is never overwritten. Give a new folder.")
    unfinished = output.with_name(f".{output.name}.repacking")
    check_writable(unfinished / "data.parquet")
    unfinished.mkdir(parents=True, exist_ok=True)
    for name in list_files(unfinished):
        if name.as_posix() not in files:
            (unfinished / name).unlink()
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        counts = pool.map(_repack_file, files.values(), [unfinished / name for name in files])
        rows = sum(tqdm(counts, "Repacking", len(files), disable=None))
    unfinished.replace(output)
    return rows


def _repack_file(source: Path, target: Path) -> int:
    try:
        status = source.stat()
        file = pq.ParquetFile(source, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
    except UNREADABLE as error:
        raise unreadable(source, error) from error
    stamp = f"{status.st_size} {status.st_mtime_ns}".encode()
    with file:
        if not target.exists() or pq.read_metadata(target).metadata[_SOURCE_KEY] != stamp:
            stored = {key: value for key, value in (file.metadata.metadata or {}).items() if key != b"ARROW:schema"}
            metadata = {FIRST_SIZE_KEY.encode(): str(status.st_size).encode()} | stored | {_SOURCE_KEY: stamp}
            with open_parquet(target, file.schema_arrow.with_metadata(metadata)) as writer:
                for row in _rows(source, file):
                    writer.write_batch(row)
        return file.metadata.num_rows


def _rows(path: Path, file: pq.ParquetFile) -> Generator[pa.RecordBatch]:
    try:
        yield from file.iter_batches(1, use_threads=False)
    except UNREADABLE as error:
        raise unreadable(path, error) from error
