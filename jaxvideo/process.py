"""Settings for the whole process, which must be in place before JAX starts a backend. The user's own always win."""

import logging
import os
from pathlib import Path

logger = logging.getLogger(__name__)

# JAX would take 75% of a GPU. What is left here is for the CUDA context, cuDNN and NCCL.
_GPU_MEMORY_FRACTION = "0.92"
_FRACTION_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")  # JAX refuses to see both

# XLA aborts on a flag that it does not know, so the tests start it with these. TPUs get none:
# JAX sets those that libtpu needs, and the rest are tuning that changes with each release.
_XLA_FLAGS = {
    # Lets collectives, such as the gathering of a layer's weights, run while the GPU computes.
    "xla_gpu_enable_latency_hiding_scheduler": "true",
    # Tensor cores need channels last, and XLA would give the VAEs' 3-D convolutions channels first.
    "xla_gpu_force_conv_nhwc": "true",
    # XLA assumes 80% of a GPU, and runs whole kernels again to stay within it. We take 115% of that.
    "xla_gpu_memory_limit_slop_factor": "115",
}

_NVIDIA_FILES = (Path("/dev/nvidiactl"), Path("/usr/lib/wsl/lib/libcuda.so"))  # the driver, on Linux and on WSL
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_TPU_PCI_IDS = ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")  # v2 to 7x
_CACHE_BYTES = 2 * 2**30


def configure() -> None:
    """On a machine with a GPU, set its memory share and XLA's flags. Calling it again changes nothing."""
    if has_nvidia_gpu():
        configure_gpu()


def configure_gpu() -> None:
    if not any(name in os.environ for name in _FRACTION_VARIABLES):
        os.environ[_FRACTION_VARIABLES[0]] = _GPU_MEMORY_FRACTION
    given = os.environ.get("XLA_FLAGS", "").strip()
    if not given or given.startswith("--"):  # anything else names a file of flags
        ours = [f"--{name}={value}" for name, value in _XLA_FLAGS.items() if name not in given]
        os.environ["XLA_FLAGS"] = " ".join([*ours, given]).strip()


def gpu_memory_fraction() -> float:
    """The share of each GPU's memory that JAX takes after `configure`."""
    return float(next(filter(None, map(os.environ.get, _FRACTION_VARIABLES)), _GPU_MEMORY_FRACTION))


def has_nvidia_gpu() -> bool:
    """Whether this process may use one, whatever JAX makes of it."""
    is_present = any(file.exists() for file in _NVIDIA_FILES)
    return is_present and os.getenv("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def has_tpu() -> bool:
    """Whether this machine has TPU chips, which are Google's PCI devices with these numbers."""
    return any(
        (device / "vendor").read_text().strip() == "0x1ae0" and (device / "device").read_text().strip() in _TPU_PCI_IDS
        for device in _PCI_DEVICES.glob("*")
    )


def cache_root() -> Path:
    """This user's folder for all that jaxvideo can make again."""
    return Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxvideo")


def keep_compilations() -> None:
    """Turn the compilation cache on. It is for a single host: joined ones that share a warm cache can hang."""
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] is not None or not settings["jax_enable_compilation_cache"]:
        return
    folder = cache_root() / "compiled"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # JAX runs what it finds here, so nobody else may write to it.
        if folder.stat().st_uid != os.getuid():
            raise PermissionError(f"{folder} belongs to another user")
        folder.chmod(0o700)
    except OSError as error:
        logger.warning("Compiled programs will not be kept (%s). Set JAX_COMPILATION_CACHE_DIR to keep them.", error)
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    if settings["jax_compilation_cache_max_size"] == -1:
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
    if settings["jax_persistent_cache_min_compile_time_secs"] == 1:  # a small model has many programs quicker than that
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    compilation_cache.reset_cache()  # JAX looks for a cache only once, and a notebook may have compiled already
