"""The output folder. Each parquet file lists the clips that it holds, so no index can fall out of step with them."""

import hashlib
import itertools
import json
import re
import shutil
import time
from collections.abc import Collection, Generator, Iterable, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jaxvideo import cluster
from jaxvideo.data import open_writer
from jaxvideo.data.parquet_file import ParquetFile, index_file, read_footer
from jaxvideo.data.provenance import stores_normalised
from jaxvideo.data.schema import STATISTICS_KEY
from jaxvideo.data.source import fingerprint_of
from jaxvideo.errors import InputError
from jaxvideo.models.family import Family, latent_statistics
from jaxvideo.models.folder import read_json
from jaxvideo.preprocessing.team import Team, open_team
from jaxvideo.runs.claims import claimed
from jaxvideo.storage import AnyPath, cache_folder, in_parallel
from jaxvideo.storage.files import PARTIAL_FILES, atomic_file, check_writable, write_atomically

Row = dict[str, Any]
Record = dict[str, Any]
"""What a row was made from: the `file`, the input `folder`, its `signature`, and the `details` for the report.

All but the last of a file's rows have only `file` and `more`.
"""

REPORT = "report.jsonl"
_SETTINGS, _SETTINGS_VERSION = "preprocess.json", 1
_RECORDS_KEY = "jaxvideo.sources"
_SHARD = re.compile(r"data_(\d+)\.parquet")
_SHARD_ROWS, _SHARD_SECONDS = 256, 120  # small footers, and little work lost to a kill


class Store:
    """Every host makes the same calls, and knows every shard. Each adds its own rows, and the first does the rest."""

    def __init__(self, folder: AnyPath, team: Team, model: str, text_only: bool, statistics: np.ndarray | None) -> None:
        self.team = team
        self._folder, self._model, self._text_only = folder, model, text_only
        self._normalised = statistics is not None and stores_normalised(*statistics)
        # Zeros and ones would not tell one VAE from another.
        self._metadata = (
            {} if statistics is None or self._normalised else {STATISTICS_KEY: json.dumps(statistics.tolist())}
        )
        scratch = folder if isinstance(folder, Path) else cache_folder(folder) / fingerprint_of(model)
        self._embeddings = scratch / ".text"
        names = sorted(path.name for path in folder.glob("*") if _SHARD.fullmatch(path.name))
        self._shards = dict(zip(names, in_parallel(lambda name: _read_records(folder / name), names), strict=True))

    @property
    def records(self) -> dict[str, Record]:
        return {record["file"]: record for records in self._shards.values() for record in records}

    def add(self, rows: Iterable[tuple[Row, Record]]) -> None:
        rows, added = iter(rows), {}
        free = max((int(Path(name).stem.removeprefix("data_")) for name in self._shards), default=-1) + 1
        numbers = itertools.count(free + self.team.host, self.team.size)
        for first in rows:
            name = f"data_{next(numbers):06}.parquet"
            added[name] = self._write(name, _one_shard(itertools.chain([first], rows)))
        for shards in self.team.gather(added):
            self._shards |= shards

    def remove(self, files: Collection[str]) -> None:
        self.team.gather()  # no row goes until every host has got this far
        for name, records in list(self._shards.items()):
            path = self._folder / name
            staying = [row for row, record in enumerate(records) if record["file"] not in files]
            self._shards[name] = [records[row] for row in staying]
            if not staying:
                del self._shards[name]
                if cluster.is_leader():
                    path.unlink()
            elif len(staying) < len(records) and cluster.is_leader():
                shard = ParquetFile(path, index_file(path))
                self._write(name, ((shard.read(row), records[row]) for row in staying))
        self.team.gather()  # or a kill could leave a row beside the one that replaces it

    def embedding_path(self, caption: str) -> Path:
        """Where a caption's embedding waits for its clip to be encoded."""
        return self._embeddings / f"{hashlib.sha256(caption.encode()).hexdigest()}.npy"

    def save_embedding(self, caption: str, embedding: np.ndarray) -> None:
        with atomic_file(self.embedding_path(caption)) as scratch, scratch.open("wb") as file:
            np.save(file, embedding)

    def discard_embeddings(self) -> None:
        shutil.rmtree(self._embeddings, ignore_errors=True)

    def write_report(self, lines: Iterable[Mapping[str, Any]]) -> None:
        if not cluster.is_leader():
            return
        with (
            atomic_file(self._folder / REPORT) as scratch,
            scratch.open("w", encoding="utf-8", errors="backslashreplace") as file,
        ):
            file.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)

    def _write(self, name: str, rows: Iterable[tuple[Row, Record]]) -> list[Record]:
        records = []
        with open_writer(
            self._folder / name, model=self._model, normalised=self._normalised, text_only=self._text_only
        ) as writer:
            for row, record in rows:
                writer.write(row)
                records.append(record)
            for key, value in {**self._metadata, _RECORDS_KEY: json.dumps(records)}.items():
                writer.annotate(key, value)
        return records


@contextmanager
def open_store(folder: AnyPath, settings: Mapping[str, Any], family: Family | None = None) -> Generator[Store]:
    """Claim a new folder, or one that was made with the same settings. Rows with latents need their `family`."""
    check_writable(folder / _SETTINGS)
    settings = {"version": _SETTINGS_VERSION, **settings}
    _refuse_foreign_files(folder)
    with claimed(folder, "preprocessing into", "--output"), open_team(folder) as team:
        earlier = read_json(folder / _SETTINGS) if (folder / _SETTINGS).exists() else {}
        if not isinstance(earlier, dict) or (earlier and "version" not in earlier):
            raise InputError(f"{folder / _SETTINGS} was not written by preprocess. Give a new output folder.")
        statistics = None if family is None else latent_statistics(family)
        store = Store(folder, team, settings["model"], settings.get("rows") == "prompts", statistics)
        team.agree(settings, "settings")
        if earlier != settings:
            if store.records:
                changes = [
                    f"{key} {old}, not {settings[key]}" for key, old in earlier.items() if settings.get(key, old) != old
                ]
                raise InputError(f"{folder} was made with {'; '.join(changes)}. Use those, or a new output folder.")
            store.discard_embeddings()
            if cluster.is_leader():
                write_atomically(folder / _SETTINGS, json.dumps(settings, indent=2) + "\n")
        if cluster.is_leader() and isinstance(folder, Path):
            for leftover in folder.glob(PARTIAL_FILES):
                leftover.unlink()
        team.gather()
        yield store


def _refuse_foreign_files(folder: AnyPath) -> None:
    names = sorted(path.name for path in folder.glob("[!.]*") if path.name != "lost+found")
    ours = _SETTINGS in names
    if foreign := [name for name in names if not (ours and (name in (_SETTINGS, REPORT) or _SHARD.fullmatch(name)))]:
        raise InputError(f"{folder} holds {foreign[0]}, which preprocess did not write. Give a new or empty folder.")


def _read_records(path: AnyPath) -> list[Record]:
    try:
        metadata = read_footer(path).metadata or {}
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} is damaged. Delete it and run again, which encodes its clips anew.") from error
    if _RECORDS_KEY.encode() not in metadata:
        raise InputError(f"{path} was not written by preprocess. Move it away, or give a new output folder.")
    return json.loads(metadata[_RECORDS_KEY.encode()])


def _one_shard(rows: Iterable[tuple[Row, Record]]) -> Generator[tuple[Row, Record]]:
    """A clip's windows stay together, so that a kill leaves all of them or none."""
    deadline = time.monotonic() + _SHARD_SECONDS
    for count, (row, record) in enumerate(rows, 1):
        yield row, record
        if "more" not in record and (count >= _SHARD_ROWS or time.monotonic() > deadline):
            return
