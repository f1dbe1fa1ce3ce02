"""Our kernel, step, sampling and VAE benchmarks, with only the packages of a stock GPU image."""

import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.cases import CASES

STOCK = "jax flax optax orbax-checkpoint transformers pyarrow einops jaxtyping psutil safetensors tokenizers tqdm"
NEVER = "platformdirs pydantic ruamel-yaml ftfy av grain zlib-ng gcsfs"
CHILD = """
import sys
from importlib.machinery import PathFinder
absent, find = sys.argv.pop(1).split(), PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in absent else find(name, *rest)
from benchmarks.__main__ import main
main()
"""


def with_requirements(names):
    found, waiting = set(), list(names)
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in found:
            found.add(name)
            needs = map(Requirement, importlib.metadata.requires(name) or ())
            waiting += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return found


def test_each_case_runs_and_names_its_backend():
    allowed = with_requirements(STOCK.split()) - set(NEVER.split()) | {"jaxvideo"}
    owners = importlib.metadata.packages_distributions()
    absent = {module for module in owners if not allowed & set(map(canonicalize_name, owners[module]))}
    assert {"pydantic", "av", "grain", "torch", "ftfy"} <= absent

    # One case of each function: the others differ only in their options.
    ours = list({case.function: name for name, case in reversed(CASES.items()) if not case.may_be_skipped}.values())
    assert {"sparse-kernels", "sparse-step", "sampling", "few-step", "decode", "encode"} <= set(ours)
    command = [sys.executable, "-c", CHILD, " ".join(absent), *ours, "--size", "smoke", "--in-process"]
    output = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2])
    rows = [json.loads(line.removeprefix("row: ")) for line in output.splitlines() if line.startswith("row: ")]
    assert len(rows) > len(ours)
    for row in rows:
        assert "failed" not in row and row.get("ok") is not False, row
        assert "seconds" not in row or row["backend"] == "xla", row
