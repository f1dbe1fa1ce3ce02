"""Check the versions, the devices, the attention kernels and, optionally, a model's weights."""

import argparse
import itertools

import jaxvideo
from jaxvideo.cli.options import MODEL_HELP

_VERDICTS = {True: "ok", False: "FAILED", None: "-"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help=MODEL_HELP)
    parser.add_argument("--benchmark", action="store_true", help="also time the kernels, as a table for a bug report")


def run(arguments: argparse.Namespace) -> int:
    from jaxvideo.doctor import FAILED, check_installation, check_model, kernel_report

    of_model = check_model(jaxvideo.Pipeline.from_pretrained(arguments.model)) if arguments.model else ()
    failed = False
    for finding in itertools.chain(check_installation(), of_model):
        print(f"{_VERDICTS[finding.ok]:7}{finding.text}", flush=True)
        failed |= finding.ok is False
    if arguments.benchmark:
        table = "\n".join(kernel_report())  # whole, so that no line of the log falls inside it
        print(f"\n{table}")
        failed |= FAILED in table
    return int(failed)
