"""Kernels for the CPU that play an accelerator's part, sound or not.

As a script: `planted.py NAME ...` puts those before the XLA path, attends once on every host, and prints the choice.
"""

import os
import runpy
import signal
import sys
import time
from pathlib import Path

import jax
import numpy as np

from jaxvideo import cluster
from jaxvideo.attention import chosen_kernels, crashes, self_attention, sparse_pattern
from jaxvideo.attention.backends import BACKENDS, Backend
from jaxvideo.attention.kernels import xla
from jaxvideo.sharding import make_mesh

GRID = (4, 4, 16)


def with_side_effect(effect, kernel=xla.SPARSE):
    """`effect` happens as the forward pass runs, not as it is traced."""

    def forward(*arguments):
        out, logsumexp = kernel.forward(*arguments)
        return jax.pure_callback(lambda x: (effect(), x)[1], jax.typeof(out), out), logsumexp

    return kernel._replace(forward=forward)


def slow(seconds):
    return with_side_effect(lambda: time.sleep(seconds))


def wrong(change):
    return xla.SPARSE._replace(forward=lambda q, k, v, keys: xla.SPARSE.forward(q, k, v, change(keys)))


def racing():
    """Each run is off by another amount, too small to count as wrong."""
    runs = iter(range(1000))

    def forward(*arguments):
        out, logsumexp = xla.SPARSE.forward(*arguments)
        nudged = jax.pure_callback(lambda x: x * np.float32(1 + 1e-6 * next(runs)), jax.typeof(out), out)
        return nudged, logsumexp

    return xla.SPARSE._replace(forward=forward)


def raising(*_):
    raise RuntimeError("out of shared memory\nand a long dump")


def nan_gradient(*arguments):
    dq, dk, dv = xla.SPARSE.backward(*arguments)
    return dq, dk, dv.at[0, 0, 0, 0].set(np.nan)


def wait_to_be_stopped():
    Path("started").touch()
    time.sleep(60)


KERNELS = {
    "right": lambda: xla.SPARSE,
    "slow": lambda: slow(0.25),
    "drops-a-tile": lambda: wrong(lambda keys: keys._replace(kept=keys.kept - 1)),
    "ignores-kept": lambda: wrong(lambda keys: keys._replace(kept=keys.kept * 0 + keys.indices.shape[-1])),
    "ignores-sizes": lambda: wrong(lambda keys: keys._replace(key_sizes=keys.key_sizes * 0 + 64)),
    "nan-gradient": lambda: xla.SPARSE._replace(backward=nan_gradient),
    "racing": racing,
    "raising": lambda: xla.SPARSE._replace(forward=raising),
    "aborting": lambda: with_side_effect(os.abort),
    "hanging": lambda: slow(60),
    "waiting": lambda: xla.SPARSE if Path("started").exists() else with_side_effect(wait_to_be_stopped),
    "wrong-on-follower": lambda: KERNELS["drops-a-tile" if jax.process_index() else "right"](),
    "slow-on-follower": lambda: KERNELS["slow" if jax.process_index() else "right"](),
    "slow-on-leader": lambda: KERNELS["right" if jax.process_index() else "slow"](),
}


def backends(*names, reference=lambda: slow(0.1)):
    """The XLA path is slowed down, as it is on an accelerator."""
    return [*(Backend(name, KERNELS[name], "cpu") for name in names), Backend("xla", reference)]


def attend(backend="auto", devices=2):
    """Inside `jit` and `shard_map`, as a model does."""
    pattern = sparse_pattern(GRID, (4, 4, 4), 0.25, backend=backend)
    arrays = np.random.default_rng(0).normal(size=(3, devices, pattern.tokens, 1, 16)).astype(np.float32)
    with jax.set_mesh(make_mesh(data=devices)):
        return jax.block_until_ready(jax.jit(lambda: self_attention(pattern, *arrays))())


if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).parents[1] / "hosts/pod_host.py"))["renumber"]()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
    cluster.start()
    BACKENDS["sparse"] = backends(*sys.argv[1:])
    if "hanging" in sys.argv:
        crashes.TIME_LIMIT = int(os.environ["TIME_LIMIT"])
    attend(devices=jax.device_count())
    print("Chose", *chosen_kernels().values())
