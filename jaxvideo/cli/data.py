"""Inspect a dataset, or repack it for the fastest reading."""

import argparse
from typing import Any

import jaxvideo
from jaxvideo.cli.options import MODEL_HELP

_NEXT_STEPS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    inspect = actions.add_parser("inspect", help="read every row and say what is there", allow_abbrev=False)
    inspect.add_argument("path", metavar="PATH", help="as in training.data.data_path")
    inspect.add_argument("--model", help=f"check the rows against it and decode a few: {MODEL_HELP}")
    inspect.add_argument("--sheet", default="contact-sheet.png", metavar="FILE", help="default: %(default)s")
    inspect.add_argument("--overwrite", action="store_true", help="replace a picture that jaxvideo did not write")
    inspect.add_argument("--run", metavar="RUN", help="list the ids that this run will read next")
    inspect.add_argument("--step", type=int, metavar="N", help="the run's checkpoint; default: the newest")
    repack = actions.add_parser("repack", help="copy a dataset with one row in each group", allow_abbrev=False)
    repack.add_argument("path", metavar="PATH", help="parquet files, or FastVideo's .precomputed folder")
    repack.add_argument("--model", help="for a .precomputed folder: the model that made it")
    repack.add_argument("--output", required=True, metavar="DIR")


def run(arguments: argparse.Namespace) -> int:
    """The exit status is 1 if the dataset has problems."""
    if arguments.action == "repack" and arguments.model:
        from jaxvideo.preprocessing.precomputed import repack_precomputed

        print(repack_precomputed(arguments.model, arguments.path, arguments.output))
        return 0
    if arguments.action == "repack":
        print(f"{arguments.output} holds {jaxvideo.data.repack(arguments.path, arguments.output)} rows.")
        return 0
    from jaxvideo.preprocessing.inspection import inspect
    from jaxvideo.train.config_file import parse_value

    path = parse_value("training.data.data_path", arguments.path)
    path = path if isinstance(path, dict | list) else arguments.path
    upcoming = _next_steps(path, arguments.run, arguments.step) if arguments.run else []
    found = inspect(path, arguments.model, arguments.sheet, arguments.overwrite)
    print(found, *upcoming, sep="\n")
    return 1 if found.problems else 0


def _next_steps(data: Any, folder: str, step: int | None) -> list[str]:
    from jaxvideo.models.families import open_family
    from jaxvideo.runs.checkpoints import Checkpoint
    from jaxvideo.runs.opening import base_model
    from jaxvideo.storage import local, locate
    from jaxvideo.train.batches import open_loader

    checkpoint = Checkpoint.at(locate(folder), step)
    config = jaxvideo.load_config(checkpoint.facts.config or local(checkpoint.run.config_file))
    loader = open_loader(config, config.method, open_family(base_model(checkpoint)), data)
    if not loader.continues(checkpoint.facts.data_fingerprint):
        raise jaxvideo.InputError(f"{data} is not the data that {checkpoint.path} was trained on, or it has changed.")
    done = checkpoint.facts.step
    return [f"Step {number + 1:<5} {loader.ids(number)}" for number in range(done, done + _NEXT_STEPS)]
