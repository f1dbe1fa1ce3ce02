"""Say whether a run fits some hardware and what a step costs, with no weights, data or accelerator."""

import argparse
import json

import jaxvideo
from jaxvideo.cli.train import parse_overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", required=True, metavar="FILE|RECIPE")
    parser.add_argument(
        "--hardware", required=True, metavar="NAME", help="such as h100-8, rtx4090-1, v5p-64 or 2xv6e-256"
    )
    parser.add_argument("--memory-gib", type=float, metavar="N", help="each chip's memory, if not that of its name")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.epilog = "Any key can be overridden: --training.data.num_height 480"


def run(arguments: argparse.Namespace) -> None:
    import jax

    from jaxvideo.hardware import Machine
    from jaxvideo.train.plan import plan
    from jaxvideo.train.summary import Summary

    jax.config.update("jax_platforms", "cpu")  # a run may be using this host's accelerators
    config = jaxvideo.load_config(arguments.config, parse_overrides(arguments.overrides))
    summary = Summary(plan(config, Machine.named(arguments.hardware, arguments.memory_gib)))
    print(json.dumps(summary.facts, indent=2) if arguments.json else summary)
