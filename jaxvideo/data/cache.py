"""What was learnt from a dataset's files, kept in the user's cache folder: a dataset is never written in."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import platformdirs
from tqdm.auto import tqdm

from jaxvideo.errors import InputError
from jaxvideo.storage import AnyPath, BucketPath
from jaxvideo.storage.files import atomic_file

_VERSION = 2
_WORTH_KEEPING_FILES, _WORTH_KEEPING_BYTES = 32, 2**26


def learn_once(
    root: AnyPath, files: Mapping[str, AnyPath], learn: Callable[[AnyPath], Any], size: int = 0
) -> dict[str, Any]:
    """`learn(path)` for each name, or its earlier answer if size and times, or generation, are the same.

    An answer must be JSON, and None is not kept. `size` counts bytes that `learn` reads outside the files.
    """
    name = hashlib.sha256(os.fsencode(root.resolve())).hexdigest()[:32]
    cache = platformdirs.user_cache_path("jaxvideo") / f"datasets-{_VERSION}" / f"{name}.json"
    try:
        earlier = json.loads(cache.read_bytes())
    except (OSError, ValueError):
        earlier = {}

    with ThreadPoolExecutor(16) as pool:
        listed = root.files() if isinstance(root, BucketPath) else {}  # a request for a thousand files, not for each
        found = pool.map(lambda name: list(listed.get(name) or _stamp(files[name])), files)
        stamps = dict(zip(files, found, strict=True))
        known = {name: earlier[name] for name in files if name in earlier and earlier[name][0] == stamps[name]}
        new = [name for name in files if name not in known]
        answers = tqdm(pool.map(learn, map(files.__getitem__, new)), "Indexing", len(new), delay=2, disable=None)
        known |= {name: [stamps[name], answer] for name, answer in zip(new, answers, strict=True) if answer is not None}

    size += sum(stamp[0] for stamp in stamps.values())
    if new and (len(files) >= _WORTH_KEEPING_FILES or size >= _WORTH_KEEPING_BYTES):
        with contextlib.suppress(InputError, OSError), atomic_file(cache) as scratch:  # a read-only home only slows us
            scratch.write_text(json.dumps(known, separators=(",", ":")))
    return {name: known[name][1] for name in files if name in known}


def _stamp(path: AnyPath) -> Sequence[int]:
    try:
        if isinstance(path, BucketPath):
            return path.stored()
        status = path.stat()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
