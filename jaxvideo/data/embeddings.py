"""Prompts that were encoded ahead, so that validation needs no text encoder."""

import os

import numpy as np

from jaxvideo.data.parquet_file import UNREADABLE, ParquetFile, index_file, read_footer, unreadable
from jaxvideo.data.schema import ENCODERS_KEY, NEGATIVE_CAPTION, NEGATIVE_TEXT, TEXT
from jaxvideo.errors import InputError
from jaxvideo.storage import AnyPath, locate
from jaxvideo.storage.json_text import parse_json


def read_encoders(path: AnyPath) -> dict[str, str]:
    """What a parquet file records of the weights that encoded it."""
    recorded = (read_footer(path).metadata or {}).get(ENCODERS_KEY.encode(), b"{}")
    return parse_json(recorded, f"{path}: {ENCODERS_KEY}")


def read_embeddings(path: str | os.PathLike[str], text_width: int | None = None) -> dict[str, np.ndarray]:
    """The float32 [tokens, width] embedding of each caption and negative prompt in a prompt file, if it has any."""
    path = locate(path)
    try:
        if path.suffix.lower() != ".parquet" or f"{TEXT}_bytes" not in read_footer(path).schema.names:
            return {}
    except UNREADABLE as error:
        raise unreadable(path, error) from error
    file, embeddings = ParquetFile(path, index_file(path)), {}
    for number in range(len(file)):
        row = file.read(number)
        for words, name in (("caption", TEXT), (NEGATIVE_CAPTION, NEGATIVE_TEXT)):
            if row.get(words) is None or name not in row:
                continue
            text = np.asarray(row[name], np.float32)
            if text.ndim != 2 or text_width not in (None, text.shape[1]) or not np.isfinite(text).all():
                raise InputError(
                    f"{file.locate(number)}: {name} is {list(text.shape)}, and must be finite and "
                    f"[tokens, {text_width or 'width'}]. Preprocess the prompts with this model."
                )
            embeddings[row[words].strip()] = text
    return embeddings
