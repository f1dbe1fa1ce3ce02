"""Train, or resume, the run that a YAML file describes."""

import argparse
from typing import Any

import jaxvideo
from jaxvideo.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", required=True, metavar="FILE|RECIPE")
    parser.add_argument("--dry-run", action="store_true", help="check the run and print it; read no weights or data")
    parser.epilog = "Any key can be overridden: --training.vsa.sparsity 0.8"


def run(arguments: argparse.Namespace) -> None:
    from jaxvideo.train.config_file import as_tree, as_yaml
    from jaxvideo.train.dry_run import dry_run

    config = jaxvideo.load_config(arguments.config, parse_overrides(arguments.overrides))
    if arguments.dry_run:
        print(as_yaml(as_tree(dry_run(config))), end="")
    else:
        jaxvideo.fit(config)


def parse_overrides(words: list[str]) -> dict[str, Any]:
    from jaxvideo.train.config_file import parse_value

    overrides, remaining = {}, iter(words)
    for word in remaining:
        key, equals, attached = word.removeprefix("--").partition("=")
        value = attached if equals else next(remaining, None)
        if not word.startswith("--") or value is None or (not equals and value.startswith("--")):
            raise InputError(f"Cannot read '{word}'. Write each override as --a.b.c VALUE or --a.b.c=VALUE.")
        overrides[key] = parse_value(key, value)
    return overrides
