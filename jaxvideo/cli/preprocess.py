"""Encode clips and captions, or prompts, into a training dataset."""

import argparse

import jaxvideo
from jaxvideo.cli.options import MODEL_HELP, add_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help=MODEL_HELP)
    parser.add_argument(
        "--input",
        required=True,
        metavar="PATH",
        help="a folder of clips, a manifest, a tensorflow-datasets folder or a prompt file",
    )
    parser.add_argument("--output", required=True, metavar="DIR", help="or, for validation prompts, a .parquet file")
    add_size(parser)
    parser.add_argument("--fps", type=float, help="default: the model's own")
    parser.add_argument("--windows", type=int, default=1, metavar="N", help="cut a long clip into up to N rows")
    parser.add_argument("--dry-run", action="store_true", help="check the options and list the input; write nothing")


def run(arguments: argparse.Namespace) -> None:
    from jaxvideo import cluster

    names = ("model", "input", "output", "height", "width", "num_frames", "fps", "windows", "dry_run")
    summary = jaxvideo.preprocess(**{name: getattr(arguments, name) for name in names})
    if cluster.is_leader():
        print(f"{summary.rows} inputs to encode." if arguments.dry_run else summary)
        if arguments.dry_run:
            print(*summary.skipped.values(), sep="\n")
