"""Compiling for NVIDIA GPUs with none at hand. Needs Python 3.12 and `jax[cuda13]==0.11.2`."""

import contextlib
import importlib.metadata
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import jax
from jax.experimental import topologies

from jaxvideo import process
from jaxvideo.hardware import CHIPS

HOPPER, TRITON, CUDNN = "mosaic_gpu", "__gpu$xla.gpu.triton", "__cudnn$fmha"
"""The custom calls that each backend leaves in a program."""


class Gpu(NamedTuple):
    multiprocessors: int
    shared_kib: int
    """That one block may use."""


# By their names in `CHIPS`: sm_80, 89, 90, 100 and 120.
GPUS = {
    "a100": Gpu(108, 163),
    "l4": Gpu(58, 99),
    "h100": Gpu(132, 227),
    "b200": Gpu(148, 227),
    "rtxpro6000": Gpu(188, 99),
}

_DESCRIPTION = """
platform_name: "CUDA"
device_description_str: "{kind}"
dnn_version_info {{ major: 9 minor: 10 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {features} }}
  core_count: {cores} fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {shared} shared_memory_per_core: {all_shared}
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  device_memory_size: 85000000000 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  runtime_version: "13.0.0" driver_version: "13.0.0" compile_time_toolkit_version: "13.0.0" dnn_version: "9.23.0"
}}
"""
# Three warpgroups start with this many registers each. With any other number, trading them for 240, 240 and 24 hangs.
_PAIRED_REGISTERS = 168


def prepare() -> None:
    """Compile with the flags that training has, and the ptxas that pip installs. Call it before using JAX."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # a cached program would report no registers
    process.configure_gpu()
    cuda = Path(str(importlib.metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13")))
    os.environ["XLA_FLAGS"] += f" --xla_gpu_cuda_data_dir={cuda}"
    os.environ.update(CUDA_ROOT=str(cuda), PATH=f"{cuda / 'bin'}{os.pathsep}{os.environ['PATH']}")
    os.environ.update(MOSAIC_GPU_DUMP_PTX="1", MOSAIC_GPU_DUMP_PTXAS="1", MOSAIC_GPU_DUMP_RESOURCES="1")


def absent_devices(name: str, count: int) -> Sequence[jax.Device]:
    """Devices that programs compile for but cannot run on. All have an H100's memory."""
    chip, gpu = CHIPS[name], GPUS[name]
    major, minor = divmod(round(10 * chip.compute_capability), 10)
    description = _DESCRIPTION.format(
        kind=chip.kind,
        major=major,
        minor=minor,
        features="ACCELERATED_FEATURES" if major >= 9 else "NONE",
        cores=gpu.multiprocessors,
        shared=gpu.shared_kib * 1024,
        all_shared=(gpu.shared_kib + 1) * 1024,
    )
    return topologies.get_topology_desc(name, "cuda", target_config=description, topology=f"1x1x{count}").devices


@contextlib.contextmanager
def compiler_output() -> Iterator[IO[str]]:
    """Divert both standard streams, where the compilers' native code prints what each kernel uses."""
    sys.stdout.flush()
    originals = {stream: os.dup(stream) for stream in (1, 2)}
    with tempfile.TemporaryFile("a+") as log:
        for stream in originals:
            os.dup2(log.fileno(), stream)
        try:
            yield log
        finally:
            sys.stdout.flush()
            for stream, original in originals.items():
                os.dup2(original, stream)
                os.close(original)


def compile_and_check(title: str, function: Any, *arguments: Any, expect: str) -> tuple[Any, list[str]]:
    """Compile the jitted `function` on the current mesh, print what it uses, and return it with its faults.

    `expect` names a custom call that the program must hold, so that a fall back to XLA cannot pass.
    """
    with compiler_output() as log:
        compiled = function.lower(*arguments).compile()
        sys.stdout.flush()
        log.seek(0)
        text = log.read()
    print(f"{title}: {compiled.memory_analysis().temp_size_in_bytes / 2**30:.2f} GiB of temporaries per device")

    faults = [] if expect in compiled.as_text() else [f"there is no {expect} call"]
    shared_bytes = re.findall(r"smem_scratch_bytes=(\d+)", text)
    kernels = re.findall(r"properties for _?(\w*sparse_\w+).*?(\d+) bytes spill stores.*?Used (\d+) reg", text, re.S)
    paired = {entry.partition("(")[0].strip("_") for entry in text.split(".entry ")[1:] if "setmaxnreg." in entry}
    for name, spilled, registers in dict.fromkeys(kernels):
        label = name.removesuffix("_mosaic_gpu_kernel") + ", paired" * (name in paired)
        print(f"  {label}: {registers} registers, {spilled} bytes spilled")
        if int(spilled):
            faults.append(f"{name} spills {spilled} bytes")
        if name in paired and int(registers) != _PAIRED_REGISTERS:
            faults.append(f"{name} starts with {registers} registers, and would hang")
    if shared_bytes:
        print(f"  shared memory in KiB, in order of lowering: {', '.join(str(int(n) // 1024) for n in shared_bytes)}")
    if expect != CUDNN and not kernels:
        faults.append("the assembler reported no kernel, so spills are unchecked")
    faults += [line.strip() for line in text.splitlines() if "serialized" in line and "wgmma" in line]
    return compiled, [f"{title}: {fault}" for fault in faults]


def peak_bytes(compiled: Any) -> int:
    """Of each device's arguments, temporaries and outputs, counting a donated buffer once."""
    used = compiled.memory_analysis()
    return used.argument_size_in_bytes + used.temp_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
