"""How long a save holds up training, with checksums and read-back and with orbax alone.

python -m scripts.time_saves [--mib 512] [--folder DIR]
"""

import argparse
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import jax
from orbax.checkpoint import v1 as ocp

from jaxvideo.runs.checkpoint_writer import CheckpointWriter
from jaxvideo.runs.checkpoints import Facts
from jaxvideo.runs.folder import RunFolder

PARTS, TENSORS, ROUNDS = ("weights", "adam_mean", "adam_variance", "ema"), 32, 21


def fresh_state(mib: int, seed: int) -> dict:
    """New arrays each time, since JAX keeps an array's copy on the host."""
    keys = iter(jax.random.split(jax.random.key(seed), len(PARTS) * TENSORS))
    shape = (mib * 2**18 // (len(PARTS) * TENSORS * 1024), 1024)
    parts = {part: {f"t{n}": jax.random.normal(next(keys), shape) for n in range(TENSORS)} for part in PARTS}
    return jax.block_until_ready({"student": parts})


def with_orbax_alone(folder: Path, state: dict) -> tuple[float, float]:
    """Seconds until training can go on, and until all is done."""
    began = time.perf_counter()
    written = ocp.save_async(folder / "1", state)
    held = time.perf_counter() - began
    written.result()
    return held, time.perf_counter() - began


def with_checksums(folder: Path, state: dict) -> tuple[float, float]:
    with (run := RunFolder(folder)).claimed():
        writer, began = CheckpointWriter(run, 1), time.perf_counter()
        writer.save(state, Facts(1, False, "", None, 0, "", False, {}))
        held = time.perf_counter() - began
        writer.close()
        return held, time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=512)
    parser.add_argument("--folder", help="on the disk to time; by default the temporary folder")
    arguments = parser.parse_args()
    seconds = {with_orbax_alone: [], with_checksums: []}
    for number in range(ROUNDS + 1):
        for save in list(seconds)[:: 1 if number % 2 else -1]:
            folder = Path(tempfile.mkdtemp(dir=arguments.folder)).resolve()
            seconds[save].append(save(folder, fresh_state(arguments.mib, number)))
            shutil.rmtree(folder)
    for save, (_warm_up, *times) in seconds.items():
        held, total = zip(*times, strict=True)
        print(
            f"{save.__name__:17} holds up training {1000 * statistics.median(held):.0f} ms "
            f"({1000 * min(held):.0f} to {1000 * max(held):.0f}), and is done after {statistics.median(total):.2f} s"
        )


if __name__ == "__main__":
    main()
