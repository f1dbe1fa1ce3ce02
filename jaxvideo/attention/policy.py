"""What a run or a pipeline asks of the attention calls that are traced under it."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax


class KernelPolicy(NamedTuple):
    name: str = "auto"
    """The backend for every call of its kind (dense or sparse) that names none itself."""
    recorded: tuple[tuple[str, str], ...] = ()
    """(call, backend) pairs from an earlier start of the run, which `auto` repeats."""
    gradients: bool = True
    """Whether the backward pass has to be checked and timed too."""


# Part of `jit`'s cache key, so that a function which was traced under another policy is traced again.
_current = jax.make_user_context(KernelPolicy())


def current_policy() -> KernelPolicy:
    return _current.value


def kernel_policy(
    name: str | None = None, *, recorded: Mapping[str, str] | None = None, gradients: bool | None = None
) -> contextlib.AbstractContextManager[Any]:
    """A context that changes the given fields of the policy, and keeps the others."""
    pairs = None if recorded is None else tuple(sorted(recorded.items()))
    given: dict[str, Any] = {"name": name, "recorded": pairs, "gradients": gradients}
    return _current(current_policy()._replace(**{key: value for key, value in given.items() if value is not None}))
