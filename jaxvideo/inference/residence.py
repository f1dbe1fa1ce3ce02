"""Which experts' weights are on the devices while sampling."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import psutil
from jax.sharding import Mesh

from jaxvideo.hardware import device_memory_bytes
from jaxvideo.models.blueprint import Weights
from jaxvideo.models.experts import Expert, abstract_weights, weight_bytes
from jaxvideo.models.family import Family
from jaxvideo.models.quantisation import round_for_good
from jaxvideo.runs.record import SamplingRecord
from jaxvideo.sharding import WEIGHT_AXES

_WEIGHT_SHARE = 0.6
"""Of a device's memory. The rest is for activations and the VAE."""
_HOST_SHARE = 0.6


class ExpertsOnDemand(Sequence[Weights]):
    """Loads each expert on first use. If they do not fit together, loading one lets go of the other.

    A causal model needs both for every block, so theirs wait in the host's memory, if it has room, and are read once.
    """

    def __init__(self, family: Family, mesh: Mesh, dtype: np.dtype, record: SamplingRecord) -> None:
        self._experts, self._mesh, self._dtype = family.experts, mesh, dtype
        self._sparse, self._quant = record.sparsity is not None, record.quant
        each = weight_bytes(abstract_weights(family.network, mesh, dtype, gated=self._sparse))
        memory = device_memory_bytes() * np.prod([mesh.shape[axis] for axis in WEIGHT_AXES])
        self._fit_together = len(self) * each <= _WEIGHT_SHARE * memory
        self._loaded: dict[int, Weights] = {}
        has_room = len(self) * each <= _HOST_SHARE * psutil.virtual_memory().available
        self._keeps_copies = not self._fit_together and bool(record.causal) and has_room and jax.process_count() == 1
        self._on_host: dict[int, tuple[Weights, Any]] = {}

    def __len__(self) -> int:
        return len(self._experts)

    def __getitem__(self, index: Any) -> Any:
        if index not in self._loaded:
            expert = self._experts[index]
            if not self._fit_together:
                self._loaded.clear()
            self._loaded[index] = (
                jax.device_put(*self._on_host[index]) if index in self._on_host else self._read(expert)
            )
            if self._keeps_copies and index not in self._on_host:
                weights = self._loaded[index]
                self._on_host[index] = jax.device_get(weights), jax.tree.map(lambda x: x.sharding, weights)
        return self._loaded[index]

    def _read(self, expert: Expert) -> Weights:
        weights = expert.load_for_sampling(self._mesh, self._dtype, sparse=self._sparse)
        if self._quant:
            round_for_good(weights, self._quant)
        return weights
