"""YAML to plain values, within limits, keeping what a run file needs of how each was written."""

import itertools
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from jaxvideo.errors import InputError

MOST_VALUES, DEEPEST = 200_000, 20
TOO_LARGE = f"there are over {MOST_VALUES:,} values or {DEEPEST} levels. Check the YAML aliases."
_LONGEST_NUMBER = 100
_TAG = "tag:yaml.org,2002:"

BLANK = object()
"""The value of a key with nothing after it. Unlike `null`, it leaves a recipe's section as it is."""


class _Written:
    """A number that gives back its own spelling where text is wanted, so that a folder called 1.10 keeps its name."""

    spelling = ""

    def __str__(self) -> str:
        return self.spelling


class _Integer(_Written, int):
    pass


class _Float(_Written, float):
    pass


def read_yaml(source: Path | str) -> Any:
    """A file's or a text's values. Each alias of an anchor is a copy, so that a change to one leaves the others."""
    yaml, count = YAML(typ="safe", pure=True), itertools.count()

    def value_of(node: Node, depth: int) -> Any:
        if next(count) > MOST_VALUES or depth > DEEPEST:
            raise InputError(TOO_LARGE)
        if isinstance(node, SequenceNode):
            return [value_of(item, depth + 1) for item in node.value]
        return mapping_of(node, depth) if isinstance(node, MappingNode) else _scalar(yaml, node)

    def mapping_of(node: MappingNode, depth: int) -> dict[str, Any]:
        own, merged = {}, {}
        for key, inner in node.value:
            line = f"line {key.start_mark.line + 1}"
            if not isinstance(key, ScalarNode):
                raise InputError(f"the key on {line} is not plain text.")
            if key.value in own:
                raise InputError(f"duplicate key '{key.value:.80}' on {line}. Keep one of them.")
            value = BLANK if inner.value == "" and inner.tag == f"{_TAG}null" else value_of(inner, depth + 1)
            if key.tag != f"{_TAG}merge":
                own[key.value] = value
                continue
            for section in value if isinstance(value, list) else [value]:
                if not isinstance(section, dict):
                    raise InputError(f"<< on {line} takes a section of keys, or a list of them.")
                merged = section | merged
        return merged | own

    try:
        root = yaml.compose(source)
        return None if root is None else value_of(root, 0)
    except ReaderError as error:
        raise InputError(f"it is not plain UTF-8 text (position {error.position}). Save it as UTF-8.") from error
    except RecursionError as error:
        raise InputError(TOO_LARGE) from error
    except (YAMLError, OSError) as error:
        raise InputError(f"cannot read it as YAML: {' '.join(str(error).split())}") from error


def _scalar(yaml: YAML, node: Node) -> Any:
    """No key takes a date, so what only looks like a date, or like a number, is text."""
    kind = str(node.tag).removeprefix(_TAG)
    if kind in ("timestamp", "value", "merge") or (kind in ("int", "float") and len(node.value) > _LONGEST_NUMBER):
        return node.value
    try:
        value = yaml.constructor.construct_object(node)
    except (ValueError, LookupError):
        return node.value
    if kind not in ("int", "float") or str(value) == node.value:
        return value
    number = _Integer(value) if kind == "int" else _Float(value)
    number.spelling = node.value
    return number
