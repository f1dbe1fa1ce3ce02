"""The JSON files of models, LoRAs and runs."""

from typing import Any

from jaxvideo.errors import InputError
from jaxvideo.storage import AnyPath
from jaxvideo.storage.json_text import parse_json


def read_json(path: AnyPath) -> Any:
    try:
        return parse_json(path.read_bytes(), path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def read_object(path: AnyPath) -> dict[str, Any]:
    if not isinstance(stored := read_json(path), dict):
        raise InputError(f"{path} must hold a JSON object, not {stored!r:.80}. Download or copy it again.")
    return stored
