"""What was learnt from a dataset's files, kept in the user's cache folder: a dataset is never written in."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tqdm.auto import tqdm

from jaxvideo.errors import InputError
from jaxvideo.process import cache_root
from jaxvideo.storage import AnyPath, Stamp, write_atomically

_VERSION = 5
_WORTH_KEEPING_FILES, _WORTH_KEEPING_BYTES = 32, 2**26


def learn_once(root: AnyPath, topic: str, files: Mapping[str, Stamp], learn: Callable[[str], Any]) -> dict[str, Any]:
    """`learn(name)` for each file of `root`, or its earlier answer on this topic if the file's stamp is the same.

    An answer must be JSON, and None is not kept.
    """
    name = hashlib.sha256(os.fsencode(root.resolve())).hexdigest()[:32]
    cache = cache_root() / f"datasets-{_VERSION}" / f"{name}-{topic}.json"
    try:
        earlier = json.loads(cache.read_bytes())
    except (OSError, ValueError):
        earlier = {}

    known = {name: earlier[name] for name in files if name in earlier and tuple(earlier[name][0]) == files[name]}
    new = [name for name in files if name not in known]
    with ThreadPoolExecutor(16) as pool:
        answers = tqdm(pool.map(learn, new), "Indexing", len(new), delay=2, disable=None)
        known |= {name: [files[name], answer] for name, answer in zip(new, answers, strict=True) if answer is not None}

    size = sum(stamp.size for stamp in files.values())
    if new and (len(files) >= _WORTH_KEEPING_FILES or size >= _WORTH_KEEPING_BYTES):
        with contextlib.suppress(InputError, OSError):  # a read-only home only slows us
            write_atomically(cache, json.dumps(known, separators=(",", ":")))
    return {name: known[name][1] for name in files if name in known}
