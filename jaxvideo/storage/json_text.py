"""JSON from files that anyone may have written, with an `InputError` for every way in which it can be wrong."""

import json
import re
from typing import Any

from jaxvideo.errors import InputError

MAX_DEPTH = 100
_STRING = r'"(?:[^"\\]++|\\.)*+"?'
_STRING_OR_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[\]}}])", re.DOTALL)
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def parse_json(text: str | bytes, source: object, *, trailing_commas: bool = False) -> Any:
    """`source` starts each message. FastVideo's prompt files need `trailing_commas`."""
    too_deep = f"{source} nests lists or objects more than {MAX_DEPTH} deep. Flatten it."
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        if trailing_commas:  # a space in each one's place keeps the positions in messages true
            return parse_json(_STRING_OR_TRAILING_COMMA.sub(lambda found: found[1] or " ", error.doc), source)
        place = f"line {error.lineno}, " * ("\n" in error.doc) + f"column {error.colno}"
        raise InputError(f"Cannot read {source}: not JSON ({error.msg}: {place}).") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{source} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    except RecursionError as error:
        raise InputError(too_deep) from error
    except ValueError as error:  # Python's limit on the digits of an integer
        raise InputError(f"{source} holds a number with thousands of digits. Shorten it, or quote it.") from error
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)]
        if not containers:
            return value
        level = [inner for container in containers for inner in container]
    raise InputError(too_deep)


def check_text(text: str, source: object) -> None:
    """Refuse a lone surrogate, which JSON's escapes and a command line can carry but no tokenizer or file can."""
    if found := _LONE_SURROGATE.search(text):
        raise InputError(
            f"{source} holds half of a \\u pair ({found[0]!a}), as when an emoji is cut in two. Remove that character."
        )
