"""What a run makes from its weights, step by step: validation's videos and exports. Call these on the leader."""

import contextlib
import json

from jaxvideo.errors import InputError
from jaxvideo.runs.export import export_names
from jaxvideo.runs.folder import RunFolder, numbered_entries
from jaxvideo.runs.retention import remove_export
from jaxvideo.storage import UNFINISHED, AnyPath, remove_partial_files, remove_tree, write_atomically

SAMPLES_INDEX = "samples.json"
_VIDEOS = "prompt*-steps*-seed*.mp4"
_OWNER = ".run.json"


def claim_validation_folder(folder: AnyPath, run: RunFolder, *, inherited: bool) -> None:
    """A folder outside the run holds one run's videos, which another's would replace step for step.

    `inherited` says that an earlier start of this run used the folder, perhaps under a release that named no owner.
    """
    file, ours = folder / _OWNER, json.dumps({"id": run.id, "run": str(run.path)})
    if not file.exists() and (inherited or not numbered_entries(folder)):
        with contextlib.suppress(FileExistsError):
            write_atomically(file, ours, exclusive=True)
    owner = {}
    with contextlib.suppress(FileNotFoundError, ValueError):
        owner = dict(json.loads(file.read_bytes()))
    if owner.get("id") != run.id and not (inherited and owner.get("run") == str(run.path)):
        whose = f"the validation of another run, at {owner['run']}" if "run" in owner else "numbered folders already"
        raise InputError(f"{folder} holds {whose}. Set callbacks.validation.output_dir to a new folder.")


def remove_later_steps(run: RunFolder, validation: AnyPath, step: int) -> None:
    """After a kill or a rollback, drop what came from weights that the run no longer has. Step 0 is a new start."""
    for later in (number for number in numbered_entries(validation) if number > step or not step):
        folder = validation / str(later)
        remove_partial_files(folder)
        for file in [*folder.glob(SAMPLES_INDEX), *folder.glob(_VIDEOS)]:
            file.unlink()
        if not any(folder.glob("*")):
            remove_tree(folder)
    for leftover in run.exports.glob(f".?*{UNFINISHED}"):
        remove_tree(leftover)
    for folder in (run.exports / str(number) for number in numbered_entries(run.exports) if number > step):
        remove_export(folder, export_names(folder))


def keep_newest_exports(run: RunFolder, count: int) -> None:
    """0 keeps them all."""
    for step in numbered_entries(run.exports)[:-count]:
        remove_export(folder := run.exports / str(step), export_names(folder))
