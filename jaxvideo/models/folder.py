"""Finding a diffusers folder on disk, in a bucket or on the Hugging Face hub."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxvideo.errors import InputError
from jaxvideo.models import hub
from jaxvideo.models.json_files import read_json, read_object
from jaxvideo.models.weight_files import is_needed, weight_files
from jaxvideo.storage import local, locate

__all__ = ["INDEX", "ModelFolder", "ReleasedShapes", "read_json"]

INDEX = "model_index.json"
_IN_HUB_CACHE = re.compile(r"/models--[^/]+?--([^/]+)/snapshots/[^/]+$")
_BUILT_IN = {"tiny-wan": Path(__file__).parent / "wan" / "tiny-wan"}


@dataclass(frozen=True)
class ModelFolder:
    """A model's files. From the hub or a bucket, configs are fetched at once and a component's weights on first use."""

    name: str
    """What to open to get this model again: a hub id, a built-in name, a gs:// URL or an absolute path."""
    path: Path
    revision: str | None = None
    """The hub commit, for a hub model."""
    link: str | None = field(default=None, compare=False)
    """The last part of the path as it was given, before links were followed."""

    @classmethod
    def find(cls, model: str | os.PathLike[str], revision: str | None = None) -> "ModelFolder":
        name = os.fspath(model)
        if name in _BUILT_IN:
            return cls(name, _BUILT_IN[name])
        if (path := locate(name)).exists():
            whole = path.resolve()
            configs = local(whole, _is_config) if (whole / INDEX).is_file() else None
            folder = configs and cls(str(whole), configs, link=path.name)
        elif name.count("/") == 1 and not name.startswith((".", "/", "~")):
            snapshot = hub.fetch_configs(name, revision)
            folder = cls(name, snapshot, snapshot.name)
        else:
            raise InputError(f"There is no model '{name}'. Give a diffusers folder, a hub id or 'tiny-wan'.")
        if not folder or not (folder.path / INDEX).is_file():
            raise InputError(
                f"'{name}' has no {INDEX}, so it is not a diffusers model, nor is it a run. Give the folder that holds "
                "that file, or the model's -Diffusers release."
            )
        return folder

    def config(self, file: str) -> dict[str, Any]:
        """A JSON file of the model, such as `vae/config.json`."""
        return read_object(self.path / file)

    @property
    def titles(self) -> list[str]:
        """What a hub id's last part may be, in lower case: from the name, the hub's cache, a link or the index."""
        cached, saved_from = _IN_HUB_CACHE.search(self.name), self.config(INDEX).get("_name_or_path")
        names = (self.name, cached and cached[1], self.link, saved_from)
        return [name.rstrip("/").rpartition("/")[2].lower() for name in names if isinstance(name, str)]

    def has_weights(self, name: str) -> bool:
        """Whether a component's weights are on this disk already."""
        listed = [weight_files(config.parent) for config in (self.path / name).rglob("config.json")]
        return bool(listed) and all(files and all(file.exists() for file in files) for files in listed)

    def component_files(self, name: str) -> list[Path]:
        """What a copy of a component needs: no pickles, and of several sets of weights only the one that is read."""
        return [file for file in sorted(self.component(name).rglob("*")) if file.is_file() and is_needed(file)]

    def component(self, name: str) -> Path:
        """The directory of a component, such as `vae`, with the files that it needs."""
        if self.revision is None:
            source = _BUILT_IN.get(self.name) or locate(self.name)
            local(source, lambda file: file.startswith(f"{name}/") and is_needed(self.path / file))
        elif not (self.path / name / "config.json").exists():
            hub.fetch_small_folder(self.name, self.path, name)
        elif not self.has_weights(name):
            hub.fetch_folder(self.name, self.path, name, is_needed)
        if not (self.path / name).is_dir():
            raise InputError(f"The model '{self.name}' has no {name}/ folder. Download or copy the whole model.")
        return self.path / name


@dataclass(frozen=True)
class ReleasedShapes(ModelFolder):
    """Stands in for a released model's folder. It has no weights, and of each config what differs from the defaults."""

    configs: dict[str, Any] = field(default_factory=dict)

    def config(self, file: str) -> dict[str, Any]:
        return self.configs.get(file.partition("/")[0].removesuffix("_2"), {})  # two experts are alike


def _is_config(file: str) -> bool:
    return file.endswith(".json") and "tokenizer/" not in file
