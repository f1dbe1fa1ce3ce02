"""Several hosts that run one command: joining them, and the little that they must tell each other."""

import contextlib
import importlib.util
import logging
import os
import sys
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import ArrayLike

from jaxvideo import process
from jaxvideo.errors import InputError, ResourceError

_EXPLICIT = {"coordinator_address": "JAX_COORDINATOR_ADDRESS", "num_processes": "JAX_NUM_PROCESSES"}
_EXPLICIT |= {"process_id": "JAX_PROCESS_ID"}
_SECONDS_TO_MISS_A_HOST = 60


def start() -> None:
    """Set the process up, and join the other hosts if there are any. Call it before touching a device."""
    process.configure()
    _join()
    if not jax.distributed.is_initialized() or jax.process_count() == 1:
        process.keep_compilations()


def _join() -> None:
    if jax.distributed.is_initialized() or (options := joining_options(os.environ, _has_tpu())) is None:
        return
    # JAX's own SIGTERM handler only takes a note, which would leave every command but `train` deaf to the signal.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(heartbeat_timeout_seconds=_SECONDS_TO_MISS_A_HOST, **options)
    except (RuntimeError, ValueError) as error:
        if not options and jax.process_count() == 1:  # a notebook on one TPU host, which has used JAX already
            return
        raise InputError(f"Cannot join the other hosts: {str(error).strip().splitlines()[0]}") from error
    if not is_leader():
        logging.getLogger("jaxvideo").setLevel(logging.ERROR)
    show = sys.excepthook
    sys.excepthook = lambda kind, error, trace: (show(kind, error, trace), abandon(1))


def abandon(status: int) -> None:
    """After a failure, end at once if there are other hosts. A normal exit would wait for them, and they for it."""
    if jax.distributed.is_initialized() and jax.process_count() > 1:
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(2)  # where all hosts fail alike, let each say why
        os._exit(status)


def joining_options(environment: Mapping[str, str], has_tpu: bool) -> dict[str, Any] | None:
    """What `jax.distributed.initialize` cannot work out itself; None on a single machine."""
    options: dict[str, Any] = {key: environment[name] for key, name in _EXPLICIT.items() if environment.get(name)}
    for key in options.keys() - {"coordinator_address"}:
        if not options[key].isdecimal():
            raise InputError(f"{_EXPLICIT[key]} is {options[key]!r}. It must be a whole number.")
        options[key] = int(options[key])
    if len(options) == len(_EXPLICIT):
        return options | {"cluster_detection_method": "deactivate"}
    # sbatch sets the job's variables for its script too, but only srun starts a step with a process on each host.
    if int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return options | {"local_device_ids": _slurm_gpus(environment)}
    hosts = environment.get("TPU_WORKER_HOSTNAMES")
    is_one_host = "," not in hosts if hosts else "TPU_SKIP_MDS_QUERY" in environment  # as on Colab and Kaggle
    if has_tpu and (not is_one_host or "MEGASCALE_COORDINATOR_ADDRESS" in environment):
        return options
    if "coordinator_address" in options:
        raise InputError(f"Set all of {', '.join(_EXPLICIT.values())} on every host, or none of them.")
    return None


def is_leader() -> bool:
    """Whether this is the one host that logs and writes."""
    return jax.process_index() == 0


def devices_of(host: int | None = None) -> list[jax.Device]:
    """Those of a host, by default this one, that are worth sharing one video. CPU devices share the same cores."""
    devices = jax.local_devices(host)
    return devices[:1] if jax.default_backend() == "cpu" else devices


def progress_is_hidden() -> bool | None:
    """tqdm's `disable`: None leaves it to whether there is a terminal."""
    return None if is_leader() else True


def wait_for_all() -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("jaxvideo")


def gather(value: ArrayLike) -> np.ndarray:
    """A small array from each host as [hosts, ...], in the order of `jax.process_index()`, so the leader's is first."""
    own = np.asarray(value)
    if jax.process_count() == 1:
        return own[None]
    # As bytes, since JAX would round 64-bit values to 32 bits.
    hosts, contents = multihost_utils.process_allgather((jax.process_index(), np.frombuffer(own.tobytes(), np.uint8)))
    return contents[np.argsort(hosts)].view(own.dtype).reshape(-1, *own.shape)


def from_each_host(number: int) -> list[int]:
    return gather(np.int64(number)).tolist()


def leader_says(number: int) -> int:
    """For a choice that rests on files, which each host may see differently."""
    return from_each_host(number)[0]


@contextlib.contextmanager
def failing_together(work: str) -> Generator[None]:
    """If the block fails on any host, it fails on all, so that none goes on alone. It must hold no collective."""
    try:
        yield
    except Exception as error:
        from_each_host(2 if isinstance(error, InputError) else 1)
        raise
    if worst := max(from_each_host(0)):
        raise (InputError if worst == 2 else ResourceError)(f"Another host could not {work}. Its log says why.")


def to_host(array: jax.Array) -> Any:
    """The whole array, in NumPy. Every host must call this, in the same order."""
    return np.asarray(array if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True))


def vote(wishes: Callable[[], Sequence[int]]) -> Callable[[], Sequence[int]]:
    """Start finding the largest of each wish over the hosts, and return what waits for the result.

    The exchange queues behind the work that the devices have, so nothing stalls. One host has no need of it, and so
    asks `wishes` as late as it can.
    """
    if jax.process_count() == 1:
        return wishes
    by_device = NamedSharding(Mesh(np.array(jax.devices()), ("hosts",)), PartitionSpec("hosts"))
    own = np.tile(np.array(wishes(), np.int32), (jax.local_device_count(), 1))
    return _largest(jax.make_array_from_process_local_data(by_device, own)).tolist


@jax.jit
def _largest(rows: jax.Array) -> jax.Array:
    return rows.max(axis=0)


def _slurm_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """This task's share of the GPUs that it sees. JAX would take exactly one, whatever the number of tasks."""
    if environment.get("JAX_LOCAL_DEVICE_IDS") or not (visible := environment.get("CUDA_VISIBLE_DEVICES")):
        return None
    count = visible.count(",") + 1
    tasks = -(-int(environment["SLURM_STEP_NUM_TASKS"]) // int(environment.get("SLURM_STEP_NUM_NODES", 1)))
    if "SLURM_GPUS_PER_TASK" in environment or count % tasks:
        return list(range(count))
    return np.arange(count).reshape(tasks, -1)[int(environment["SLURM_LOCALID"]) % tasks].tolist()


def _has_tpu() -> bool:
    is_wanted = "tpu" in (os.getenv("JAX_PLATFORMS") or "tpu")
    return is_wanted and importlib.util.find_spec("libtpu") is not None and process.has_tpu()
