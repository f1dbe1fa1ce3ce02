"""What preprocessing had to leave out of its inputs, and which option would keep it."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxvideo.models.family import Family
from jaxvideo.models.text import open_tokenizer

Line = Mapping[str, Any]
"""Of the report, for a file that has rows."""

_UNUSED_SHARE, _CROPPED_SHARE, _ENLARGEMENT = 0.2, 0.2, 1.5  # less than these is the usual cost of buckets
_CAPTIONS_AT_ONCE = 1024


def overlong_captions(family: Family, captions: Iterable[str]) -> dict[str, int]:
    """The number of tokens in each caption that the text encoder cuts."""
    # No token is shorter than a byte, apart from the few that mark the start and the end.
    long = sorted({caption for caption in captions if len(caption.encode()) + 2 > family.text_length})
    if not long:
        return {}
    tokenizer = open_tokenizer(family.folder.component("tokenizer") / "tokenizer.json", sys.maxsize, sys.maxsize)
    batches = (long[start : start + _CAPTIONS_AT_ONCE] for start in range(0, len(long), _CAPTIONS_AT_ONCE))
    counts = (len(encoding) for batch in batches for encoding in tokenizer.encode_batch_fast(batch))
    return {caption: count for caption, count in zip(long, counts, strict=True) if count > family.text_length}


def describe_cut_captions(tokens: Mapping[str, int], limit: int) -> list[str]:
    """`tokens` are by the place of each caption that was cut."""
    if not tokens:
        return []
    worst = max(tokens, key=tokens.__getitem__)
    return [
        f"Captions cut at the model's {limit} tokens: {len(tokens)}. The longest, of {worst}, loses "
        f"{1 - limit / tokens[worst]:.0%} of its {tokens[worst]}. No option keeps more: shorten them."
    ]


def describe_omissions(lines: Sequence[Line], num_frames: int, text_length: int, one_size: bool) -> list[str]:
    """A sentence or two for each kind of loss that is large for some file."""
    tokens = {line["file"]: line["caption_tokens"] for line in lines if "caption_tokens" in line}
    notes = describe_cut_captions(tokens, text_length)

    moving = [line for line in lines if line["source"]["fps"]]
    if unused := [line for line in moving if _unused(line) > _UNUSED_SHARE]:
        worst = max(unused, key=_unused)
        frames = round(_seconds(worst["source"]) * worst["kept"]["fps"])
        option = f"--windows {math.ceil(frames / num_frames)}" if frames >= 1.5 * num_frames else None
        share = 1 - sum(_seconds(line["kept"]) for line in moving) / sum(_seconds(line["source"]) for line in moving)
        notes.append(
            f"Clips with much unused: {len(unused)}, up to {_unused(worst):.0%} ({worst['file']}); {max(share, 0):.0%} "
            f"of all footage is. {option or f'--num-frames near its {frames}'}, into a new folder, keeps more of it."
        )
    if cropped := [line for line in lines if _cropped(line) > _CROPPED_SHARE]:
        worst = max(cropped, key=_cropped)
        option = "--height and --width in its shape" + ", or neither" * one_size
        notes.append(
            f"Files with much cropped: {len(cropped)}, up to {_cropped(worst):.0%} ({worst['file']}, {_size(worst)}). "
            f"{option}, into a new folder, keep more of it."
        )
    if enlarged := [line for line in lines if _enlargement(line) > _ENLARGEMENT]:
        worst = max(enlarged, key=_enlargement)
        notes.append(
            f"Files enlarged, and so blurred: {len(enlarged)}, up to {_enlargement(worst):.1f} times ({worst['file']}, "
            f"{_size(worst)}). A smaller --height and --width, into a new folder, avoid that."
        )
    return notes


def _seconds(frames: Mapping[str, Any]) -> float:
    return frames["frames"] / frames["fps"]


def _unused(line: Line) -> float:
    return 1 - _seconds(line["kept"]) / _seconds(line["source"])


def _cropped(line: Line) -> float:
    return 1 - line["crop"]["width"] * line["crop"]["height"] / (line["source"]["width"] * line["source"]["height"])


def _enlargement(line: Line) -> float:
    return line["kept"]["width"] / max(line["crop"]["width"], 1)


def _size(line: Line) -> str:
    return f"{line['source']['width']}x{line['source']['height']}"
