"""Removing old checkpoints and exports, so that a kill leaves none half there and only the run's own are touched.

A checkpoint is complete while it has orbax's commit marker. A note beside it says that the run itself is writing or
removing it, since a bucket cannot do either in one step.
"""

import hashlib
import logging
import os
from collections.abc import Collection

from jaxvideo.errors import InputError, ResourceError
from jaxvideo.runs.folder import COMMIT_MARKER, RunFolder, numbered_entries
from jaxvideo.storage import UNFINISHED, AnyPath, remove_tree, storage_of, write_atomically

logger = logging.getLogger(__name__)

_USED_BY = "used-by-"


def protect(folder: AnyPath, user: RunFolder) -> None:
    """Leave a note in another run's checkpoint or export, so that its retention keeps what `user` stands on."""
    name = f"{_USED_BY}{hashlib.sha256(os.fsencode(user.path)).hexdigest()[:8]}.txt"
    text = f"The run {user.path} needs these weights. Delete this file to let them be removed.\n"
    try:
        if not (folder / name).is_file():
            write_atomically(folder / name, text)
    except (InputError, ResourceError) as error:
        logger.warning("This run needs %s, and cannot mark it as in use. Keep it, or copy it. %s", folder, error)


def announce(checkpoint: AnyPath) -> None:
    """Call before writing it."""
    (checkpoint.parent / f"{checkpoint.name}{UNFINISHED}").write_bytes(b"")  # empty, so training need not await a sync


def retire(checkpoint: AnyPath, newest: AnyPath) -> None:
    """The next `remove_leftovers` finishes the job."""
    ours = [entry.name for entry in newest.glob("*")]
    if (checkpoint / COMMIT_MARKER).is_file() and not _holds_other_files(checkpoint, ours):
        announce(checkpoint)
        (checkpoint / COMMIT_MARKER).unlink()


def remove_export(folder: AnyPath, ours: Collection[str]) -> None:
    """`ours` are the names that an export of this run holds."""
    if not _holds_other_files(folder, ours):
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


def _holds_other_files(folder: AnyPath, ours: Collection[str]) -> bool:
    others = {entry.name for entry in folder.glob("[!.]*") if entry.name not in ours or entry.name.startswith(_USED_BY)}
    if notes := [name for name in others if name.startswith(_USED_BY)]:
        logger.info("%s stays, since another run stands on it. %s names that run.", folder, min(notes))
    elif others:
        logger.warning("%s stays, since it holds %s, which the run did not write.", folder, min(others))
    return bool(others)
