"""Compile the attention kernels and whole training steps for five generations of GPU, with none at hand.

Fails on a register spill, a serialized matmul, a kernel that runs twice, wasted memory, a step over its budget or a
wrong estimate. Run it with `make compile-gpu`.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxvideo import attention
from jaxvideo.attention.backends import BACKENDS
from jaxvideo.sharding import TOKENS, make_mesh
from scripts.gpus import CUDNN, GPUS, HOPPER, TRITON, absent_devices, compile_and_check, prepare
from scripts.training_memory import check_steps

_TILES = (4, 4, 4), (2, 8, 8), (4, 8, 8)
# XLA reads these as it loads. They make it print what ptxas says of the Triton kernels.
_LOGGING = {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "subprocess_compilation=2"}


class Case(NamedTuple):
    title: str
    pattern: attention.Pattern
    heads: int
    head_size: int = 128
    devices: int = 1


def attention_cases(gpu: str) -> Iterator[Case]:
    for name in (backend.name for backend in BACKENDS["sparse"] if backend.platform == "gpu"):
        if gpu != "h100" and name != "triton":
            continue
        for tile in _TILES:
            pattern = attention.sparse_pattern((21, 30, 52), tile, 0.8, backend=name)
            yield Case(f"{name}, 1.3B at 480p, tiles of {tile}", pattern, 12)
        if name in ("hopper", "triton"):
            pattern = attention.sparse_pattern((21, 45, 80), _TILES[0], 0.9, backend=name)
            yield Case(f"{name}, 14B at 720p on 8", pattern, 40, devices=8)
            yield from (
                Case(f"{name}, heads of {size}", pattern, 8, size) for size in (64, 32)[: 1 + (name == "triton")]
            )
    yield Case("cudnn, 1.3B at 480p", attention.dense_pattern((21, 30, 52)), 12)
    yield Case("cudnn, odd token count on 8", attention.dense_pattern((21, 29, 51)), 12, devices=8)


def check_attention(gpu: str, case: Case) -> list[str]:
    """Self- and cross-attention, forward and backward, with the tokens split over the devices."""
    title, pattern, heads, head_size, devices = case
    mesh = make_mesh(sequence=devices, devices=absent_devices(gpu, devices))

    def bfloat16(length: int, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((1, length, heads, head_size), jnp.bfloat16, sharding=NamedSharding(mesh, spec))

    def loss(inputs: Sequence[jax.Array], text: jax.Array) -> jax.Array:
        mixed = attention.self_attention(pattern, *inputs)
        return attention.cross_attention(mixed, text, text, last_key_repeats=385).sum(dtype=jnp.float32)

    tokens = bfloat16(pattern.tokens + -pattern.tokens % devices, TOKENS)
    arguments = [tokens] * (4 if pattern.is_sparse else 3), bfloat16(128, PartitionSpec())
    expected = (TRITON if pattern.backend == "triton" else HOPPER) if pattern.is_sparse else CUDNN
    with jax.set_mesh(mesh):
        return compile_and_check(f"{gpu}, {title}", jax.jit(jax.grad(loss, (0, 1))), *arguments, expect=expected)[1]


def main() -> int | str:
    parser = argparse.ArgumentParser(prog="python -m scripts.compile_gpu", description=__doc__)
    parser.add_argument("words", nargs="*", metavar="WORD", help="only the checks whose titles hold one of these")
    parser.add_argument("--gpu", choices=GPUS, help="default: each in turn")
    arguments = parser.parse_args()

    def is_chosen(title: str) -> bool:
        return any(word in title for word in arguments.words or [""])

    if not (arguments.gpu and _LOGGING.items() <= os.environ.items()):
        # A process for each GPU, since Mosaic GPU keeps the first target that it sees.
        command = [sys.executable, "-m", "scripts.compile_gpu", *arguments.words, "--gpu"]
        gpus = [arguments.gpu] if arguments.gpu else GPUS
        failed = [gpu for gpu in gpus if subprocess.call([*command, gpu], env=os.environ | _LOGGING)]
        return f"Failed for: {', '.join(failed)}" if failed else 0
    prepare()
    cases = [case for case in attention_cases(arguments.gpu) if is_chosen(case.title)]
    faults = [fault for case in cases for fault in check_attention(arguments.gpu, case)]
    return "\n".join(faults + check_steps(arguments.gpu, is_chosen)) or 0


if __name__ == "__main__":
    sys.exit(main())
