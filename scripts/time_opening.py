"""CPU seconds to open 10,000 files of 64 tiny rows: the first time, and the least of several more.

It times whichever jaxvideo is first on PYTHONPATH: python scripts/time_opening.py FOLDER
"""

import gc
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jaxvideo.data import Loader, open_dataset

_FILES, _ROWS, _REPEATS = 10_000, 64, 9


def write(folder: Path) -> None:
    folder.mkdir()
    random = np.random.default_rng(0)
    for file in range(_FILES):
        columns = {"id": [f"clip_{file * _ROWS + row:07}.mp4" for row in range(_ROWS)], "fps": [16.0] * _ROWS}
        for name, shape in ("vae_latent", (4, 1, 2, 2)), ("text_embedding", (2, 8)):
            columns[f"{name}_bytes"] = [random.standard_normal(shape, np.float32).tobytes() for _ in range(_ROWS)]
            columns |= {f"{name}_shape": [shape] * _ROWS, f"{name}_dtype": ["float32"] * _ROWS}
        pq.write_table(pa.table(columns), folder / f"{file:05}.parquet")


def seconds(folder: Path) -> tuple[float, float]:
    """To open the dataset, and then to make a loader of it."""
    gc.collect()
    start = time.process_time()
    dataset = open_dataset(folder)
    opened = time.process_time()
    Loader(dataset, batch_size=8, seed=0, max_text_length=8)
    return opened - start, time.process_time() - opened


def main() -> None:
    if not (folder := Path(sys.argv[1])).exists():
        write(folder)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        first, *later = (seconds(folder) for _ in range(1 + _REPEATS))
    again, loader = np.min(later, axis=0)
    print(f"first {first[0]:.2f}, again {again:.3f}, loader {loader:.3f}")


if __name__ == "__main__":
    main()
