"""Identity by content: a digest for each row, and a dataset's fingerprint from those."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from jaxvideo.data.schema import frame_rate, tensor_names

DIGEST_LENGTH = 16
"""In hexadecimal digits. A file's digests are kept as one string."""


def cells_digest(cells: Mapping[str, Any]) -> str:
    """Of a row as parquet stores it: its id, caption and frame rate, and every byte of its tensors."""
    tensors = {
        name: [cells.get(f"{name}_shape"), cells.get(f"{name}_dtype"), crc32(data)]
        for name in sorted(tensor_names(cells))
        if isinstance(data := cells[f"{name}_bytes"], bytes | memoryview) and len(data)
    }
    description = [cells.get("id"), cells.get("caption"), frame_rate(cells.get("fps")), tensors]
    return fingerprint_of(description)[:DIGEST_LENGTH]


def row_digest(row: Mapping[str, Any]) -> str:
    """The same for a row that holds arrays."""
    cells = dict(row)
    for name, value in row.items():
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
            cells |= {f"{name}_bytes": data, f"{name}_shape": value.shape, f"{name}_dtype": value.dtype.name}
    return cells_digest(cells)


def as_numbers(digests: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(digests), "<u8")


def digest_sum(digests: str) -> int:
    return int(as_numbers(digests).sum())


def set_fingerprint(sums: Iterable[int]) -> str:
    """Of rows in any order. Each file's `digest_sum` is enough, so opening a dataset need not look at its rows."""
    return f"set:{sum(sums) % 2**64:016x}"


def sequence_fingerprint(digests: str) -> str:
    return f"sequence:{hashlib.sha256(digests.encode()).hexdigest()[:32]}"


def fingerprint_of(description: Any) -> str:
    return hashlib.sha256(json.dumps(description, default=str).encode()).hexdigest()[:32]
