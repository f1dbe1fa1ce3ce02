"""Downloads from the Hugging Face hub. Its client is slow to import, and local models never need it."""

import contextlib
import errno
import glob
import os
from collections.abc import Callable, Generator
from pathlib import Path

from jaxvideo.errors import DiskFullError, InputError, ResourceError
from jaxvideo.storage import check_space


def fetch_configs(repository: str, revision: str | None) -> Path:
    """The snapshot's folder, with its JSON files. The tokenizer's are large, and wait until it is used."""
    from huggingface_hub import snapshot_download

    with _explaining(repository, is_known=False):
        patterns = {"allow_patterns": ["*.json"], "ignore_patterns": ["tokenizer/*"]}
        return Path(snapshot_download(repository, revision=revision, **patterns))


def fetch_small_folder(repository: str, snapshot: Path, folder: str) -> None:
    """For a component without weights. With no network, a copy in the cache serves."""
    from huggingface_hub import snapshot_download

    with _explaining(repository):
        snapshot_download(repository, revision=snapshot.name, allow_patterns=[f"{folder}/*"])


def fetch_folder(repository: str, snapshot: Path, folder: str, is_wanted: Callable[[Path], bool]) -> None:
    """Add a folder's wanted files to the snapshot, if the disk has room for all of them."""
    from huggingface_hub import snapshot_download

    with _explaining(repository):
        offered = snapshot_download(repository, revision=snapshot.name, allow_patterns=[f"{folder}/*"], dry_run=True)
    wanted = [file for file in offered if is_wanted(snapshot / file.filename)]
    size = sum(file.file_size or 0 for file in wanted if file.will_download)
    try:
        check_space(snapshot, size, f"{folder}/ of '{repository}'")
    except DiskFullError as error:
        raise DiskFullError(f"{error} HF_HOME moves the hub's cache.") from None
    if wanted:
        with _explaining(repository):
            names = [glob.escape(file.filename) for file in wanted]
            snapshot_download(repository, revision=snapshot.name, allow_patterns=names)


@contextlib.contextmanager
def _explaining(repository: str, *, is_known: bool = True) -> Generator[None]:
    from huggingface_hub import constants

    try:
        yield
    except Exception as error:  # the client passes on those of its HTTP and Xet libraries, which share no base
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        # Xet's errors come from Rust, with the system's message and no errno.
        if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
            raise DiskFullError(
                f"The disk of {constants.HF_HUB_CACHE} filled up during the download of '{repository}'. "
                "Free some space, or set HF_HOME to a folder on a larger disk."
            ) from error
        if getattr(error, "errno", None) in (errno.EACCES, errno.EROFS):
            raise InputError(
                f"Cannot write '{repository}' into {constants.HF_HUB_CACHE} ({cause}). Set HF_HOME to another folder."
            ) from error
        is_denied = getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404)
        if is_known and not is_denied and not constants.HF_HUB_OFFLINE:
            raise ResourceError(f"The download of '{repository}' failed ({cause}). Run the command again.") from error
        raise InputError(
            f"'{repository}' is not a folder here, and the Hugging Face hub did not serve it ({cause}). "
            "Check the name and the network; a private or gated model needs `hf auth login`."
        ) from error
