"""Check the attention kernels, then time them, training and sampling beside diffusers and FastVideo."""

import argparse
import importlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.cases import CASES, FIRST, MORE, Case
from benchmarks.sizes import SIZES, Size
from jaxvideo import process

_ROW = "row: "
_SECONDS_FOR_A_CASE = 300  # or half of the time that is left, if that is more


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help=f"default: {', '.join(FIRST)}. More: {', '.join(MORE)}; or all"
    )
    parser.add_argument("--size", choices=SIZES, help="default: 1.3b on an accelerator, small on a CPU")
    parser.add_argument("--minutes", type=float, default=20, help="stop after this long (default: %(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--in-process", action="store_true", help="run the cases here, for a profiler or debugger")
    arguments = parser.parse_args()
    cases = CASES if arguments.cases == ["all"] else arguments.cases or FIRST
    if unknown := set(cases) - CASES.keys():
        parser.error(f"unknown case: {', '.join(unknown)}")
    os.environ.setdefault("JAX_ENABLE_COMPILATION_CACHE", "false")  # so that a first call includes compiling
    process.configure()
    deadline = time.monotonic() + 60 * arguments.minutes
    size = arguments.size or _default_size()

    results: dict[str, list[dict[str, Any]]] = {}
    for case in cases:
        if arguments.in_process:
            for row in _rows(CASES[case], SIZES[size]):
                print(_ROW + json.dumps(row), flush=True)
            continue
        results[case] = _run_apart(case, size, deadline - time.monotonic())
        for row in results[case]:
            print(
                f"{case:26}"
                + ", ".join(f"{k} {v:.4g}" if isinstance(v, float) else f"{k} {v}" for k, v in row.items()),
                flush=True,
            )
        if arguments.json:
            arguments.json.write_text(json.dumps({"size": size} | results, indent=2) + "\n")

    for case, peer in [(ours, peer) for ours in results for peer in CASES[ours].peers if peer in results]:
        pairs = zip(results[case], results[peer], strict=False)
        if ratios := [f"{b['seconds'] / a['seconds']:.2f}x" for a, b in pairs if "seconds" in a and "seconds" in b]:
            print(f"{case} is {' and '.join(ratios)} as fast as {peer}")
    return any("failed" in row or row.get("ok") is False for rows in results.values() for row in rows)


def _rows(case: Case, size: Size) -> Iterable[dict[str, Any]]:
    module, function = case.function.split(".")
    try:
        yield from getattr(importlib.import_module(f"benchmarks.{module}"), function)(size, **case.options)
    except ModuleNotFoundError as error:
        yield {"skipped" if case.may_be_skipped else "failed": str(error)}


def _default_size() -> str:
    """Asks another process, so that this one never holds the accelerator."""
    probe = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    return "small" if subprocess.check_output(probe, text=True).strip() == "cpu" else "1.3b"


def _run_apart(case: str, size: str, seconds_left: float) -> list[dict[str, Any]]:
    """A process for each case: JAX and PyTorch do not share a GPU, and a kernel that hangs loses only its own case."""
    command = [sys.executable, "-m", "benchmarks", case, "--size", size, "--in-process"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:
            output, _ = child.communicate(timeout=max(1, seconds_left / 2, min(seconds_left, _SECONDS_FOR_A_CASE)))
            failure = [{"failed": f"exit status {child.returncode}"}] if child.returncode else []
        except subprocess.TimeoutExpired:
            child.kill()
            output, failure = child.communicate()[0], [{"failed": "out of time; raise --minutes"}]
    return [json.loads(line.removeprefix(_ROW)) for line in output.splitlines() if line.startswith(_ROW)] + failure


if __name__ == "__main__":
    sys.exit(main())
