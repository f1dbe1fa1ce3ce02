"""Comparing the inputs with what is stored, before any model loads."""

import hashlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from typing import Any

from tqdm.auto import tqdm

from jaxvideo import cluster
from jaxvideo.errors import InputError
from jaxvideo.media import ClipInfo, probe_clip
from jaxvideo.preprocessing.inputs import Input
from jaxvideo.preprocessing.store import Record
from jaxvideo.preprocessing.team import Team


@dataclass(frozen=True)
class Job:
    """A clip to encode."""

    input: Input
    info: ClipInfo
    signature: dict[str, Any]


@dataclass
class Survey:
    jobs: list[Job] = field(default_factory=list)
    unchanged: set[str] = field(default_factory=set)
    problems: dict[str, str] = field(default_factory=dict)
    outdated: set[str] = field(default_factory=set)
    """Stored rows whose file has changed, has gone or is unusable. In version 1, only those that a job replaces."""


def survey(inputs: Sequence[Input], stored: Mapping[str, Record], team: Team, legacy: bool) -> Survey:
    """Each host examines its share, and all get the whole result."""
    team.agree([(input.file, input.caption) for input in inputs], "clips or captions")

    def examine(input: Input) -> dict[str, Any]:
        earlier = stored[input.file]["signature"] if input.file in stored else {}
        try:
            signature = _sign(input, earlier)
            if same_source(signature, earlier):
                return {}
            return {"info": asdict(probe_clip(input.media(), legacy=legacy)), "signature": signature}
        except InputError as error:
            return {"problem": str(error)}

    with ThreadPoolExecutor() as pool:
        own, hidden = team.share(inputs), cluster.progress_is_hidden()
        examined = tqdm(pool.map(examine, own), "Checking files", len(own), leave=False, disable=hidden)
        shares = team.gather({input.file: result for input, result in zip(own, examined, strict=True)})
    found, results = Survey(), {file: result for share in shares for file, result in share.items()}
    for input in inputs:
        if not (result := results[input.file]):
            found.unchanged.add(input.file)
        elif "problem" in result:
            found.problems[input.file] = result["problem"]
        else:
            found.jobs.append(Job(input, ClipInfo(**result["info"]), result["signature"]))

    present, redone = {input.file for input in inputs}, {job.input.file for job in found.jobs}
    arriving = {job.signature["contents"] for job in found.jobs}
    for file, record in stored.items():
        is_replaced = file in redone or (file not in present and record["signature"]["contents"] in arriving)
        if is_replaced or (not legacy and file not in found.unchanged):
            found.outdated.add(file)
    return found


def same_source(signature: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    return all(signature[part] == other.get(part) for part in ("contents", "caption"))


def _sign(input: Input, earlier: Mapping[str, Any]) -> dict[str, Any]:
    """Size and time spare most files a second hashing; the hash spares a copied folder a second encoding."""
    try:
        status = input.path.stat()
        if (stamp := [status.st_size, status.st_mtime_ns]) == earlier.get("stamp"):
            contents = earlier["contents"]
        elif input.load:
            contents = hashlib.sha256(input.load().data).hexdigest()
        else:
            with input.path.open("rb") as file:
                contents = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"{input.path} cannot be read: {error.strerror}.") from error
    return {"stamp": stamp, "contents": contents, "caption": hashlib.sha256(input.caption.encode()).hexdigest()}
