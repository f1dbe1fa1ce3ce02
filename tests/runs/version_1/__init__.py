"""Runs and exports that commit 3eed038 wrote. make.py describes them."""

import json
import tarfile
from pathlib import Path

import jaxvideo


def unpack(folder, *, moved=False):
    """Unless they are to look `moved`, the paths that the runs recorded are changed to where they now lie."""
    with tarfile.open(Path(__file__).with_name("runs.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    recorded = [] if moved else [*folder.glob("*/config.yaml"), *folder.glob("*/checkpoints/*/_CHECKPOINT_METADATA")]
    for file in [*folder.glob("*.json"), *recorded]:
        file.write_text(file.read_text().replace((folder / "root.txt").read_text(), str(folder)))
    return folder


def run_file(folder, name):
    given = json.loads((folder / f"{name}.json").read_text())
    return jaxvideo.load_config(given["tree"], given["overrides"])
