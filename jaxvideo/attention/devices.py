"""The device that the function being traced will run on."""

import re
from typing import NamedTuple

import jax

from jaxvideo.hardware import chip_of


class Target(NamedTuple):
    platform: str
    kind: str

    @property
    def attached(self) -> jax.Device | None:
        """A real device of this kind; None when compiling ahead of time for hardware that is elsewhere."""
        devices = jax.local_devices(backend="cpu" if self.platform == "cpu" else None)
        return next((device for device in devices if device.device_kind == self.kind), None)

    @property
    def compute_capability(self) -> float:
        """Of an NVIDIA GPU; 0 for any other device."""
        if device := self.attached:
            number = re.fullmatch(r"\d+\.\d+", getattr(device, "compute_capability", ""))  # AMD's is a name
            return float(number[0]) if number else 0
        return chip.compute_capability if (chip := chip_of(self.kind)) else 0


def current_target() -> Target:
    """The current mesh's kind of device, or with no mesh the default one."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.default_device.value
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return Target(device.platform, device.device_kind)
