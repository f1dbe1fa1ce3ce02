"""Safetensors files in and out, never holding more than a shard."""

import functools
import hashlib
import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import ml_dtypes  # noqa: F401  (teaches safetensors bfloat16)
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jaxvideo.errors import InputError
from jaxvideo.models.blueprint import STACKED, Weights, stored_tensors
from jaxvideo.models.weight_files import DIFFUSERS_STEM, weight_files
from jaxvideo.sharding import weight_sharding

Shapes = Mapping[str, tuple[int, ...]]

_SHARD_BYTES = 4 * 2**30
_READERS = 4
_WRAPPERS = re.compile(r"^((base_model|diffusion_model|model|module|transformer|pipe|dit|_orig_mod)\.)*")


class TensorFiles:
    """A safetensors file, or a folder of weights in one file or in shards. Opening reads only headers."""

    def __init__(self, path: Path, rename: Callable[[str], str] = lambda name: name) -> None:
        self.path = path
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.metadata: dict[str, str] = {}
        self._places: dict[str, tuple[Path, str]] = {}
        for part in _weight_files(path) if path.is_dir() else [path]:
            try:
                with safe_open(part, framework="np") as file:
                    self.metadata |= file.metadata() or {}
                    for key in file.keys():  # noqa: SIM118  (not a dict)
                        self._add(rename(key), part, key, file.get_slice(key))
            except (SafetensorError, OSError) as error:
                mend = "Download or copy it again." if part.suffix == ".safetensors" else "Give a .safetensors file."
                raise InputError(f"{part} is missing or damaged ({error}). {mend}") from error

    def _add(self, name: str, file: Path, key: str, header: Any) -> None:
        if header.get_dtype().startswith(("F8", "F6_", "F4")):
            raise InputError(f"{file} holds {key} as {header.get_dtype()}. Use weights of 16 or 32 bits.")
        if name in self.shapes:
            raise InputError(f"{self.path} holds {name} twice. Give one set of weights.")
        self.shapes[name], self._places[name] = tuple(header.get_shape()), (file, key)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the first row of every matrix."""
        rows = (self.read(name, (slice(1),)) for name, shape in sorted(self.shapes.items()) if len(shape) == 2)
        return hashlib.sha256(b"".join(row.astype(np.float32).tobytes() for row in rows)).hexdigest()

    def check(self, shapes: Shapes, ignored: Callable[[str], bool] = lambda name: False) -> None:
        """Require the files to hold exactly the tensors of `shapes`, apart from those that `ignored` accepts."""
        wanted = {name: shape for entry in shapes.items() for name, shape in stored_tensors(*entry).items()}
        faults = {
            "missing": [name for name in wanted if name not in self.shapes],
            "unexpected": [name for name in self.shapes if name not in wanted and not ignored(name)],
            "misshapen": [
                f"{name} is {list(self.shapes[name])}, not {list(shape)}"
                for name, shape in wanted.items()
                if self.shapes.get(name, shape) != shape
            ],
        }
        if found := list_faults(faults):
            raise InputError(f"The weights in {self.path} do not match the model's config.json. {found}")

    def read(self, name: str, index: tuple[slice, ...] = ()) -> np.ndarray:
        """A stored tensor, or a block of it."""
        # The file is mapped only for this read, so that its pages do not pile up in the process.
        path, key = self._places[name]
        with safe_open(path, framework="np") as file:
            return file.get_slice(key)[index] if index else file.get_tensor(key)

    def read_rows(self, name: str, rows: Iterable[int]) -> dict[int, np.ndarray]:
        """Opening the file takes far longer than reading a row does."""
        path, key = self._places[name]
        with safe_open(path, framework="np") as file:
            table = file.get_slice(key)
            return {row: table[row : row + 1][0] for row in rows}

    def load(self, shapes: Shapes, mesh: Mesh, dtype: DTypeLike) -> Weights:
        """Place the tensors of `shapes` on the mesh. Each host reads only the blocks that its devices hold."""
        return {name: self._load_one(name, shape, mesh, np.dtype(dtype)) for name, shape in shapes.items()}

    def _load_one(self, name: str, shape: tuple[int, ...], mesh: Mesh, dtype: np.dtype) -> jax.Array:
        def block(index: tuple[slice, ...] | None) -> np.ndarray:
            assert index is not None
            if STACKED not in name:
                return self.read(name, index).astype(dtype, copy=False)
            layers = list(stored_tensors(name, shape))[index[0]]
            stack = np.empty(sharding.shard_shape(shape), dtype)
            with ThreadPoolExecutor(_READERS) as pool:
                list(pool.map(lambda row, layer: np.copyto(row, self.read(layer, index[1:]), "unsafe"), stack, layers))
            return stack

        sharding = weight_sharding(shape, mesh)
        return jax.make_array_from_callback(shape, sharding, block)


def write_tensors(directory: Path, weights: Iterable[tuple[str, np.ndarray]], stem: str = DIFFUSERS_STEM) -> None:
    """Write entries of `Weights` as diffusers does: one file, or shards of about 4 GiB and their index."""
    directory.mkdir(parents=True, exist_ok=True)
    shards: list[list[str]] = []
    pending: dict[str, np.ndarray] = {}
    total_bytes = 0

    def flush() -> None:
        save_file(pending, directory / f"{len(shards)}.part", metadata={"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for name, array in weights:
        for stored, tensor in zip(
            stored_tensors(name, array.shape), array if STACKED in name else [array], strict=True
        ):
            if pending and sum(held.nbytes for held in pending.values()) + tensor.nbytes > _SHARD_BYTES:
                flush()
            pending[stored] = np.ascontiguousarray(tensor)  # safetensors would save a view's memory, not its values
            total_bytes += tensor.nbytes
    flush()

    files = {}
    for number, names in enumerate(shards):
        suffix = f"-{number + 1:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        path = (directory / f"{number}.part").rename(directory / f"{stem}{suffix}.safetensors")
        files |= dict.fromkeys(names, path.name)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": files}
        (directory / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))


def count_parameters(shapes: Shapes) -> int:
    return sum(math.prod(shape) for shape in shapes.values())


def without_wrappers(key: str) -> str:
    """A tensor's name without the prefixes that trainers and pipelines put before it."""
    return _WRAPPERS.sub("", key)


def list_faults(faults: Mapping[str, Collection[str]]) -> str:
    """Each kind of fault with its first few cases; empty if there are none."""
    return "; ".join(f"{kind}: {_some(names)}" for kind, names in faults.items() if names)


def _weight_files(directory: Path) -> list[Path]:
    if not (files := weight_files(directory)):
        raise InputError(f"{directory} holds no safetensors weights. Pickled weights (.bin, .pth) are never loaded.")
    return files


def _some(names: Collection[str], most: int = 5) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(list(names)[:most]) + rest
