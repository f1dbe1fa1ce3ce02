"""`jaxvideo` on a CPU host that is numbered and wired as the hosts of a TPU pod are.

A pod's runtime numbers its hosts by their place in the torus, so `jax.process_index()` is not the process id that a
host joined with. Its mesh follows the torus too, so a host's devices are not neighbours in it.
"""

import sys

import jax
import numpy as np
from jax._src import distributed

import jaxvideo.cli
import jaxvideo.sharding


def renumber():
    """Call before the hosts join. The host that joins last then has `jax.process_index() == 0`, and so leads."""
    join, arrange = jax.distributed.initialize, jaxvideo.sharding.arrange_devices

    def join_renumbered(*arguments, **options):
        join(*arguments, **options)
        state = distributed.global_state
        joined_as, state.process_id = state.process_id, (state.process_id + 1) % state.num_processes
        try:
            jax.devices()  # the backend takes its index as it starts
        finally:
            state.process_id = joined_as

    def arrange_as_torus(shape, devices):
        in_line = arrange(shape, devices).ravel()
        return in_line[_ring(len(in_line), along_first_axis=shape[0] == len(in_line) > 2)].reshape(shape)

    jax.distributed.initialize, jaxvideo.sharding.arrange_devices = join_renumbered, arrange_as_torus


def _ring(count, *, along_first_axis):
    """A walk around a grid of two rows. Across several mesh axes it starts with a column, which spans two hosts."""
    out, back = np.array_split(np.arange(count), 2)
    if along_first_axis:
        return np.concatenate([out, back[::-1]])
    return np.concatenate([out[:1], back, out[:0:-1]]) if count > 2 else np.arange(count)[::-1]


if __name__ == "__main__":
    renumber()
    sys.exit(jaxvideo.cli.main())
