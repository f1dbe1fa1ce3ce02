"""Keeps a real model off the CPU of a machine whose accelerator JAX failed to find."""

from jaxvideo.errors import InputError
from jaxvideo.hardware import unusable_accelerator
from jaxvideo.models.families import open_family
from jaxvideo.models.family import Family
from jaxvideo.models.folder import ModelFolder


def require_accelerator(family: Family) -> None:
    """JAX falls back to the CPU with only a warning. That suits tiny-wan, and costs any other model days."""
    if (problem := unusable_accelerator()) and family.network != open_family(ModelFolder.find("tiny-wan")).network:
        raise InputError(f"{problem} To run on the CPU all the same, set JAX_PLATFORMS=cpu.")
