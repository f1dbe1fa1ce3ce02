"""Which backend runs an attention call. On first use, `auto` takes the fastest of those that pass their trials."""

import functools
import logging
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import Array

from jaxvideo import cluster
from jaxvideo.attention.backends import BACKENDS, Backend, backend_named, require_known
from jaxvideo.attention.calls import Call, Keys
from jaxvideo.attention.checks import Trial
from jaxvideo.attention.crashes import start_outside_trace
from jaxvideo.attention.devices import Target, current_target
from jaxvideo.attention.policy import current_policy
from jaxvideo.attention.trials import Trials
from jaxvideo.errors import InputError

logger = logging.getLogger(__name__)

_CLEARLY_FASTER = 0.9  # of the time, so that noise in the timing seldom changes the choice

_made: dict[tuple, dict[str, str]] = {}
"""For each policy's name and record, the backends that trials have chosen."""


class Choice(NamedTuple):
    backend: Backend
    reason: str | None = None
    """Why the device's own kernels were passed over, if they all were."""


def attention(name: str, q: Array, k: Array, v: Array, keys: Keys = None, last_key_repeats: int = 1) -> Array:
    """One device's attention, through the backend `name` or the one that `auto` takes."""
    call = Call.of(q, k, keys, last_key_repeats, current_policy().gradients)
    return choose(name, call).backend.run(call, q, k, v, keys)


def choose(name: str, call: Call) -> Choice:
    """On a mesh of several hosts, every host must ask for the same calls in the same order."""
    require_known(name, call.kind)
    policy, target = current_policy(), current_target()
    if name == "auto" and backend_named(policy.name, call.kind):
        name = policy.name
    label = f"{target.kind}: {call}"
    choice = _choose(name, dict(policy.recorded).get(label), target, call, _spans_hosts())
    if _has_kernels(target, call):
        _made.setdefault((policy.name, policy.recorded), {})[label] = choice.backend.name
    return choice


def chosen_kernels() -> dict[str, str]:
    """What to give `kernel_policy` as `recorded`, for it to repeat the choices of the current one."""
    policy = current_policy()
    return dict(policy.recorded) | _made.get((policy.name, policy.recorded), {})


def measured_seconds(name: str, call: Call) -> float | None:
    """The time of the chosen backend on an accelerator at hand. None for a CPU, or one that is only described."""
    target = current_target()
    if not _has_kernels(target, call):
        return None
    return _agreed_trials(target, call, _spans_hosts())(choose(name, call).backend).seconds


@functools.cache
def _choose(name: str, recorded: str | None, target: Target, call: Call, spans_hosts: bool) -> Choice:
    *accelerated, reference = BACKENDS[call.kind]
    trial = _agreed_trials(target, call, spans_hosts)

    def objection(backend: Backend) -> str | None:
        return None if backend is reference else backend.unsupported_reason(target, call) or trial(backend).failure

    if named := backend_named(name, call.kind):
        if reason := objection(named):
            raise InputError(f"The attention backend {name!r} cannot run here: {reason}. Use 'auto' or 'xla'.")
        return Choice(named)
    if recorded and (earlier := backend_named(recorded, call.kind)):
        if (reason := objection(earlier)) is None:
            return Choice(earlier)
        logger.warning("This run began with the attention kernel %s, and now takes another: %s.", recorded, reason)

    native = [backend for backend in accelerated if backend.platform == target.platform]
    supported = [backend for backend in native if backend.unsupported_reason(target, call) is None]
    if passed := _passing(supported, target, call, trial):
        first = passed[0]
        rivals = [*passed, reference] if reference.is_reproducible(target, call) else passed
        fastest = min(rivals, key=lambda backend: trial(backend).seconds)
        return Choice(fastest if trial(fastest).seconds < _CLEARLY_FASTER * trial(first).seconds else first)
    if not native:
        return Choice(reference)
    last = (supported or native)[-1]  # it asks the least of the device
    level = logging.WARNING if call.tiles or supported else logging.INFO  # float32 dense attention is routine
    _log_once(level, f"Using the slower XLA path for {call.kind} attention, not {last.name}: {objection(last)}.")
    return Choice(reference, objection(last))


def _passing(backends: list[Backend], target: Target, call: Call, trial: Callable[[Backend], Trial]) -> list[Backend]:
    """Those that pass their trials. One that is not reproducible is tried only if no other passes."""
    for reproducible in (True, False):
        tried = [backend for backend in backends if backend.is_reproducible(target, call) == reproducible]
        for backend in tried:
            if failure := trial(backend).failure:
                _log_once(logging.WARNING, f"Avoiding the attention kernel {backend.name}: {failure}.")
        if passed := [backend for backend in tried if not trial(backend).failure]:
            return passed
    return []


def _has_kernels(target: Target, call: Call) -> bool:
    """Whether the device is at hand, and of a platform that has kernels of its own."""
    return target.attached is not None and any(backend.platform == target.platform for backend in BACKENDS[call.kind])


def _agreed_trials(target: Target, call: Call, spans_hosts: bool) -> Callable[[Backend], Trial]:
    """Every host tries a kernel on its own device. A failure on any counts for all, and the leader's time decides."""
    if (device := target.attached) is None:
        return lambda _: Trial(seconds=1)  # on hardware that is only described, all count as right and equally fast
    trials = Trials(device, call)

    @functools.cache
    def trial(backend: Backend) -> Trial:
        own = trials.of(backend)
        if not spans_hosts:
            return own
        microseconds = 0 if own.failure else math.ceil(1e6 * own.seconds)
        by_host = start_outside_trace(device, lambda: cluster.from_each_host(microseconds)).result()
        if all(by_host):
            return own._replace(seconds=by_host[0] / 1e6)
        return Trial(own.failure or "it failed on another host")

    return trial


def _spans_hosts() -> bool:
    """Whether other hosts trace this too. What one host computes alone, such as a VAE's pass, has a mesh of its own."""
    return jax.process_count() > 1 and jax.sharding.get_abstract_mesh().size > len(cluster.devices_of())


@functools.cache
def _log_once(level: int, message: str) -> None:
    logger.log(level, message)
