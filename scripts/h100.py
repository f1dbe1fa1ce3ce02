"""Compiling for H100s with no GPU. Needs Python 3.12 and `jax[cuda13]==0.11.2`."""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, Any

import jax
from jax.experimental import topologies

from jaxvideo import process

HOPPER, CUDNN = "mosaic_gpu", "__cudnn$fmha"

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  device_memory_size: 85000000000 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  runtime_version: "13.0.0" driver_version: "13.0.0" compile_time_toolkit_version: "13.0.0" dnn_version: "9.23.0"
}
"""


def prepare() -> None:
    """Compile with the flags that training has. A cached program would report no registers."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    process.configure_gpu()


def h100_devices(count: int) -> Sequence[jax.Device]:
    """Devices that programs compile for but cannot run on."""
    return topologies.get_topology_desc("h100", "cuda", target_config=H100, topology=f"1x1x{count}").devices


@contextlib.contextmanager
def compiler_output() -> Iterator[IO[str]]:
    """Divert standard output, where Mosaic GPU's native code prints what each kernel uses."""
    os.environ.update(MOSAIC_GPU_DUMP_PTXAS="1", MOSAIC_GPU_DUMP_RESOURCES="1")
    sys.stdout.flush()
    original = os.dup(1)
    with tempfile.TemporaryFile("w+") as log:
        os.dup2(log.fileno(), 1)
        try:
            yield log
        finally:
            sys.stdout.flush()
            os.dup2(original, 1)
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
    kernels = re.findall(
        r"properties for _?(\w+)_mosaic_gpu_kernel.*?(\d+) bytes spill stores.*?Used (\d+) reg", text, re.S
    )
    for name, spilled, registers in dict.fromkeys(kernels):
        print(f"  {name}: {registers} registers, {spilled} bytes spilled")
        if int(spilled):
            faults.append(f"{name} spills {spilled} bytes")
    if shared_bytes:
        print(f"  shared memory in KiB, in order of lowering: {', '.join(str(int(n) // 1024) for n in shared_bytes)}")
    if expect == HOPPER and not kernels:
        faults.append("the assembler reported no kernel, so spills are unchecked")
    faults += [line.strip() for line in text.splitlines() if "serialized" in line]
    return compiled, [f"{title}: {fault}" for fault in faults]


def peak_bytes(compiled: Any) -> int:
    """Of each device's arguments, temporaries and outputs, counting a donated buffer once."""
    used = compiled.memory_analysis()
    return used.argument_size_in_bytes + used.temp_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
