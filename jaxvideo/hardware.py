"""What devices can do: those at hand, or those that a name such as `h100-8` stands for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from jaxvideo.errors import InputError
from jaxvideo.process import gpu_memory_fraction, has_nvidia_gpu, has_tpu

GIB = 2**30
_GPUS_IN_A_HOST = 8
_MOST_DEVICES = 2**16
_LEAST_GIB, _MOST_GIB = 2, 4096


class Chip(NamedTuple):
    kind: str
    """The start of JAX's `device_kind`."""
    gib: float
    tflops: float
    """Dense bfloat16 with float32 sums; float32 for a chip that has no bfloat16."""
    link: float
    """GB/s that it sends within a GPU host or a TPU slice."""
    network: float
    """GB/s that it sends beyond that."""
    cores: int = 1
    """Google's names for some TPUs count cores, not chips."""
    devices: int = 1
    """As JAX sees it."""
    compute_capability: float = 0
    """Of an NVIDIA GPU."""

    @property
    def has_bfloat16(self) -> bool:
        return not 0 < self.compute_capability < 8


# The first kind that matches a device wins.
CHIPS = {
    "b200": Chip("NVIDIA B200", 179, 2250, 900, 50, compute_capability=10),
    "h100-pcie": Chip("NVIDIA H100 PCIe", 79.6, 756, 64, 12.5, compute_capability=9),
    "h100-nvl": Chip("NVIDIA H100 NVL", 93.5, 835, 64, 12.5, compute_capability=9),
    "h100": Chip("NVIDIA H100", 79.6, 989, 450, 50, compute_capability=9),
    "h200-nvl": Chip("NVIDIA H200 NVL", 140.4, 835, 64, 12.5, compute_capability=9),
    "h200": Chip("NVIDIA H200", 140.4, 989, 450, 50, compute_capability=9),
    "gh200": Chip("NVIDIA GH200", 95.6, 989, 450, 50, compute_capability=9),
    "a100": Chip("NVIDIA A100", 80, 312, 300, 25, compute_capability=8),
    "a100-40gb": Chip("NVIDIA A100-SXM4-40GB", 40, 312, 300, 25, compute_capability=8),
    "l40s": Chip("NVIDIA L40S", 45, 362, 32, 12.5, compute_capability=8.9),
    "l4": Chip("NVIDIA L4", 22.5, 121, 32, 1.5, compute_capability=8.9),
    "t4": Chip("Tesla T4", 15, 8.1, 16, 1.5, compute_capability=7.5),
    "rtxpro6000": Chip("NVIDIA RTX PRO 6000", 95.6, 504, 64, 12.5, compute_capability=12),
    "rtx5090": Chip("NVIDIA GeForce RTX 5090", 31.8, 209.5, 64, 1.5, compute_capability=12),
    "rtx4090": Chip("NVIDIA GeForce RTX 4090", 24, 165, 32, 1.5, compute_capability=8.9),
    "rtx3090": Chip("NVIDIA GeForce RTX 3090", 24, 71, 32, 1.5, compute_capability=8.6),
    "v4": Chip("TPU v4", 32, 275, 300, 6.25, cores=2),
    "v5e": Chip("TPU v5 lite", 16, 197, 200, 3.125),
    "v5p": Chip("TPU v5", 95, 459, 600, 6.25, cores=2),
    "v6e": Chip("TPU v6 lite", 32, 918, 400, 12.5),
    "7x": Chip("TPU7x", 192, 2307, 600, 12.5, cores=2, devices=2),
}
_GOOGLE_NAMES = {"v5litepod": "v5e", "tpu7x": "7x"}
_TPU_RESERVED_GIB = 0.75  # for the runtime and the programs themselves


@dataclass(frozen=True)
class Machine:
    """All the devices of a run, on any number of hosts."""

    platform: str
    kind: str
    count: int
    island: int
    """Devices that fast links join: a TPU slice, or a host."""
    memory_bytes: int
    """What JAX may allocate on each."""
    devices: Sequence[jax.Device] = ()
    """Empty if it is only described."""

    @classmethod
    def attached(cls) -> "Machine":
        devices = jax.devices()
        first = devices[0]
        # A GPU's slice is its NVLink domain. CPUs have only their process.
        home = "process_index" if first.platform == "cpu" or not hasattr(first, "slice_index") else "slice_index"
        island = sum(getattr(device, home) == getattr(first, home) for device in devices)
        return cls(first.platform, first.device_kind, len(devices), island, device_memory_bytes(), devices)

    @classmethod
    def named(cls, name: str, memory_gib: float | None = None) -> "Machine":
        """`h100-8` is 8 GPUs. TPUs go by Google's names, so `v5p-64` is 32 chips; `2xv5p-64` is two such slices.

        `memory_gib` is all of each chip's memory, for a card that has another amount than its namesake.
        """
        parts = re.fullmatch(r"(?:([1-9]\d{0,5})x(?=[a-z7]))?(.+?)(?:-([1-9]\d{0,5}))?", name.lower())
        if not parts or not (chip := CHIPS.get(_GOOGLE_NAMES.get(parts[2], parts[2]))):
            raise InputError(f"There is no hardware '{name}'. Give a chip and a count, as h100-8: {', '.join(CHIPS)}.")
        if memory_gib is not None:
            if not _LEAST_GIB <= memory_gib <= _MOST_GIB:
                raise InputError(
                    f"--memory-gib is {memory_gib}. Give a chip's memory, from {_LEAST_GIB} to {_MOST_GIB}."
                )
            chip = chip._replace(gib=memory_gib)
        islands, number = int(parts[1] or 1), int(parts[3] or chip.cores)
        if number % chip.cores:
            raise InputError(f"The number in '{name}' counts cores, of which a chip has two. Use an even one.")
        size = number // chip.cores * chip.devices
        if islands * size > _MOST_DEVICES:
            raise InputError(f"'{name}' is over {_MOST_DEVICES:,} devices, which is the most that can be planned for.")
        if chip.kind.startswith("TPU"):
            return cls("tpu", chip.kind, islands * size, size, int((chip.gib / chip.devices - _TPU_RESERVED_GIB) * GIB))
        return cls(
            "gpu", chip.kind, islands * size, min(size, _GPUS_IN_A_HOST), int(gpu_memory_fraction() * chip.gib * GIB)
        )

    @property
    def chip(self) -> Chip | None:
        return chip_of(self.kind)

    @property
    def slices(self) -> int:
        """Of TPUs. Only the `data` axis may cross between them."""
        return self.count // self.island if self.platform == "tpu" else 1

    def times(self, factor: int) -> "Machine":
        """A larger machine of the same kind."""
        count = self.count * factor
        island = self.island * factor if self.platform == "tpu" else min(count, _GPUS_IN_A_HOST)
        return replace(self, count=count, island=island, devices=())

    def compute_dtype(self, name: str) -> np.dtype:
        if name == "auto" and self.chip:
            name = "bfloat16" if self.chip.has_bfloat16 else "float32"
        return compute_dtype(name)


def compute_dtype(name: str = "auto") -> np.dtype:
    """`auto` is bfloat16 where the hardware multiplies it natively, and float32 elsewhere."""
    if name == "auto":
        device = jax.local_devices()[0]
        native = device.platform == "tpu" or float(getattr(device, "compute_capability", 0)) >= 8
        name = "bfloat16" if native else "float32"
    if name not in ("bfloat16", "float32"):
        raise InputError(f"dtype '{name}' is not one that models compute in. Use auto, bfloat16 or float32.")
    return jnp.dtype(name)


def unusable_accelerator() -> str | None:
    """What to do, if this machine has a GPU or a TPU, JAX has taken the CPU, and nobody asked for that."""
    if _asked_for_cpu() or jax.default_backend() != "cpu":
        return None
    if has_nvidia_gpu():
        return (
            "This machine has an NVIDIA GPU that JAX cannot use. Install jaxvideo's `cuda` extra, which needs driver "
            "580 and compute capability 7.5, or its `cuda12` extra for older ones. `nvidia-smi` shows the driver."
        )
    if has_tpu():
        return "This machine has a TPU that JAX cannot use. Install the `tpu` extra, and end any process that holds it."
    return None


def device_memory_bytes() -> int:
    """What JAX may allocate on each device. CPU devices share the host's memory."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"]
    return psutil.virtual_memory().total // jax.local_device_count()


def peak_flops() -> float | None:
    """One device's bfloat16 peak, where it is known."""
    chip = chip_of(jax.local_devices()[0].device_kind)
    return chip.tflops * 1e12 / chip.devices if chip else None


def _asked_for_cpu() -> bool:
    settings = jax.config.values
    return (settings["jax_platforms"] or "").startswith("cpu") or settings["jax_platform_name"] == "cpu"


def chip_of(kind: str) -> Chip | None:
    """No digit may follow the match: an L40 is not an L4."""
    return next((chip for chip in CHIPS.values() if re.match(rf"{chip.kind}(?!\d)", kind)), None)
