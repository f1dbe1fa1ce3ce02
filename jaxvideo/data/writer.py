"""Writing rows in FastVideo's schema, laid out for random access."""

import os
from collections.abc import Generator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jaxvideo.data.identity import cells_digest
from jaxvideo.data.schema import (
    AUDIO,
    AUDIO_RATE,
    AUDIO_TEXT,
    BATCHED,
    DIGESTS_KEY,
    FIRST_FRAME,
    FORMAT_VERSION,
    I2V,
    MODEL_KEY,
    NORMALISATION_KEY,
    T2V,
    T2VA,
    TEXT_ONLY,
    VERSION_KEY,
    check_size,
    tensor_names,
)
from jaxvideo.errors import InputError
from jaxvideo.storage import AnyPath, atomic_file, locate

_SOUND = (AUDIO, AUDIO_TEXT)  # a clip without sound has neither


@contextmanager
def open_parquet(path: AnyPath, schema: pa.Schema) -> Generator[pq.ParquetWriter]:
    """A file that appears whole or not at all. It is uncompressed, since latents barely compress."""
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    with (
        atomic_file(path) as scratch,
        pa.OSFile(os.fsencode(scratch), "w") as sink,  # given a name, pyarrow needs UTF-8 and looks for a URL in it
        pq.ParquetWriter(sink, schema, **options) as file,
    ):
        yield file


class RowWriter:
    """Takes rows in the form that `open_dataset` gives them. The first decides between t2v, i2v and t2va."""

    def __init__(self, path: AnyPath, schema: pa.Schema, closing: ExitStack) -> None:
        self._path, self._schema, self._closing = path, schema, closing
        self._file: pq.ParquetWriter | None = None
        self.digests: list[str] = []

    def write(self, row: Mapping[str, Any]) -> None:
        """Plain columns left out are null.

        Tensors are stored as float32, the only type that FastVideo reads. Those of added columns may stay bfloat16.
        """
        if self._file is None and self._schema == T2V:
            variant = I2V if FIRST_FRAME in row else T2VA if AUDIO in row or AUDIO_RATE in row else T2V
            self._schema = variant.with_metadata(self._schema.metadata)
        cells, tensors = dict(row), tensor_names(self._schema.names)
        for name in BATCHED:
            if (name in row) != (name in tensors) and (name in row or name not in _SOUND):
                problem = f"has {name}, but the file has no such column" if name in row else f"has no {name}"
                raise InputError(f"Row '{row.get('id')}' {problem}.")
        for name in tensors:
            cells |= _tensor_cells(row, name)
        self.open().write_table(pa.Table.from_pylist([cells], self._schema))
        self.digests.append(cells_digest({name: cells.get(name) for name in self._schema.names}))

    def annotate(self, key: str, value: str) -> None:
        """Add to the file's key-value metadata, after its rows."""
        self.open().add_key_value_metadata({key: value})

    def open(self) -> pq.ParquetWriter:
        if self._file is None:
            self._file = self._closing.enter_context(open_parquet(self._path, self._schema))
        return self._file


@contextmanager
def open_writer(
    path: str | os.PathLike[str],
    *,
    model: str,
    normalised: bool = False,
    text_only: bool = False,
    columns: Mapping[str, pa.DataType] | None = None,
) -> Generator[RowWriter]:
    """Write one file, which appears with all its rows when the block ends well. Keep it to a few hundred rows.

    Each row is its own group, so that a reader pays for one row only. `columns` are added to FastVideo's.
    """
    normalisation = "normalised" if normalised else "raw"
    name = model.encode(errors="backslashreplace").decode()  # a path need not be UTF-8
    metadata = {VERSION_KEY: str(FORMAT_VERSION), MODEL_KEY: name, NORMALISATION_KEY: normalisation}
    schema = pa.schema([*(TEXT_ONLY if text_only else T2V), *(columns or {}).items()], metadata)
    with ExitStack() as closing:
        writer = RowWriter(locate(path), schema, closing)
        yield writer
        writer.annotate(DIGESTS_KEY, "".join(writer.digests))


def _tensor_cells(row: Mapping[str, Any], name: str) -> dict[str, Any]:
    if name not in row:
        return {f"{name}_bytes": b"", f"{name}_shape": [], f"{name}_dtype": ""}
    check_size(np.shape(row[name]), f"Row '{row.get('id')}': {name}")
    is_compact = name not in BATCHED and np.asarray(row[name]).dtype == ml_dtypes.bfloat16
    tensor = np.asarray(row[name], None if is_compact else "<f4")
    return {f"{name}_bytes": tensor.tobytes(), f"{name}_shape": tensor.shape, f"{name}_dtype": tensor.dtype.name}
