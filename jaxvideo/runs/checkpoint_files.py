"""Reading the files of a checkpoint, with each chunk of a tensor checked against its checksum.

Orbax writes a checkpoint as zarr arrays in one OCDBT store, and tensorstore reads them here. Orbax's own loader cannot
check a chunk, and is a collective operation, which one host alone or a background thread must not start.
"""

import contextlib
import functools
import itertools
import json
import math
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
import tensorstore as ts
from jax.sharding import Sharding
from jax.typing import DTypeLike
from zlib_ng import zlib_ng

from jaxvideo.errors import DamageError, InputError, ResourceError
from jaxvideo.runs.folder import METADATA
from jaxvideo.storage import AnyPath, storage_of

CHECKSUMS = "checksums.json"

_HEADER = "/zarr.json"
_READERS, _VALUES_AT_ONCE = 16, 2**28
# What tensorstore says of files that are missing or do not decode. Any other status is the machine's or the network's.
_DAMAGE = ("DATA_LOSS", "NOT_FOUND", "FAILED_PRECONDITION", "INVALID_ARGUMENT", "OUT_OF_RANGE")

Region = tuple[tuple[int, int], ...]
"""Where a block of a tensor starts and stops along each axis."""
Blocks = dict[Region, np.ndarray]


class Chunk(NamedTuple):
    """A block of a tensor that is stored as one value."""

    tensor: str
    region: Region

    def __str__(self) -> str:
        return f"{self.tensor}[{','.join(f'{start}:{stop}' for start, stop in self.region)}]"


class CheckpointFiles:
    """Tensors are named `role.part.name`. A checkpoint that has no checksums yet is read unchecked."""

    def __init__(self, path: AnyPath) -> None:
        self.path = path
        with self._explained():
            self._checksums = json.loads((path / CHECKSUMS).read_bytes()) if (path / CHECKSUMS).is_file() else None
            self._metadata_bytes = (path / METADATA).read_bytes()
            self._verify(METADATA, self._metadata_bytes)
            metadata = json.loads(self._metadata_bytes)
            self.custom_metadata: Any = metadata["custom_metadata"]
            self.saved_at: int = metadata["commit_timestamp_nsecs"]

    @property
    def has_checksums(self) -> bool:
        return self._checksums is not None

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self._arrays.items()}

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, np.ndarray]]:
        """Whole tensors in turn, on the host."""
        regions = {name: {tuple((0, size) for size in self._array(name).shape)} for name in names}
        return ((name, blocks.popitem()[1]) for name, blocks in self._read(regions, None))

    def load(self, shardings: Mapping[str, Sharding], dtype: DTypeLike | None = None) -> dict[str, jax.Array]:
        """Tensors on the devices. Each host reads only the chunks that its own devices need."""
        regions, loaded = {}, {}
        for name, sharding in shardings.items():
            shape = self._array(name).shape
            regions[name] = {
                _region(index, shape) for index in sharding.addressable_devices_indices_map(shape).values()
            }
        for name, blocks in self._read(regions, dtype):
            loaded[name] = _placed(blocks, self.shapes[name], shardings[name])
        return loaded

    def compute_checksums(self, share: int = 0, shares: int = 1) -> dict[str, int]:
        """Read one share of all the chunks, and return their CRC-32s with that of the metadata."""
        chunks = [chunk for name in self._arrays for chunk in self._chunks(name)][share::shares]
        with ThreadPoolExecutor(_READERS) as pool:
            sums = pool.map(lambda chunk: zlib_ng.crc32(self._decode(chunk).data), chunks)
            return {METADATA: zlib_ng.crc32(self._metadata_bytes)} | dict(zip(map(str, chunks), sums, strict=True))

    def damaged(self, cause: object) -> DamageError:
        return DamageError(
            f"The checkpoint {self.path} is damaged ({cause}). Copy it again, or move it away to use the one before it."
        )

    @functools.cached_property
    def _arrays(self) -> Mapping[str, ts.TensorStore]:
        with self._explained():
            folder = storage_of(self.path).tensorstore_spec(self.path / "state")
            store = ts.KvStore.open({"driver": "ocdbt", "base": folder}).result()
            keys = map(bytes.decode, store.list().result())
            names = sorted(key.removesuffix(_HEADER) for key in keys if key.endswith(_HEADER))
            spec = {"driver": "zarr3", "fill_missing_data_reads": False}
            opening = {name: ts.open(spec, kvstore=store / f"{name}/", read=True) for name in names}
            arrays = {name: future.result() for name, future in opening.items()}
        if not arrays:
            raise self.damaged("it has no tensors")
        return arrays

    def _array(self, name: str) -> ts.TensorStore:
        if name not in self._arrays:
            raise InputError(f"The checkpoint {self.path} has no {name}, so another kind of run or model saved it.")
        return self._arrays[name]

    def _chunks(self, name: str) -> list[Chunk]:
        array = self._array(name)
        chunk_shape: Any = array.chunk_layout.write_chunk.shape or ()
        spans = (
            [(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(array.shape, chunk_shape, strict=True)
        )
        return [Chunk(name, region) for region in itertools.product(*spans)]

    def _read(self, regions: Mapping[str, set[Region]], dtype: DTypeLike | None) -> Iterator[tuple[str, Blocks]]:
        """Small tensors are read together, since each read waits on the disk or the network, and large ones alone."""
        group, values = {}, 0
        for name, own in regions.items():
            size = sum(math.prod(_shape(region)) for region in own)
            if group and values + size > _VALUES_AT_ONCE:
                yield from self._read_together(group, dtype).items()
                group, values = {}, 0
            group[name], values = own, values + size
        yield from self._read_together(group, dtype).items()

    def _read_together(self, regions: Mapping[str, set[Region]], dtype: DTypeLike | None) -> dict[str, Blocks]:
        """Each chunk is read once, however many of the regions overlap it."""
        tensors = {}
        with self._explained():
            for name, own in regions.items():
                kind = dtype or self._arrays[name].dtype.numpy_dtype
                tensors[name] = {region: np.empty(_shape(region), kind) for region in own}

        def spread(chunk: Chunk) -> None:
            blocks = tensors[chunk.tensor]
            overlaps = {region: shared for region in blocks if (shared := _overlap(region, chunk.region)) is not None}
            if overlaps:
                values = self._decode(chunk)
                self._verify(str(chunk), values.data)
                for region, shared in overlaps.items():
                    blocks[region][_within(region, shared)] = values[_within(chunk.region, shared)]

        with ThreadPoolExecutor(_READERS) as pool:
            list(pool.map(spread, [chunk for name in regions for chunk in self._chunks(name)]))
        return tensors

    def _decode(self, chunk: Chunk) -> np.ndarray:
        with self._explained():
            return self._arrays[chunk.tensor][tuple(itertools.starmap(slice, chunk.region))].read().result()

    def _verify(self, name: str, content: bytes | memoryview) -> None:
        if self._checksums is not None and self._checksums.get(name) != zlib_ng.crc32(content):
            raise self.damaged(f"{name} does not match its checksum")

    @contextlib.contextmanager
    def _explained(self) -> Generator[None]:
        try:
            yield
        except InputError:
            raise
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, AttributeError) as error:
            raise self.damaged(f"its metadata cannot be parsed: {error}") from error
        except FileNotFoundError as error:
            raise self.damaged(f"{error.filename} is missing") from error
        except (OSError, ValueError, MemoryError) as error:
            cause = brief_cause(error)
            if cause.startswith(_DAMAGE):
                raise self.damaged(cause) from error
            if isinstance(error, PermissionError) or cause.startswith(("PERMISSION_DENIED", "UNAUTHENTICATED")):
                raise InputError(f"Cannot read {self.path} ({cause}). Check your access to it.") from error
            raise ResourceError(f"Cannot read {self.path} ({cause}). Try again once that is put right.") from error


def brief_cause(error: BaseException) -> str:
    """Without the specs and source lines that tensorstore appends in brackets."""
    if isinstance(error, MemoryError):
        return "this machine ran out of memory"
    return str(error).strip().partition("\n")[0].partition(" [")[0] or type(error).__name__


def _placed(blocks: Blocks, shape: tuple[int, ...], sharding: Sharding) -> jax.Array:
    """Empties `blocks`, so that the host does not keep a copy."""
    array = jax.make_array_from_callback(shape, sharding, lambda index: blocks[_region(index, shape)])
    blocks.clear()
    return array


def _region(index: Any, shape: tuple[int, ...]) -> Region:
    return tuple(axis.indices(size)[:2] for axis, size in zip(index, shape, strict=True))


def _shape(region: Region) -> list[int]:
    return [stop - start for start, stop in region]


def _overlap(one: Region, other: Region) -> Region | None:
    shared = tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(one, other, strict=True))
    return shared if all(start < stop for start, stop in shared) else None


def _within(outer: Region, inner: Region) -> tuple[slice, ...]:
    return tuple(slice(start - origin, stop - origin) for (origin, _), (start, stop) in zip(outer, inner, strict=True))
