"""FastVideo's parquet columns. A tensor `x` is stored as `x_bytes`, `x_shape` and `x_dtype`."""

import math
import numbers
from collections.abc import Iterable, Sequence

import ml_dtypes
import numpy as np
import pyarrow as pa

from jaxvideo.errors import InputError

Shape = tuple[int, ...]

LATENT, TEXT, FIRST_FRAME = "vae_latent", "text_embedding", "first_frame_latent"
AUDIO, AUDIO_TEXT, AUDIO_RATE = "audio_latent", "audio_text_embedding", "audio_sample_rate"
BATCHED = (LATENT, TEXT, FIRST_FRAME, AUDIO, AUDIO_TEXT)
"""The tensors that a batch can hold, whose shapes are known before any row is read."""
NEGATIVE_CAPTION, NEGATIVE_TEXT = "negative_text", "negative_text_embedding"
MAX_TENSOR_BYTES = 2**30  # a parquet page ends at 2 GiB

FORMAT_VERSION = 1
VERSION_KEY, MODEL_KEY, NORMALISATION_KEY = "jaxvideo.format_version", "jaxvideo.model", "jaxvideo.normalisation"
STATISTICS_KEY, SPLIT_KEY, FIRST_SIZE_KEY = "jaxvideo.latent_statistics", "jaxvideo.split", "jaxvideo.first_size"
ENCODERS_KEY, DIGESTS_KEY = "jaxvideo.encoders", "jaxvideo.row_digests"
PROVENANCE_KEYS = (VERSION_KEY, MODEL_KEY, NORMALISATION_KEY, STATISTICS_KEY, SPLIT_KEY, FIRST_SIZE_KEY)

_NUMPY_DTYPES = ("float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool")
_DTYPES = {name: np.dtype(name) for name in _NUMPY_DTYPES} | {"bfloat16": np.dtype(ml_dtypes.bfloat16)}


_TENSOR_PARTS = {"bytes": pa.binary(), "shape": pa.list_(pa.int64()), "dtype": pa.string()}
_CLIP_COLUMNS = (
    dict.fromkeys(("file_name", "caption", "media_type"), pa.string())
    | dict.fromkeys(("width", "height", "num_frames"), pa.int64())
    | dict.fromkeys(("duration_sec", "fps"), pa.float64())
)


def tensor_columns(*names: str) -> dict[str, pa.DataType]:
    return {f"{name}_{part}": kind for name in names for part, kind in _TENSOR_PARTS.items()}


def _schema(tensors: Sequence[str], plain: dict[str, pa.DataType]) -> pa.Schema:
    return pa.schema({"id": pa.string()} | tensor_columns(*tensors) | plain)


T2V = _schema((LATENT, TEXT), _CLIP_COLUMNS)
I2V = _schema((LATENT, TEXT, "clip_feature", FIRST_FRAME, "pil_image"), _CLIP_COLUMNS)
T2VA = _schema((LATENT, AUDIO, TEXT, AUDIO_TEXT), _CLIP_COLUMNS | {AUDIO_RATE: pa.int64()})
TEXT_ONLY = _schema((TEXT,), {"caption": pa.string()})


def tensor_names(columns: Iterable[str]) -> list[str]:
    return [column.removesuffix("_bytes") for column in columns if column.endswith("_bytes")]


def tensor_shape(name: str, stored: Sequence[int] | None) -> Shape:
    """The shape that a tensor is read with; () if it is absent. A still's latents may be stored without a time axis."""
    shape = tuple(stored or ())
    return (shape[0], 1, *shape[1:]) if name in (LATENT, FIRST_FRAME) and len(shape) == 3 else shape


def frame_rate(stored: object) -> float | None:
    """Writers that know no rate store 0 or null."""
    stored = stored.item() if isinstance(stored, np.ndarray) and stored.size == 1 else stored
    return float(stored) if isinstance(stored, numbers.Real) and 0 < float(stored) < math.inf else None


def check_size(shape: Sequence[int], what: str) -> None:
    if 4 * math.prod(shape) > MAX_TENSOR_BYTES:
        raise InputError(f"{what} is {list(shape)}, over the limit of 1 GiB in float32. Use fewer or smaller frames.")


def decode_tensor(data: pa.Buffer | bytes, shape: Shape, dtype_name: str | None) -> np.ndarray:
    """A read-only view of a cell. Raises ValueError if the three columns disagree."""
    if (dtype := _DTYPES.get((dtype_name or "float32").removeprefix("torch."))) is None:
        raise ValueError(f"its dtype is '{dtype_name}', which is none of {', '.join(_DTYPES)}")
    if len(data) != (expected := math.prod(shape) * dtype.itemsize):
        raise ValueError(f"it holds {len(data)} bytes, but {dtype} {list(shape)} takes {expected}")
    array = np.require(np.frombuffer(data, dtype), requirements=["ALIGNED"]).reshape(shape)
    array.flags.writeable = False
    return array
