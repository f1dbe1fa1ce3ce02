"""Removing old checkpoints and exports, so that a kill leaves none half there and only the run's own are touched.

A checkpoint is complete while it has orbax's commit marker. A note beside it says that the run itself is writing or
removing it, since a bucket cannot do either in one step.
"""

import logging

from jaxvideo.errors import InputError
from jaxvideo.runs.folder import COMMIT_MARKER, numbered_entries
from jaxvideo.storage import UNFINISHED, AnyPath, remove_tree, storage_of, write_atomically

logger = logging.getLogger(__name__)


def announce(checkpoint: AnyPath) -> None:
    """Call before writing it."""
    write_atomically(checkpoint.parent / f"{checkpoint.name}{UNFINISHED}", b"")


def retire(checkpoint: AnyPath, newest: AnyPath) -> None:
    """The next `remove_leftovers` finishes the job."""
    if (checkpoint / COMMIT_MARKER).is_file() and not _holds_other_files(checkpoint, newest):
        announce(checkpoint)
        (checkpoint / COMMIT_MARKER).unlink()


def remove_export(folder: AnyPath, newest: AnyPath) -> None:
    if not _holds_other_files(folder, newest):
        storage_of(folder).remove_staged(folder)


def remove_leftovers(folder: AnyPath) -> None:
    for leftover in folder.glob("[0-9]*.orbax-checkpoint-tmp*"):
        remove_tree(leftover)
    for note in folder.glob(f"[0-9]*{UNFINISHED}"):
        if not (folder / note.stem / COMMIT_MARKER).is_file():
            remove_tree(folder / note.stem)
        note.unlink()


def refuse_foreign(folder: AnyPath, complete: list[int]) -> None:
    """Orbax would clear a folder without the marker when the run reached its step."""
    for step in sorted(set(numbered_entries(folder)) - set(complete)):
        if not (folder / f"{step}{UNFINISHED}").is_file():
            raise InputError(
                f"{folder / str(step)} has no {COMMIT_MARKER}, and this run did not leave it so. "
                "If it is being copied, wait for that. Otherwise move it away."
            )


def _holds_other_files(folder: AnyPath, newest: AnyPath) -> bool:
    """Whether someone has added to an old folder, going by the one of its kind that was just written."""
    if others := {entry.name for entry in folder.glob("[!.]*")} - {entry.name for entry in newest.glob("*")}:
        logger.warning("%s stays, since it holds %s, which the run did not write.", folder, min(others))
    return bool(others)
