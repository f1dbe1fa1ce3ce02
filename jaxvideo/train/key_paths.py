"""Dotted keys: those that the types have, and their values in a run file's tree."""

import difflib
import typing
from collections.abc import Collection, Iterator
from typing import Any

import pydantic
from pydantic.fields import FieldInfo

from jaxvideo.errors import InputError
from jaxvideo.runs.settings import Settings
from jaxvideo.train.config import RunConfig
from jaxvideo.train.methods import METHODS

Tree = dict[str, Any]


def peek(tree: Any, dotted: str) -> Any:
    for key in dotted.split("."):
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree


def pop(tree: Any, dotted: str) -> Any:
    parent, _, last = dotted.rpartition(".")
    section = peek(tree, parent) if parent else tree
    return section.pop(last, None) if isinstance(section, dict) else None


def put(tree: Tree, dotted: str, value: Any) -> None:
    """Set a value, and make the sections that are missing above it."""
    *parents, last = dotted.split(".")
    for depth, key in enumerate(parents, 1):
        if tree.get(key) is None:
            tree[key] = {}
        tree = tree[key]
        if not isinstance(tree, dict):
            raise InputError(f"{'.'.join(parents[:depth])} must be a section of keys, not {tree!r:.80}.")
    tree[last] = value


def section_of(field: FieldInfo) -> type[Settings] | None:
    """The type of a field that holds keys of its own."""
    kinds = (field.annotation, *typing.get_args(field.annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Settings)), None)


def keys_of(section: type[Settings], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield (key := prefix + (field.alias or name))
        if inner := section_of(field):
            yield from keys_of(inner, f"{key}.")


def takes_only_text(dotted: str) -> bool:
    """Whether the key is one such as a folder's name, in which brackets are just characters."""
    sections: list[type[Settings]] = [RunConfig]
    fields: list[FieldInfo] = []
    for name in dotted.split("."):
        fields = [section.model_fields[name] for section in sections if name in section.model_fields]
        sections = [*METHODS.values()] if name == "method" else [*filter(None, map(section_of, fields))]
    return any(field.annotation in (str, str | None) for field in fields)


def check_places(tree: Tree, other_keys: Collection[str]) -> None:
    """Refuse an unknown key that belongs in another section, or is nearly one of `other_keys`, and say so."""
    try:
        RunConfig.model_validate(tree)
    except pydantic.ValidationError as invalid:
        method = METHODS[peek(tree, "method._target_") or "finetune"]
        known = [*keys_of(RunConfig), *keys_of(method, "method."), *other_keys]
        for error in invalid.errors():
            if error["type"] == "unknown_key":
                place, name = ".".join(map(str, error["loc"])), str(error.get("ctx", {})["key"])
                if meant := _meant(place, name, known):
                    raise InputError(f"{place}.{name}: unknown key. Did you mean '{meant}'?".lstrip(".")) from None


def _meant(place: str, name: str, known: list[str]) -> str | None:
    beside = [key.rpartition(".")[2] for key in known if key.rpartition(".")[0] == place]
    elsewhere = [key for key in known if key.lower().endswith("." + name.lower().replace("-", "_"))]
    nearly, roughly = (difflib.get_close_matches(name, beside, 1, cutoff) for cutoff in (0.85, 0.6))
    return next(iter(nearly + elsewhere + roughly), None)
