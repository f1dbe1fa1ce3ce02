"""Parquet files as one random-access source."""

import bisect
import contextlib
import functools
import itertools
import json
import operator
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, SupportsIndex

import numpy as np

from jaxvideo.data import tfds
from jaxvideo.data.cache import learn_once
from jaxvideo.data.embeddings import read_encoders
from jaxvideo.data.identity import as_numbers, fingerprint_of, sequence_fingerprint, set_fingerprint
from jaxvideo.data.parquet_file import FileChangedError, Index, ParquetFile, index_file
from jaxvideo.data.paths import ASIDE, ASIDE_SUFFIX, SETTINGS, DataPath, root_repeats, training_files
from jaxvideo.data.schema import BATCHED, SPLIT_KEY, VERSION_KEY
from jaxvideo.data.source import IndexedSource, Part, Provenance
from jaxvideo.errors import InputError
from jaxvideo.storage import AnyPath, on_disk, stamps

_MOST_BYTES_TO_DIGEST = 32 * 2**30
_SEARCHES, _SECONDS_BETWEEN_SEARCHES = 4, 0.1
_one_search_at_a_time = threading.Lock()


class ParquetDataset(IndexedSource):
    """A grain source. Row i is a dict of its stored values, with tensors as read-only NumPy arrays."""

    def __init__(self, roots: Sequence[tuple[AnyPath, Sequence[ParquetFile], int]]) -> None:
        """Each root comes with its files and its repeat count."""
        # Sorted by layout, so that neither the order of the roots nor their places matter.
        layouts = sorted(((_layout(*root), root) for root in roots), key=operator.itemgetter(0))
        roots, self._layouts = [root for _, root in layouts], [layout for layout, _ in layouts]
        self.files = [file for _, files, repeat in roots for file in [*files] * repeat]
        self.shapes = {name: [shape for file in self.files for shape in file.shapes[name]] for name in BATCHED}
        self.fps = [rate for file in self.files for rate in file.fps]
        self._starts = [0, *itertools.accumulate(map(len, self.files))]
        self.parts, start = [], 0
        for root, files, repeat in roots:
            rows: dict[Provenance, list[int]] = {}
            for number, file in enumerate(files, start):
                rows.setdefault(Provenance.of(file.metadata), []).extend(range(*self._starts[number : number + 2]))
            self.parts += [Part(str(root), provenance, members) for provenance, members in rows.items() if members]
            start += len(files) * repeat

        self._moved: dict[int, tuple[ParquetFile, int]] = {}
        self._has_digests = self._is_sorted = all(file.digests is not None for file in self.files)
        self._is_continued = False
        if self._has_digests:
            self.fingerprint = set_fingerprint(file.digest_sum for file in self.files)
        else:
            self.fingerprint = fingerprint_of(self._layouts)

    def __repr__(self) -> str:
        return f"ParquetDataset(rows={len(self)}, fingerprint={self.fingerprint!r})"

    def order(self) -> Sequence[int]:
        return self._sorted_rows if self._is_sorted else range(len(self))

    def continues(self, fingerprint: str) -> bool:
        """Version 1 knew data by its files' names and sizes, and trained in stored order, which its runs keep."""
        if fingerprint == self.fingerprint:
            self._is_continued = True
            return True
        if not self._has_digests or (self._is_continued and self._is_sorted):
            return False
        in_stored_order = sequence_fingerprint(self._digests())
        if matches := fingerprint in (in_stored_order, fingerprint_of(self._layouts)):
            self.fingerprint, self._is_sorted = in_stored_order, False
        return matches

    def clip_settings(self) -> dict[str, Any]:
        rows: Counter[AnyPath] = Counter()
        for file in self.files:
            if VERSION_KEY in file.metadata:
                rows[file.path.parent] += len(file)
        return next(filter(None, (_clip_settings(folder / SETTINGS) for folder, _ in rows.most_common())), {})

    def encoders(self, part: Part) -> Mapping[str, str]:
        return read_encoders(self._find(part.rows[0])[0].path) if part.provenance.encoders else {}

    def read(self, index: SupportsIndex, tensors: Collection[str] | None = None) -> dict[str, Any]:
        return self._read(index, tensors, {})

    def read_near(self, index: SupportsIndex, places: Mapping[str, np.ndarray]) -> dict[str, Any]:
        return self._read(index, places, places)

    def locate(self, index: SupportsIndex) -> str:
        file, row = self._find(index)
        return file.locate(row)

    def _digests(self) -> str:
        return "".join(file.digests or "" for file in self.files)

    @functools.cached_property
    def _sorted_rows(self) -> list[int]:
        """Shorter ids come first, so that clip9 is before clip10."""
        ids = [name for file in self.files for name in file.ids()]
        # Digests only break ties, and starting from stored order lets the sort use the runs that it has.
        rows = list(range(len(ids)))
        if len(set(ids)) < len(ids):
            rows = np.argsort(as_numbers(self._digests()), kind="stable").tolist()
        rows.sort(key=ids.__getitem__)
        rows.sort(key=list(map(len, ids)).__getitem__)
        return rows

    def _find(self, index: SupportsIndex) -> tuple[ParquetFile, int]:
        index = range(len(self))[operator.index(index)]
        number = bisect.bisect_right(self._starts, index) - 1
        return self.files[number], index - self._starts[number]

    def _read(
        self, index: SupportsIndex, tensors: Collection[str] | None, places: Mapping[str, np.ndarray]
    ) -> dict[str, Any]:
        """`preprocess` moves rows between files and sets them aside, but destroys none, so a digest finds them."""
        file, row = self._find(index)
        try:
            return file.read(row, tensors, places)
        except FileChangedError:
            if file.digests is None:
                raise
            digest = as_numbers(file.digests)[row].item()
            for search in range(_SEARCHES + 1):
                if moved := self._moved.get(digest):
                    with contextlib.suppress(FileChangedError):
                        return moved[0].read(moved[1], tensors, places)
                if search < _SEARCHES:
                    time.sleep(search * _SECONDS_BETWEEN_SEARCHES)
                    with _one_search_at_a_time, contextlib.suppress(InputError):  # files may be moving still
                        if self._moved.get(digest) is moved:
                            self._moved |= _rows_by_digest(file.path.parent)
            raise


def open_dataset(path: DataPath, skip: Callable[[str], None] | None = None) -> IndexedSource:
    """Open a folder or a file, a list of them, a {path: repeat} map, or a string such as "a:2,b".

    A file that cannot be opened is an error, unless there is a `skip` to give the reason to.
    """
    repeats = root_repeats(path)
    if prepared := [root for root in repeats if tfds.is_prepared(root)]:
        if repeats.total() > 1:
            raise InputError(f"{prepared[0]} is a tensorflow-datasets folder. Give it alone, with no repeat count.")
        return tfds.open_latents(on_disk(prepared[0], "A tensorflow-datasets folder"))
    dataset = ParquetDataset([(root, _open_root(root, skip), repeat) for root, repeat in repeats.items()])
    if not len(dataset):
        raise InputError(f"There are no rows in {path!r}. Give the output folder of `jaxvideo preprocess`.")
    return dataset


def _open_root(root: AnyPath, skip: Callable[[str], None] | None) -> list[ParquetFile]:
    paths = training_files(root)
    if root in paths.values():
        return _open_files(root.parent, root, paths, skip)
    return [file for file in _open_files(root, root, paths, skip) if file.metadata.get(SPLIT_KEY) != "validation"]


def _open_files(
    folder: AnyPath, root: AnyPath, paths: Mapping[str, AnyPath], skip: Callable[[str], None] | None
) -> list[ParquetFile]:
    """`paths` are by their names below `folder`, and the cache knows them by `root`."""
    found = stamps(folder, paths)
    # Files that carry no digests are read whole to get them, unless that would hold up every new host for minutes.
    read_rows = sum(stamp.size for stamp in found.values()) <= _MOST_BYTES_TO_DIGEST

    def index(name: str) -> Index | None:
        try:
            return index_file(paths[name], read_rows)
        except InputError as error:
            if skip is None:
                raise
            return skip(str(error))

    indices = learn_once(root, "rows" if read_rows else "footers", found, index)
    return [ParquetFile(paths[name], index) for name, index in indices.items()]


def _rows_by_digest(folder: AnyPath) -> dict[int, tuple[ParquetFile, int]]:
    paths = {path.name: path for path in folder.glob("*.parquet")}
    paths |= {f"{ASIDE}/{path.name}": path for path in (folder / ASIDE).glob(f"*{ASIDE_SUFFIX}")}
    files = _open_files(folder, folder, paths, skip=lambda reason: None)
    return {digest: (file, row) for file in files for row, digest in enumerate(as_numbers(file.digests or "").tolist())}


def _layout(root: AnyPath, files: Sequence[ParquetFile], repeat: int) -> tuple[list[tuple[str, int, int]], int]:
    """What a version 1 fingerprint covers of a root."""
    names = [str(file.path)[len(str(root)) :].lstrip("/") or file.path.name for file in files]
    return [(name, len(file), file.first_size) for name, file in zip(names, files, strict=True)], repeat


def _clip_settings(file: AnyPath) -> dict[str, Any]:
    """Empty for a dataset of prompts, and where `preprocess` did not write the file."""
    try:
        stored = json.loads(file.read_bytes())
        width, height = map(int, stored["sizes"][0].split("x"))
        return {"height": height, "width": width, "num_frames": stored["num_frames"], "fps": stored["fps"]}
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return {}
