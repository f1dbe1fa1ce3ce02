"""What the loader needs from a dataset, and how a user's own rows provide it."""

import abc
import operator
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, SupportsIndex

import numpy as np
from tqdm.auto import tqdm

from jaxvideo.data.identity import fingerprint_of, row_digest, sequence_fingerprint
from jaxvideo.data.parquet_file import Index, pack_shapes, unpack_shapes
from jaxvideo.data.schema import (
    BATCHED,
    ENCODERS_KEY,
    LATENT,
    MODEL_KEY,
    NORMALISATION_KEY,
    STATISTICS_KEY,
    TEXT,
    Shape,
    check_size,
    frame_rate,
    tensor_shape,
)
from jaxvideo.errors import InputError

_ROWS_READ_TWICE = 16


class Rows(Protocol):
    """A list of dicts, or any grain source of them."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Provenance(NamedTuple):
    """What a file says about how it was made. FastVideo's say nothing."""

    model: str | None = None
    normalisation: str | None = None
    statistics: str | None = None
    """The VAE's published mean and deviation of each channel, as JSON. They tell VAEs apart where names do not."""
    encoders: str | None = None
    """A digest of what `IndexedSource.encoders` gives."""

    @classmethod
    def of(cls, metadata: Mapping[str, str]) -> "Provenance":
        return cls(*map(metadata.get, (MODEL_KEY, NORMALISATION_KEY, STATISTICS_KEY, ENCODERS_KEY)))


class Part(NamedTuple):
    """Rows of one root and one provenance, without repeats."""

    name: str
    provenance: Provenance
    rows: Sequence[int]


class IndexedSource(abc.ABC):
    """A grain source whose shapes are known without reading its rows."""

    fingerprint: str
    """Changes with the rows' contents, but not with the files that hold them. Compare it with `continues`."""
    shapes: dict[str, list[Shape]]
    """For each tensor that a batch can hold, its shape in each row; () where it is absent."""
    fps: Sequence[float | None] = ()
    """Each row's frame rate, where it states one. It may be empty if none does."""
    parts: list[Part]

    def __len__(self) -> int:
        return len(self.shapes[TEXT])

    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]:
        return self.read(index)

    def order(self) -> Sequence[int]:
        """The rows in the order that training shuffles them from. The same rows give it however they are stored."""
        return range(len(self))

    def continues(self, fingerprint: str) -> bool:
        """Whether these are the rows that had this fingerprint. If so, `order` is from now on what it was then."""
        return fingerprint == self.fingerprint

    def clip_settings(self) -> dict[str, Any]:
        """The `height`, `width`, `num_frames` and `fps` that most rows were preprocessed with, if that is known."""
        return {}

    def encoders(self, part: Part) -> Mapping[str, str]:
        """What the part's files record of the weights that encoded it."""
        return {}

    @abc.abstractmethod
    def read(self, index: SupportsIndex, tensors: Collection[str] | None = None) -> dict[str, Any]:
        """A whole row, or just its `id` and the named tensors."""

    def read_near(self, index: SupportsIndex, places: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """`read` of the tensors that `places` names. One that is stored just as its place holds it may land there."""
        return self.read(index, places)

    @abc.abstractmethod
    def locate(self, index: SupportsIndex) -> str:
        """Where the row is, for messages."""


class ScannedSource(IndexedSource):
    """Any rows, indexed by reading each once unless an earlier `index` is given."""

    def __init__(self, rows: Rows, name: str = "The dataset", index: Index | None = None) -> None:
        if not hasattr(rows, "__len__") or len(rows) == sys.maxsize:
            raise InputError(
                f"{name} has no length. Give a list or a grain source from before `repeat` and `to_iter_dataset`."
            )
        self._rows, self._name = rows, name
        self.index = index or self._scan()
        self.fingerprint = self.index["fingerprint"]
        self.shapes = {tensor: unpack_shapes(*packed) for tensor, packed in self.index["shapes"].items()}
        self.fps = self.index["fps"]
        self.parts = [Part(name, Provenance(), range(len(rows)))]

    def continues(self, fingerprint: str) -> bool:
        return fingerprint in (self.fingerprint, self.index["by_shapes"])

    def read(self, index: SupportsIndex, tensors: Collection[str] | None = None) -> dict[str, Any]:
        row = self._rows[range(len(self._rows))[operator.index(index)]]
        if not isinstance(row, Mapping):
            raise InputError(f"{self.locate(index)} is a {type(row).__name__}. Give dicts of {LATENT} and {TEXT}.")
        values: dict[str, Any] = {"id": None}
        for name in row if tensors is None else ("id", *tensors):
            if (value := row.get(name)) is not None and name in BATCHED:
                value = np.asarray(value)
                values[name] = value.reshape(tensor_shape(name, value.shape))
            elif value is not None:
                is_text = isinstance(value, bytes) and name in ("id", "caption")
                values[name] = value.decode(errors="replace") if is_text else value
        return values

    def locate(self, index: SupportsIndex) -> str:
        return f"{self._name}, row {index}"

    def _scan(self) -> Index:
        ids, digests, fps, shapes = [], [], [], {name: [] for name in BATCHED}
        for index in tqdm(range(len(self._rows)), "Indexing", delay=2, disable=None):
            row = self.read(index)
            digests.append(row_digest(row))
            ids.append(str(row["id"]))
            fps.append(frame_rate(row.get("fps")))
            for name in BATCHED:
                shapes[name].append(row[name].shape if name in row else ())
                check_size(shapes[name][-1], f"{self.locate(index)}: {name}")
        packed = {name: pack_shapes(column) for name, column in shapes.items()}
        # Version 1 knew rows by their ids and shapes. That is still all there is to rows that differ at each read.
        fingerprint = by_shapes = fingerprint_of([ids, shapes[LATENT], shapes[TEXT]])
        if all(row_digest(self.read(index)) == digest for index, digest in enumerate(digests[:_ROWS_READ_TWICE])):
            fingerprint = sequence_fingerprint("".join(digests))
        return {"fingerprint": fingerprint, "by_shapes": by_shapes, "shapes": packed, "fps": fps}
