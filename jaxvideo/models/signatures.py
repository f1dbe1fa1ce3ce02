"""Telling an encoder's weights from others, whatever their precision, naming and shards.

No hash survives rounding, so a signature holds a few values of every tensor, and two are compared within rounding.
"""

import base64
from collections.abc import Iterable
from typing import Literal

import ml_dtypes
import numpy as np

from jaxvideo.models.blueprint import stored_tensors
from jaxvideo.models.tensors import Shapes, TensorFiles

Part = Literal["vae", "text_encoder", "audio_vae"]

_VALUES = 4
_ROUNDING = 2**-6  # two steps of bfloat16
_UNDERFLOW = 2**-23  # two of float16's least


def signature(sources: Iterable[tuple[TensorFiles, Shapes]]) -> str:
    """ASCII text, from the first values of each tensor that the shapes name."""
    values = [
        np.resize(files.read(name, (slice(1),) if len(shape) > 1 else ()).ravel()[:_VALUES], _VALUES)
        for files, shapes in sources
        for name, shape in sorted(stored for entry in shapes.items() for stored in stored_tensors(*entry).items())
    ]
    return base64.b64encode(np.array([row.astype(ml_dtypes.bfloat16) for row in values]).tobytes()).decode()


def same_weights(first: str, second: str) -> bool:
    """Whether two signatures agree. Text that is no signature agrees with nothing."""
    try:
        one, other = (
            np.frombuffer(base64.b64decode(text), ml_dtypes.bfloat16).astype(np.float32) for text in (first, second)
        )
    except ValueError:
        return False
    return one.shape == other.shape and np.allclose(one, other, rtol=_ROUNDING, atol=_UNDERFLOW)
