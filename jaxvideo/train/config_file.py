"""Run files: reading them, overriding keys, and writing them back."""

import contextlib
import difflib
import io
import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from jaxvideo.errors import InputError, blaming
from jaxvideo.storage import local, locate
from jaxvideo.train.config import Ema, RunConfig
from jaxvideo.train.fastvideo_keys import parse_run
from jaxvideo.train.key_paths import Tree, peek, put, takes_only_text
from jaxvideo.train.yaml_values import BLANK, DEEPEST, MOST_VALUES, TOO_LARGE, read_yaml

_RECIPES = Path(__file__).parents[1] / "configs"
_LARGEST_FILE = 2**20
_OUTPUT = "training.checkpoint.output_dir"
LORA_LEARNING_RATE = 1e-4


def load_config(
    source: str | os.PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any] | None = None
) -> RunConfig:
    """Validate a run file, a recipe's name or a mapping. `overrides` has dotted keys, as the command line has."""
    label = "The run's settings" if isinstance(source, Mapping) else os.fspath(source)
    given = source if isinstance(source, Mapping) else _read_run(label)
    with blaming(label):
        tree = _extended(_unshared(given))
        _read_pipeline(tree)
        for key, value in (overrides or {}).items():
            put(tree, key, _unshared(value))
            _read_pipeline(tree)
    return _with_implied(parse_run(tree, label))


def overridden(config: RunConfig, overrides: Mapping[str, Any]) -> RunConfig:
    return load_config(as_tree(config), overrides)


def as_tree(config: RunConfig) -> dict[str, Any]:
    return config.model_dump(mode="json", by_alias=True, exclude_none=True)


def as_yaml(tree: Mapping[str, Any]) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.width = 2**16  # never fold a path
    yaml.dump(tree, text)
    return text.getvalue()


def parse_value(key: str, text: str) -> Any:
    """A value from the command line: a boolean, null, a [list], a {mapping}, or else text."""
    words = {"true": True, "false": False, "null": None}
    if not key.endswith(("enable_gradient_checkpointing_type", "trackers")):  # there `none` is a choice
        words["none"] = None
    if text.lower() in words:
        return words[text.lower()]
    if text[:1] + text[-1:] in ("[]", "{}") and not takes_only_text(key) and not os.path.lexists(text):
        with contextlib.suppress(InputError):
            return _merged(None, read_yaml(text))
    return text  # the types read numbers from text, so a folder called 007 keeps its name


def recipes() -> dict[str, Path]:
    return {path.relative_to(_RECIPES).with_suffix("").as_posix(): path for path in sorted(_RECIPES.rglob("*.yaml"))}


def _with_implied(config: RunConfig) -> RunConfig:
    """With the defaults that follow from other sections. Copying keeps the record of which keys were given."""
    training, callbacks = config.training, config.callbacks
    if config.models.student.lora.enable and "learning_rate" not in training.optimizer.model_fields_set:
        optimizer = training.optimizer.model_copy(update={"learning_rate": LORA_LEARNING_RATE})
        training = training.model_copy(update={"optimizer": optimizer})
    if getattr(config.method, "use_ema", False) and callbacks.ema is None:
        callbacks = callbacks.model_copy(update={"ema": Ema()})
    return config.model_copy(update={"training": training, "callbacks": callbacks})


def _read_run(name: str) -> Tree:
    """A file or a recipe, with the run folder that its name gives."""
    if path := _file(name):
        folder = path.stem
    elif name in recipes():
        path, folder = recipes()[name], name.replace("/", "-")
    else:
        raise InputError(f"There is no run file '{name}'. Give a YAML file, or a recipe. {_suggest_recipe(name)}")
    if not isinstance(tree := _read(path), dict):
        raise InputError(f"{name} is not a run file: it must be a YAML mapping with the keys models and training.")
    if peek(tree, _OUTPUT) in (None, "", BLANK):
        with blaming(name):
            tree = _extended(tree)
            put(tree, _OUTPUT, f"runs/{folder}")
    return tree


def _file(name: str) -> Path | None:
    return local(path) if (path := locate(name)).is_file() else None


def _read_pipeline(tree: Tree) -> None:
    """That section may be the name of a file."""
    if not isinstance(name := tree.get("pipeline"), str):
        return
    if not (path := _file(name)):
        raise InputError(
            f"pipeline: there is no file '{name}'. Give a section of keys, or a YAML or JSON file of them."
        )
    tree["pipeline"] = _merged(None, _read(path))


def _read(path: Path) -> Any:
    if path.stat().st_size > _LARGEST_FILE:
        raise InputError(f"{path} is over 1 MiB, so it is not a run file.")
    with blaming(path):
        tree = read_yaml(path)
    if isinstance(callbacks := peek(tree, "callbacks"), dict) and callbacks.get("ema", ...) in (None, BLANK):
        callbacks["ema"] = {}  # naming the callback turns it on, even with no keys
    return tree


def _unshared(given: Any) -> Any:
    """A copy in which no section is in two places, so that a change to one leaves the others."""
    count = itertools.count()

    def copy(value: Any, depth: int) -> Any:
        if next(count) > MOST_VALUES or depth > DEEPEST:
            raise InputError(TOO_LARGE)
        if isinstance(value, Mapping):
            return {key: copy(inner, depth + 1) for key, inner in value.items()}
        return [copy(inner, depth + 1) for inner in value] if isinstance(value, list) else value

    return copy(given, 0)


def _extended(tree: Tree) -> Tree:
    """On top of the recipe that it `extends`, if any."""
    if (name := tree.pop("extends", None)) in (None, BLANK):
        return _merged(None, tree)
    if (name := str(name)) not in recipes():
        raise InputError(f"extends: there is no recipe '{name}'. {_suggest_recipe(name)}")
    return _merged(_extended(_read(recipes()[name])), tree)


def _merged(base: Any, own: Any) -> Any:
    """`own` over `base`, section by section. A section with nothing in it changes nothing."""
    if own is BLANK:
        return base if isinstance(base, dict) else None
    if not isinstance(own, dict):
        return own
    base = base if isinstance(base, dict) else {}
    return base | {key: _merged(base.get(key), value) for key, value in own.items()}


def _suggest_recipe(name: str) -> str:
    close = difflib.get_close_matches(name, recipes(), n=1)
    return f"Did you mean '{close[0]}'?" if close else f"The recipes are: {', '.join(recipes())}."
