"""Low-rank adapters: beside the frozen weights while they train, or merged into them."""

import functools
import logging
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxvideo.errors import InputError
from jaxvideo.models.blueprint import STACKED, Weights, stored_tensors
from jaxvideo.models.family import Network
from jaxvideo.models.matrices import Adapted
from jaxvideo.models.tensors import Shapes, TensorFiles

logger = logging.getLogger(__name__)

DOWN, UP = ".lora_A.weight", ".lora_B.weight"
_DEFAULT_TARGETS = ("to_q", "to_k", "to_v", "to_out")
_GATE = "to_gate_compress"


class Change(NamedTuple):
    """The product of `factors`, to be added to an entry of `Weights`, or to one layer of a stacked one."""

    name: str
    layer: int | None
    factors: tuple[np.ndarray, ...]


class ChangedFiles(TensorFiles):
    """Stored tensors with LoRAs merged in float32 as they are read, for weights that pass through the host."""

    def __init__(self, path: Path, rename: Callable[[str], str], changes: Sequence[Change]) -> None:
        super().__init__(path, rename)
        self._changes = changes

    def read(self, name: str, index: tuple[slice, ...] = ()) -> np.ndarray:
        block = super().read(name, index)
        for first, *rest in (change.factors for change in self._changes if change.name == name):
            # Only the rows that are asked for are multiplied out: a whole projection is 3 GB.
            rows = (first if rest else first.reshape(self.shapes[name]))[index[:1]]
            block = block.astype(np.float32) + functools.reduce(np.matmul, rest, rows)[(slice(None), *index[1:])]
        return block


def adapter_shapes(
    network: Network, rank: int, target_modules: Sequence[str] | None = None, *, gated: bool
) -> dict[str, tuple[int, ...]]:
    """A and B of each targeted layer, named like `blocks.N.attn1.to_q.lora_A.weight`.

    The default is every attention projection and, if `gated`, the gate of sparse attention.
    """
    matrices = {
        name: shape
        for name, shape in network.weight_shapes(gated=gated).items()
        if name.endswith(".weight") and len(shape) == 2 + (STACKED in name) and "embedder" not in name
    }
    targets = (*_DEFAULT_TARGETS, *[_GATE] * gated) if target_modules is None else target_modules
    matches = {target: _matching(target, network, matrices) for target in targets}
    if not any(matches.values()):
        layers = ", ".join(name.removesuffix(".weight").rpartition(STACKED)[2] for name in matrices)
        raise InputError(f"target_modules {list(targets)} match no layer. The layers are: {layers}.")
    if target_modules and (idle := [target for target, names in matches.items() if not names]):
        logger.warning("These target_modules match no layer of this model: %s.", ", ".join(idle))
    shapes = {}
    for name, (*layers, fan_out, fan_in) in matrices.items():
        if any(name in names for names in matches.values()):
            layer = name.removesuffix(".weight")
            shapes |= {layer + DOWN: (*layers, rank, fan_in), layer + UP: (*layers, fan_out, rank)}
    return shapes


def fresh_adapter(shapes: Shapes, key: jax.Array) -> Weights:
    """A float32 adapter that changes nothing yet. Its values depend on `key` and their own names alone."""

    def fresh(name: str, shape: tuple[int, ...]) -> jax.Array:
        if name.endswith(UP):
            return jnp.zeros(shape)
        bound = shape[-1] ** -0.5
        return jax.random.uniform(jax.random.fold_in(key, zlib.crc32(name.encode())), shape, jnp.float32, -bound, bound)

    return {name: fresh(name, shape) for name, shape in shapes.items()}


def with_adapter(base: Weights, adapter: Weights, scale: float) -> Weights:
    """Weights that compute `W x + scale * B (A x)`. Pure, and it copies nothing of `base`, which roles may share."""
    return base | {name: Adapted(base.get(name), down, scale * up) for name, down, up in adapted_layers(adapter)}


def adapted_layers(adapter: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """The name of each weight that `adapter` changes, with its A and B."""
    for layer in (name.removesuffix(DOWN) for name in adapter if name.endswith(DOWN)):
        yield f"{layer}.weight", adapter[layer + DOWN], adapter[layer + UP]


def adapter_changes(adapter: Mapping[str, np.ndarray], scale: float) -> Iterator[Change]:
    for name, down, up in adapted_layers(adapter):
        if STACKED in name:
            yield from (Change(name, layer, (scale * up[layer], down[layer])) for layer in range(len(up)))
        else:
            yield Change(name, None, (scale * up, down))


@functools.partial(jax.jit, donate_argnames="weight")
def add_change(weight: jax.Array, layer: int | None, factors: Sequence[jax.Array]) -> jax.Array:
    product = functools.reduce(functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST), factors)
    if layer is None:
        return weight + product.reshape(weight.shape)
    return weight.at[layer].add(product.reshape(weight.shape[1:]))


def _matching(target: str, network: Network, matrices: Shapes) -> set[str]:
    """The matrices whose path holds `target` in any naming. Whole parts come first, or `k` would match `blocks`."""
    for text in (f".{target}.", target):
        matched = set()
        for name, shape in matrices.items():
            hits = [
                any(text in f".{path.removesuffix('weight')}" for path in network.spellings(stored))
                for stored in stored_tensors(name, shape)
            ]
            if all(hits):
                matched.add(name)
            elif any(hits):
                raise InputError(f"target_modules: '{target}' picks out some blocks. Name layers of every block.")
        if matched:
            return matched
    return set()
