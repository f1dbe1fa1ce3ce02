"""The output folder. Each parquet file lists the clips that it holds, so no index can fall out of step with them."""

import functools
import hashlib
import itertools
import json
import logging
import re
import time
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from jaxvideo import cluster
from jaxvideo.data import open_writer
from jaxvideo.data.identity import fingerprint_of
from jaxvideo.data.parquet_file import UNREADABLE, ParquetFile, index_file, read_footer
from jaxvideo.data.paths import ASIDE, ASIDE_SUFFIX, SETTINGS
from jaxvideo.data.provenance import stores_normalised
from jaxvideo.data.schema import ENCODERS_KEY, STATISTICS_KEY
from jaxvideo.errors import InputError
from jaxvideo.models.encoder_records import check_encoders, record_encoders
from jaxvideo.models.family import Family, latent_statistics
from jaxvideo.models.folder import read_json
from jaxvideo.preprocessing.team import Team, open_team
from jaxvideo.runs.claims import claimed
from jaxvideo.storage import (
    AnyPath,
    atomic_file,
    check_writable,
    in_parallel,
    remove_partial_files,
    remove_tree,
    scratch_folder,
    stamps,
    write_atomically,
)

Row = dict[str, Any]
Record = dict[str, Any]
"""What a row was made from: the `file`, the input `folder`, its `signature`, and the `details` for the report.

All but the last of a file's rows have only `file` and `more`.
"""

REPORT = "report.jsonl"
VERSION = 2
_VERIFIED = ".verified.json"
_RECORDS_KEY = "jaxvideo.sources"
_SHARD, _ASIDE_SHARD = re.compile(r"data_(\d+)\.parquet"), re.compile(rf"(\d+){re.escape(ASIDE_SUFFIX)}")
_SHARD_ROWS, _SHARD_SECONDS = 256, 120  # small footers, and little work lost to a kill

logger = logging.getLogger(__name__)


class _Shards:
    """The numbered files of one folder, and each one's records."""

    def __init__(self, folder: AnyPath, pattern: re.Pattern[str], template: str) -> None:
        self.folder, self._pattern, self._template = folder, pattern, template
        names = sorted(path.name for path in folder.glob("*") if pattern.fullmatch(path.name))
        self.records = dict(zip(names, in_parallel(lambda name: _read_records(folder / name), names), strict=True))

    def new_names(self, offset: int = 0, step: int = 1) -> Iterator[str]:
        numbers = (int(found[1]) for name in self.records if (found := self._pattern.fullmatch(name)))
        return map(self._template.format, itertools.count(max(numbers, default=-1) + 1 + offset, step))


class Store:
    """Every host makes the same calls, and knows every shard. Each adds its own rows, and the first does the rest."""

    def __init__(self, folder: AnyPath, team: Team, family: Family, kind: str) -> None:
        """`kind` is clips, prompts, or precomputed for rows that another program encoded."""
        self.team, self._folder, self._family = team, folder, family
        self._text_only, self._is_encoded_here = kind == "prompts", kind != "precomputed"
        statistics = None if self._text_only else latent_statistics(family)
        self._normalised = statistics is not None and stores_normalised(*statistics)
        # Zeros and ones would not tell one VAE from another.
        self._statistics = (
            {} if statistics is None or self._normalised else {STATISTICS_KEY: json.dumps(statistics.tolist())}
        )
        self._embeddings = scratch_folder(folder) / ".text"
        self._shards = _Shards(folder, _SHARD, "data_{:06}.parquet")
        self._aside = _Shards(folder / ASIDE, _ASIDE_SHARD, "{:06}" + ASIDE_SUFFIX)

    @property
    def records(self) -> dict[str, Record]:
        return {record["file"]: record for records in self._shards.records.values() for record in records}

    @property
    def is_empty(self) -> bool:
        return not self._shards.records and not self._aside.records

    def check_encoders(self) -> None:
        """Before anything is encoded: refuse to mix in rows from other weights. It may download them."""
        paths = [shards.folder / name for shards in (self._shards, self._aside) for name in shards.records]
        recorded = (_metadata(path).get(ENCODERS_KEY) for path in reversed(paths))
        if earlier := next(filter(None, recorded), None):
            check_encoders(json.loads(earlier), self._family, str(self._folder), fetch=True)

    def add(self, rows: Iterable[tuple[Row, Record]]) -> None:
        rows, names, added = iter(rows), self._shards.new_names(self.team.host, self.team.size), {}
        for first in rows:
            shard = _one_shard(itertools.chain([first], rows))
            metadata = {ENCODERS_KEY: self._encoders} if self._is_encoded_here else {}
            name = next(names)
            added[name] = self._write(self._folder / name, shard, self._statistics | metadata)
        for shards in self.team.gather(added):
            self._shards.records |= shards

    def set_aside(self, files: Collection[str]) -> None:
        """Take these files' rows out of the dataset. A run that is reading it still finds them."""
        self._move(self._shards, self._aside, lambda record: record["file"] in files)

    def restore(self, is_wanted: Callable[[Record], bool]) -> set[str]:
        """Bring back rows that were set aside, for files that have none now. Returns those files."""
        present, restored = self.records, set()

        def choose(record: Record) -> bool:
            # A kill between the two writes of a move leaves a second copy.
            if chosen := record["file"] not in present and record["file"] not in restored and is_wanted(record):
                restored.add(record["file"])
            return chosen

        self._move(self._aside, self._shards, choose)
        return restored

    def drop_damaged(self) -> None:
        """Read the shards that have changed since they were last whole. A damaged row's clip counts as new."""
        verified = read_json(self._folder / _VERIFIED) if (self._folder / _VERIFIED).exists() else {}
        found = stamps(self._folder, self._shards.records)
        changed = [name for name, stamp in found.items() if verified.get(name) != stamp.version]
        own = in_parallel(self._damaged_files, self.team.share(changed))
        if damaged := set(itertools.chain(*self.team.gather(list(itertools.chain(*own))))):
            logger.warning(
                "The rows of %d files, %s first, are damaged and are made again.", len(damaged), min(damaged)
            )
            self._move(self._shards, None, lambda record: record["file"] in damaged)
        if changed:
            self.note_verified()

    def note_verified(self) -> None:
        if cluster.is_leader() and self._shards.records:
            versions = {name: stamp.version for name, stamp in stamps(self._folder, self._shards.records).items()}
            write_atomically(self._folder / _VERIFIED, json.dumps(versions))

    def embedding_path(self, caption: str) -> Path:
        """Where a caption's embedding waits for its clip to be encoded."""
        return self._embeddings / f"{hashlib.sha256((self._encoders_digest + caption).encode()).hexdigest()}.npy"

    def save_embedding(self, caption: str, embedding: np.ndarray) -> None:
        with atomic_file(self.embedding_path(caption)) as scratch, scratch.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(embedding))
            file.write(embedding.tobytes("A"))  # np.save does not say when the disk is full

    def discard_embeddings(self) -> None:
        remove_tree(self._embeddings)

    def write_report(self, lines: Iterable[Mapping[str, Any]]) -> None:
        if not cluster.is_leader():
            return
        with (
            atomic_file(self._folder / REPORT) as scratch,
            scratch.open("w", encoding="utf-8", errors="backslashreplace") as file,
        ):
            file.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)

    @functools.cached_property
    def _encoders(self) -> str:
        return json.dumps(record_encoders(self._family, text_only=self._text_only))

    @functools.cached_property
    def _encoders_digest(self) -> str:
        return fingerprint_of(self._encoders)

    def _damaged_files(self, name: str) -> list[str]:
        records = self._shards.records[name]
        try:
            shard = ParquetFile(self._folder / name, index_file(self._folder / name))
        except InputError:
            return [record["file"] for record in records]
        return [records[row]["file"] for row in shard.damaged_rows()]

    def _move(self, source: _Shards, target: _Shards | None, choose: Callable[[Record], bool]) -> None:
        """Rows are written to their new place before they leave the old. `choose` sees each file's last record."""
        self.team.gather()  # no row moves until every host has got this far
        names = target.new_names() if target else iter(())
        for name, records in list(source.records.items()):
            files = {record["file"] for record in records if "more" not in record and choose(record)}
            leaving = [row for row, record in enumerate(records) if record["file"] in files]
            staying = [row for row, record in enumerate(records) if record["file"] not in files]
            path = source.folder / name
            if leaving and target:
                new = next(names)
                target.records[new] = self._copy(path, records, leaving, target.folder / new)
            if leaving and staying:
                source.records[name] = self._copy(path, records, staying, path)
            elif leaving:
                del source.records[name]
                if cluster.is_leader():
                    path.unlink()
        self.team.gather()  # or a kill could leave a row beside the one that replaces it

    def _copy(self, source: AnyPath, records: list[Record], rows: list[int], target: AnyPath) -> list[Record]:
        if cluster.is_leader():
            shard, stored = ParquetFile(source, index_file(source)), _metadata(source)
            metadata = {key: stored[key] for key in (STATISTICS_KEY, ENCODERS_KEY) if key in stored}
            self._write(target, ((shard.read(row), records[row]) for row in rows), metadata)
        return [records[row] for row in rows]

    def _write(self, path: AnyPath, rows: Iterable[tuple[Row, Record]], metadata: Mapping[str, str]) -> list[Record]:
        records, model = [], self._family.folder.name
        with open_writer(path, model=model, normalised=self._normalised, text_only=self._text_only) as writer:
            for row, record in rows:
                writer.write(row)
                records.append(record)
            for key, value in {**metadata, _RECORDS_KEY: json.dumps(records)}.items():
                writer.annotate(key, value)
        return records


def is_legacy(folder: AnyPath) -> bool:
    """Whether the folder holds rows that version 1 made. It keeps that version's rules, so that its runs go on."""
    return _stored_settings(folder).get("version") == 1 and any(_SHARD.fullmatch(one.name) for one in folder.glob("*"))


@contextmanager
def open_store(folder: AnyPath, settings: Mapping[str, Any], family: Family) -> Generator[Store]:
    """Claim a new folder, or one that was made with the same settings."""
    check_writable(folder / SETTINGS)
    _refuse_foreign_files(folder)
    with claimed(folder, "preprocessing into", "--output"), open_team(folder) as team:
        earlier = _stored_settings(folder)
        settings = {"version": 1 if is_legacy(folder) else VERSION, "model": family.folder.name, **settings}
        store = Store(folder, team, family, settings["rows"])
        team.agree(settings, "settings")
        if earlier != settings:
            if earlier and not store.is_empty:
                changes = [
                    f"{key} {old}, not {settings[key]}" for key, old in earlier.items() if settings.get(key, old) != old
                ]
                raise InputError(f"{folder} was made with {'; '.join(changes)}. Use those, or a new output folder.")
            store.discard_embeddings()
            if cluster.is_leader():
                write_atomically(folder / SETTINGS, json.dumps(settings, indent=2) + "\n")
        if cluster.is_leader():
            remove_partial_files(folder / ASIDE)
        store.drop_damaged()
        yield store
        store.note_verified()


def _stored_settings(folder: AnyPath) -> dict[str, Any]:
    if not (file := folder / SETTINGS).is_file():
        return {}
    if not isinstance(stored := read_json(file), dict) or not isinstance(stored.get("version"), int):
        raise InputError(f"{file} was not written by preprocess. Give a new output folder.")
    if stored["version"] > VERSION:
        raise InputError(f"{file} has version {stored['version']}, and this jaxvideo knows {VERSION}. Upgrade it.")
    return stored


def _refuse_foreign_files(folder: AnyPath) -> None:
    names = sorted(path.name for path in folder.glob("[!.]*") if path.name != "lost+found")
    ours = SETTINGS in names
    if foreign := [name for name in names if not (ours and (name in (SETTINGS, REPORT) or _SHARD.fullmatch(name)))]:
        raise InputError(f"{folder} holds {foreign[0]}, which preprocess did not write. Give a new or empty folder.")


def _metadata(path: AnyPath) -> dict[str, str]:
    try:
        return {key.decode(): value.decode() for key, value in (read_footer(path).metadata or {}).items()}
    except UNREADABLE as error:
        raise InputError(f"{path} is damaged. Delete it and run again, which encodes its clips anew.") from error


def _read_records(path: AnyPath) -> list[Record]:
    try:
        return json.loads(_metadata(path)[_RECORDS_KEY])
    except (KeyError, json.JSONDecodeError) as error:
        raise InputError(f"{path} was not written by preprocess, or is damaged. Move it away and run again.") from error


def _one_shard(rows: Iterable[tuple[Row, Record]]) -> Generator[tuple[Row, Record]]:
    """A clip's windows stay together, so that a kill leaves all of them or none."""
    deadline = time.monotonic() + _SHARD_SECONDS
    for count, (row, record) in enumerate(rows, 1):
        yield row, record
        if "more" not in record and (count >= _SHARD_ROWS or time.monotonic() > deadline):
            return
