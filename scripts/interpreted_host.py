"""`jaxvideo` on a CPU host that is numbered as a pod's, with the Pallas sparse kernels in their interpreters."""

import dataclasses
import functools
import multiprocessing
import os
import runpy
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax

import jaxvideo.cli
from jaxvideo.attention import crashes
from jaxvideo.attention.backends import BACKENDS
from jaxvideo.attention.kernels import Kernel, xla


def triton_kernel() -> Kernel:
    from jaxvideo.attention.kernels import triton

    return triton.sparse_kernel(interpret=True)


def tpu_kernel() -> Kernel:
    from jaxvideo.attention.kernels.tpu import sparse

    return sparse.sparse_kernel(sparse.Memory(vmem=2**26, smem=2**20), interpret=True)


def hopper_kernel() -> Kernel:
    """Its interpreter runs under neither `shard_map` nor `jax.checkpoint`, so it gets a process of its own."""

    def called_out(name: str, *arguments: Any) -> Any:
        def run(*arrays: Any) -> Any:
            return _interpreter().submit(_interpret_hopper, name, *jax.device_get(arrays)).result()

        return jax.pure_callback(run, jax.eval_shape(getattr(xla.SPARSE, name), *arguments), *arguments)

    return Kernel(*(functools.partial(called_out, name) for name in Kernel._fields))


@functools.cache
def _interpreter() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _end_with_parent)


def _end_with_parent() -> None:
    def watch() -> None:
        multiprocessing.parent_process().join()
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


def _interpret_hopper(name: str, *arguments: Any) -> Any:
    return jax.device_get(_hopper_pass(name)(*arguments))


@functools.cache
def _hopper_pass(name: str) -> Any:
    from jax.experimental.pallas import mosaic_gpu

    from jaxvideo.attention.kernels import hopper

    return jax.jit(getattr(hopper.sparse_kernel(interpret=mosaic_gpu.InterpretGPUParams()), name))


if __name__ == "__main__":
    loaders = {"hopper": hopper_kernel, "triton": triton_kernel, "tpu": tpu_kernel}
    BACKENDS["sparse"][:-1] = [
        dataclasses.replace(backend, load=loaders[backend.name], platform="cpu", requirements=())
        for backend in BACKENDS["sparse"]
        if backend.name in loaders
    ]
    crashes.TIME_LIMIT *= 10  # an interpreter on a busy machine is slow, not hung
    runpy.run_path(str(Path(__file__).parents[1] / "tests/hosts/pod_host.py"))["renumber"]()
    sys.exit(jaxvideo.cli.main())
