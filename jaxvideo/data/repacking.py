"""Rewriting a dataset with one row in each group, which is the fastest to read."""

import os
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from tqdm.auto import tqdm

from jaxvideo.data.identity import cells_digest
from jaxvideo.data.parquet_file import UNREADABLE, open_rows, read_footer, unreadable
from jaxvideo.data.paths import SETTINGS, parquet_files
from jaxvideo.data.schema import DIGESTS_KEY, FIRST_SIZE_KEY
from jaxvideo.data.writer import open_parquet
from jaxvideo.errors import InputError
from jaxvideo.storage import list_files, on_disk, open_file, staged_folder, write_atomically

_SOURCE_KEY = b"jaxvideo.repacked_from"
_MADE_ANEW = (b"ARROW:schema", DIGESTS_KEY.encode())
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
    with staged_folder(output, resume=True) as unfinished:
        for name in list_files(unfinished):
            if name.as_posix() not in files:
                (unfinished / name).unlink()
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            counts = pool.map(_repack_file, files.values(), [unfinished / name for name in files])
            rows = sum(tqdm(counts, "Repacking", len(files), disable=None))
        for name in {Path(name).with_name(SETTINGS) for name in files}:
            if (root / name).is_file():
                write_atomically(unfinished / name, (root / name).read_bytes())
    return rows


def _repack_file(source: Path, target: Path) -> int:
    try:
        opened, stamp = open_file(source)
        file = open_rows(opened)
    except UNREADABLE as error:
        raise unreadable(source, error) from error
    origin = f"{stamp.size} {stamp.version}".encode()
    with opened, file:
        if not target.exists() or read_footer(target).metadata[_SOURCE_KEY] != origin:
            stored = {key: value for key, value in (file.metadata.metadata or {}).items() if key not in _MADE_ANEW}
            metadata = {FIRST_SIZE_KEY.encode(): str(stamp.size).encode()} | stored | {_SOURCE_KEY: origin}
            with open_parquet(target, file.schema_arrow.with_metadata(metadata)) as writer:
                digests = []
                for row in _rows(source, file):
                    writer.write_batch(row)
                    digests += map(cells_digest, row.to_pylist())
                writer.add_key_value_metadata({DIGESTS_KEY: "".join(digests)})
        return file.metadata.num_rows


def _rows(path: Path, file: pq.ParquetFile) -> Generator[pa.RecordBatch]:
    try:
        yield from file.iter_batches(1, use_threads=False)
    except UNREADABLE as error:
        raise unreadable(path, error) from error
