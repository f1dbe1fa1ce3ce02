"""Prepared tensorflow-datasets folders, in the array_record format. TensorFlow is never imported."""

import glob
import importlib
import json
from pathlib import Path
from typing import Any

import grain

from jaxvideo.data.cache import learn_once
from jaxvideo.data.identity import fingerprint_of
from jaxvideo.data.source import ScannedSource
from jaxvideo.errors import InputError
from jaxvideo.storage import AnyPath, Stamp, stamps

INFO = "dataset_info.json"


def is_prepared(folder: AnyPath) -> bool:
    return (folder / INFO).is_file() and (folder / "features.json").is_file()


class Examples:
    """The training split's records, each a dict of lists of bytes or numbers.

    They are parsed without the dataset's features, since constructing `tfds.features.Video` imports TensorFlow.
    """

    def __init__(self, folder: Path) -> None:
        self.split, shards = _training_split(folder)
        self._example = _require("tensorflow_datasets.proto", folder).tf_example_pb2.Example
        try:
            self._records = grain.sources.ArrayRecordDataSource(list(map(str, shards)))
        except (RuntimeError, ValueError) as error:
            raise InputError(f"{folder} is damaged ({error}). Prepare or copy it again.") from error

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> dict[str, list[Any]]:
        features = self._example.FromString(self._records[index]).features.feature
        kinds = {name: feature.WhichOneof("kind") for name, feature in features.items()}
        return {name: list(getattr(features[name], kind).value) for name, kind in kinds.items() if kind}


def open_latents(folder: Path) -> ScannedSource:
    """The training split of a dataset whose features are `vae_latent`, `text_embedding` and so on."""
    split, shards = _training_split(folder)
    try:
        rows = _require("tensorflow_datasets", folder).builder_from_directory(folder).as_data_source(split)
    except ImportError as error:
        raise InputError(f"{folder} holds clips, not latents. Run `jaxvideo preprocess` on it first.") from error
    found = stamps(folder, [INFO, *(shard.name for shard in shards)])
    whole = Stamp(sum(stamp.size for stamp in found.values()), fingerprint_of(found))
    index = learn_once(folder, "rows", {INFO: whole}, lambda _: ScannedSource(rows, str(folder)).index)
    return ScannedSource(rows, str(folder), index[INFO])


def _training_split(folder: Path) -> tuple[str, list[Path]]:
    try:
        splits = {split["name"]: split["shardLengths"] for split in json.loads((folder / INFO).read_bytes())["splits"]}
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"{folder / INFO} lists no splits ({error}). Prepare the dataset again.") from error
    if "train" not in splits and len(splits) != 1:
        raise InputError(f"{folder} has the splits {', '.join(splits)}. It needs one called train, or only one.")
    split = "train" if "train" in splits else min(splits)
    shards = sorted(folder.glob(f"[!.]*-{glob.escape(split)}.array_record*"))
    if len(shards) != len(splits[split]):
        raise InputError(
            f"{folder} has {len(shards)} of the {len(splits[split])} array_record files of its {split} split. "
            "Copy the rest, or prepare it with file_format='array_record'."
        )
    return split, shards


def _require(module: str, folder: Path) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"{folder} is a tensorflow-datasets folder. Run: pip install 'jaxvideo[tfds]'") from error
