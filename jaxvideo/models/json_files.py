"""The JSON files of models, LoRAs and runs."""

import json
from typing import Any

from jaxvideo.errors import InputError
from jaxvideo.storage import AnyPath


def read_json(path: AnyPath) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def read_object(path: AnyPath) -> dict[str, Any]:
    if not isinstance(stored := read_json(path), dict):
        raise InputError(f"{path} must hold a JSON object, not {stored!r:.80}. Download or copy it again.")
    return stored
