"""The command line. Commands import what they need when they run, so that `--help` is instant."""

import argparse
import io
import logging
import sys
from collections.abc import Sequence

from jaxvideo.cli import data, demo, doctor, export, generate, plan, preprocess, train
from jaxvideo.errors import DivergenceError, InputError, ResourceError

_COMMANDS = {
    command.__name__.rpartition(".")[2]: command
    for command in (demo, preprocess, data, plan, train, generate, export, doctor)
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The exit status is 2 for a mistake in its input, and 1 for any other failure."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path need not be in the terminal's encoding
    _log_to_terminal()
    try:
        return execute(argv)
    except (InputError, ResourceError, DivergenceError) as error:
        print(f"jaxvideo: error: {error}", file=sys.stderr)
        status = 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        status = 130
    if cluster := sys.modules.get("jaxvideo.cluster"):  # importing it only now would start JAX for nothing
        cluster.abandon(status)
    return status


def execute(argv: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(prog="jaxvideo", description="Finetune and sample video diffusion transformers.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        about = command.__doc__
        command.add_arguments(commands.add_parser(name, help=about, description=about, allow_abbrev=False))
    arguments, extra = parser.parse_known_args(argv)
    if extra and arguments.command not in ("plan", "train"):
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    arguments.overrides = extra
    from jaxvideo.storage import reporting_full_disk

    with reporting_full_disk(f"a file of `jaxvideo {arguments.command}`"):  # libraries write caches and logs too
        return _COMMANDS[arguments.command].run(arguments) or 0


def _log_to_terminal() -> None:
    logger = logging.getLogger("jaxvideo")
    logger.setLevel(logging.INFO)
    logger.handlers = [logging.StreamHandler()]
    logger.propagate = False  # libraries add handlers to the root logger, which would print each line twice
