"""The `preprocess` command."""

import logging
import os
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from jaxvideo import cluster
from jaxvideo.data import tfds
from jaxvideo.errors import InputError
from jaxvideo.inference.prompts import read_prompts
from jaxvideo.media import check_video_size
from jaxvideo.models.devices import require_accelerator
from jaxvideo.preprocessing.buckets import Buckets
from jaxvideo.preprocessing.decode import decode_windows
from jaxvideo.preprocessing.encode import encode_captions, encode_clips
from jaxvideo.preprocessing.inputs import find_inputs
from jaxvideo.preprocessing.manifests import is_manifest
from jaxvideo.preprocessing.omissions import describe_omissions, overlong_captions
from jaxvideo.preprocessing.prompts import preprocess_prompts, preprocess_validation
from jaxvideo.preprocessing.store import REPORT, Record, Store, is_legacy, open_store
from jaxvideo.preprocessing.summary import Summary
from jaxvideo.preprocessing.survey import Survey, same_source, survey
from jaxvideo.preprocessing.tfds_clips import find_records
from jaxvideo.runs import open_model
from jaxvideo.storage import AnyPath, locate, on_disk

MAX_FPS = 1000
MAX_WINDOWS = 2000

logger = logging.getLogger(__name__)


def preprocess(
    model: str | os.PathLike[str],
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    height: int | None = None,
    width: int | None = None,
    num_frames: int | None = None,
    fps: float | None = None,
    windows: int = 1,
    dry_run: bool = False,
) -> Summary:
    """Encode captioned clips and stills, or a list of prompts, for training. A rerun does only what is new.

    `input` is a folder, a manifest, a prepared tensorflow-datasets folder or a prompt file. Prompts with an `output`
    that ends in .parquet make one file for validation.

    Clips go to aspect buckets of the model's usual area, or to one frame size if `height` and `width` are given.
    `num_frames`, the longest length, and `fps` default to the model's. A long clip gives up to `windows` rows.

    `dry_run` only checks the options and lists the input, and counts its files or prompts as rows.

    Several hosts share the work, and each returns the summary of all of it.
    """
    cluster.start()
    input, output = on_disk(input, "--input"), locate(output)
    family, defaults = open_model(model)
    is_prompts = output.suffix.lower() == ".parquet" or (input.is_file() and not is_manifest(input))
    if not dry_run:
        require_accelerator(family)
    elif is_prompts:
        return Summary(output, len(read_prompts(input)), 0)
    if output.suffix.lower() == ".parquet":
        return preprocess_validation(family, defaults, input, output)
    if is_prompts:
        return preprocess_prompts(family, input, output)
    family.geometry.check(num_frames, height, width)
    if (height is None) != (width is None):
        raise InputError("Give both height and width for one frame size, or neither for aspect buckets.")
    size = (num_frames or defaults.num_frames, height or defaults.height, width or defaults.width)
    fps = float(defaults.fps if fps is None else fps)
    _check_limits(*size, fps, windows)
    legacy = not dry_run and is_legacy(output)
    buckets = Buckets.around(family.geometry, *size, one_size=height is not None, legacy=legacy)
    settings = {
        "rows": "clips",
        "sizes": [f"{columns}x{rows}" for rows, columns in buckets.sizes],
        "num_frames": size[0],
        "fps": fps,
        "windows": windows,
    }

    inputs, problems = find_records(input, fps) if tfds.is_prepared(input) else find_inputs(input, legacy)
    if dry_run and not inputs:
        raise InputError(f"No clip in {input} is usable:{_first_reasons(problems)}")
    if dry_run:
        return Summary(output, len(inputs), 0, problems)
    if legacy:
        logger.info("%s keeps the rules of version 1, which made it. A new folder gets today's.", output)
    with open_store(output, settings, family) as store:
        skipped: dict[str, str] = {}

        def skip(file: str, reason: str) -> None:
            skipped[file] = reason
            logger.warning("Skipped: %s", reason)

        work = survey(inputs, store.records, store.team, legacy)
        _refuse_other_clips(input, output, work, store.records)
        for file, reason in sorted((problems | work.problems).items()):
            skip(file, reason)
        if work.jobs:
            store.check_encoders()
        # An input with nothing usable in it is more likely a mistake than an update.
        gone = work.outdated - {job.input.file for job in work.jobs} if work.jobs or work.unchanged else set()
        restored = _exchange_rows(store, work) if work.jobs or work.unchanged else set()
        if jobs := [job for job in work.jobs if job.input.file not in restored]:
            own = store.team.share(jobs)
            captions = [job.input.caption for job in own]
            encode_captions(family, captions, store)
            with closing(decode_windows(own, buckets, fps, windows, family.audio, skip)) as decoded:
                encode_clips(family, decoded, fps, str(input.resolve()), store, overlong_captions(family, captions))
        for theirs in store.team.gather(dict(skipped)):
            for file in sorted(theirs.keys() - skipped.keys()):
                skip(file, theirs[file])
        store.discard_embeddings()
        report = _report(store.records, work, skipped, gone, restored)
        store.write_report(report)

    statuses = Counter(line["status"] for line in report)
    if not statuses["encoded"] + statuses["unchanged"] + statuses["restored"]:
        raise InputError(
            f"No clip in {input} is usable. {output / REPORT} gives every reason, among them:{_first_reasons(skipped)}"
        )
    if left := [line["file"] for line in report if line["status"] == "retained"]:
        logger.warning(
            "%d rows stay in %s though their clips are gone or unusable now, %s first. "
            "To train without them, preprocess into a new folder.",
            *(len(left), output, left[0]),
        )
    shapes = Counter(shape for line in report for shape in _row_shapes(line))
    encoded = sum(len(_row_shapes(line)) for line in report if line["status"] == "encoded")
    mute = sum(len(_row_shapes(line)) for line in report if line.get("sound") is False)
    kept = [line for line in report if "kept" in line]
    omissions = describe_omissions(kept, size[0], family.text_length, one_size=height is not None)
    by_shape = dict(sorted(shapes.items()))
    return Summary(output, shapes.total(), encoded, skipped, by_shape, mute, omissions, len(gone), len(restored))


def _exchange_rows(store: Store, work: Survey) -> set[str]:
    """Set outdated rows aside, and bring back those that would otherwise be encoded again. Returns the latter."""
    signatures = {job.input.file: job.signature for job in work.jobs}
    store.set_aside(work.outdated)
    return store.restore(lambda record: same_source(record["signature"], signatures.get(record["file"], {})))


def _first_reasons(reasons: Mapping[str, str]) -> str:
    return "".join(f"\n  {reason}" for reason in list(reasons.values())[:5])


def _row_shapes(line: Mapping[str, Any]) -> list[tuple[int, int, int]]:
    if (kept := line.get("kept")) is None:
        return []
    return [(frames, kept["height"], kept["width"]) for frames in line.get("windows", [kept["frames"]])]


def _check_limits(num_frames: int, height: int, width: int, fps: float, windows: int) -> None:
    if not 1 <= windows <= MAX_WINDOWS:
        raise InputError(f"windows is {windows}. Give 1 to {MAX_WINDOWS:,}.")
    if not 0 < fps <= MAX_FPS:
        raise InputError(f"fps is {fps}. Give a rate above 0 and up to {MAX_FPS}.")
    check_video_size(num_frames, height, width)


def _refuse_other_clips(input: Path, output: AnyPath, work: Survey, stored: Mapping[str, Record]) -> None:
    """A folder that shares no clip with those that the rows came from is another dataset, not an update."""
    if not stored or work.unchanged or any(record["folder"] == str(input.resolve()) for record in stored.values()):
        return
    contents = {record["signature"]["contents"] for record in stored.values()}
    if contents.isdisjoint(job.signature["contents"] for job in work.jobs):
        raise InputError(
            f"{output} was made from the clips in {next(iter(stored.values()))['folder']}, not those in {input}. "
            "Give a new output folder; training can read several."
        )


def _report(
    stored: Mapping[str, Record], work: Survey, skipped: Mapping[str, str], gone: set[str], restored: set[str]
) -> list[dict[str, Any]]:
    statuses = dict.fromkeys(work.unchanged, "unchanged") | {job.input.file: "encoded" for job in work.jobs}
    statuses |= dict.fromkeys(restored, "restored")
    lines = []
    for file in sorted({*stored, *skipped, *gone}):
        reason = skipped.get(file, "The file is no longer in the input.")
        if file not in stored:
            outcome = {"status": "set aside" if file in gone else "skipped", "reason": reason}
        elif file in statuses:
            outcome = {"status": statuses[file], **stored[file]["details"]}
            outcome |= {"reason": skipped[file]} if file in skipped else {}
        else:
            outcome = {"status": "retained", "reason": reason, **stored[file]["details"]}
        lines.append({"file": file, **outcome})
    return lines
