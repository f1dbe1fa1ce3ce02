"""Write the tables of docs/config.md from the run file's types: `python -m scripts.config_reference`."""

import ast
import functools
import inspect
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from jaxvideo.runs.settings import Settings
from jaxvideo.train.config import Callbacks, Model, PipelineSettings, Training
from jaxvideo.train.key_paths import section_of
from jaxvideo.train.methods import METHODS, Method

PAGE = Path(__file__).parents[1] / "docs/config.md"
_MARK = "<!-- The rest is written by `python -m scripts.config_reference`, from the types and their docstrings. -->\n"
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_TYPE_NAMES = {"string": "text", "object": "mapping"}


def current_page() -> str:
    by_hand = PAGE.read_text(encoding="utf-8").partition(_MARK)[0]
    return by_hand + _MARK + "".join(_sections())


def _sections() -> Iterator[str]:
    yield _section("`models.<role>`", _rows(Model))
    yield from _methods()
    for name, parent in (("training", Training), ("callbacks", Callbacks)):
        if plain := [key for key, field in parent.model_fields.items() if not section_of(field)]:
            yield _section(f"`{name}`", _rows(parent, only=plain))
        for key, field in parent.model_fields.items():
            if inner := section_of(field):
                yield _section(f"`{name}.{key}`", _rows(inner), _meaning(parent, key))
    yield _section("`pipeline`", _rows(PipelineSettings))


def _methods() -> Iterator[str]:
    """Of two methods that share their settings, the second lists only what differs."""
    first_of_kind: dict[Any, tuple[str, dict[str, str]]] = {}
    for method in dict.fromkeys(METHODS.values()):
        names = ", ".join(f"`{name}`" for name, named in METHODS.items() if named is method)
        rows = _rows(method, only=[key for key in method.model_fields if key != "target"])
        about = f"Roles: {', '.join(method.roles)}.{'' if rows else ' It has no keys.'}"
        first, shared = first_of_kind.setdefault(method.__base__, (names, rows))
        if first != names and method.__base__ is not Method:
            rows = {key: row for key, row in rows.items() if row != shared.get(key)}
            about += f" It has the keys of {first}, and these."
        yield _section(f"`method`: {names}", rows, about)


def _section(title: str, rows: dict[str, str], about: str = "") -> str:
    table = ["| Key | Default | Values | Meaning |", "|---|---|---|---|", *rows.values()] if rows else []
    return "".join(f"\n{part}\n" for part in (f"## {title}", about, "\n".join(table)) if part)


def _rows(section: type[Settings], prefix: str = "", only: Iterable[str] | None = None) -> dict[str, str]:
    rows = {}
    for name in section.model_fields if only is None else only:
        field, key, meaning = section.model_fields[name], prefix + name, _meaning(section, name)
        if inner := section_of(field):
            rows |= {key: f"| `{key}` | | section | {meaning} |"} if meaning else {}
            rows |= _rows(inner, f"{key}.")
        else:
            default = "required" if field.is_required() else _written(field.get_default(call_default_factory=True))
            values = _values(TypeAdapter(field.rebuild_annotation()).json_schema())
            rows[key] = f"| `{key}` | {default} | {values} | {meaning} |".replace("|  |", "| |")
    return rows


def _written(value: Any) -> str:
    if value in (None, (), {}):
        return ""
    return f"`{value}`" if isinstance(value, str) else json.dumps(value).replace("e-0", "e-").removesuffix(".0")


def _values(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return ", ".join(_values(one) for one in schema["anyOf"] if one.get("type") != "null")
    if "enum" in schema:
        return ", ".join(map(_written, schema["enum"]))
    if "prefixItems" in schema:
        return f"list of {len(schema['prefixItems'])}: {_values(schema['prefixItems'][0])}"
    if "items" in schema:
        return f"list of {_values(schema['items'])}"
    bounds = " and ".join(f"{sign} {_written(schema[name])}" for name, sign in _BOUNDS.items() if name in schema)
    return f"{_TYPE_NAMES.get(schema['type'], schema['type'])} {bounds}".rstrip()


def _meaning(section: type[Settings], name: str) -> str:
    owners = (owner for owner in section.__mro__ if issubclass(owner, Settings))
    return next((_docstrings(owner)[name] for owner in owners if name in _docstrings(owner)), "")


@functools.cache
def _docstrings(section: type[Settings]) -> dict[str, str]:
    """Python keeps none for attributes, so they come from the source."""
    body: Any = ast.parse(inspect.getsource(section)).body[0].body
    return {
        field.target.id: " ".join(after.value.value.split())
        for field, after in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
