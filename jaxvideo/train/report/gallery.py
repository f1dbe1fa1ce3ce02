"""Validation's videos by step, read from the index that each step's folder holds."""

import json
import os
from html import escape
from typing import Any
from urllib.parse import quote

from jaxvideo.runs.folder import numbered_entries
from jaxvideo.storage import AnyPath

_NEWEST_STEPS, _MOST_EARLIER_STEPS, _MOST_VIDEOS = 8, 32, 48


class Gallery:
    def __init__(self, folder: AnyPath, page_folder: AnyPath, step: int) -> None:
        """Steps after `step` are those of an attempt that was lost, and show once they are made again."""
        self._folder, self._link = folder, _relative_link(folder, page_folder)
        self._steps = [earlier for earlier in numbered_entries(folder) if earlier <= step]
        self._indexes: dict[int, dict[str, Any]] = {}

    def add(self, step: int) -> None:
        self._steps = [*(earlier for earlier in self._steps if earlier < step), step]
        self._indexes.pop(step, None)

    def index(self, step: int) -> dict[str, Any]:
        """Empty if a kill came before it was written."""
        if step not in self._indexes:
            try:
                self._indexes[step] = json.loads((self._folder / str(step) / "samples.json").read_bytes())
            except (FileNotFoundError, json.JSONDecodeError):
                self._indexes[step] = {}
        return self._indexes[step]

    def html(self) -> str:
        earlier, newest = self._steps[:-_NEWEST_STEPS], self._steps[-_NEWEST_STEPS:]
        while len(earlier) > _MOST_EARLIER_STEPS:
            earlier = earlier[::2]
        self._indexes = {step: self.index(step) for step in earlier + newest}
        if not (shown := [step for step, index in reversed(self._indexes.items()) if index.get("samples")]):
            return ""
        rest = f"<p>{len(shown)} of {len(self._steps):,} steps. All are in {escape(str(self._folder))}.</p>"
        sections = "".join(self._section(step, is_open=step == shown[0]) for step in shown)
        return f"<h2>Validation</h2>{sections}{rest if len(self._indexes) < len(self._steps) else ''}"

    def _section(self, step: int, *, is_open: bool) -> str:
        index = self.index(step)
        samples = index["samples"]
        about = ("the EMA" if index.get("weights") == "ema" else "live weights") + (
            f", the first {_MOST_VIDEOS} of {len(samples):,} videos" if len(samples) > _MOST_VIDEOS else ""
        )
        videos = "".join(self._video(step, sample) for sample in samples[:_MOST_VIDEOS])
        return (
            f"<details{' open' if is_open else ''}><summary>Step {step:,} <small>{about}</small></summary>"
            f'<div class="grid">{videos}</div></details>'
        )

    def _video(self, step: int, sample: dict[str, Any]) -> str:
        if self._link is None:
            player = f"<small>{escape(str(self._folder / str(step) / sample['file']))}</small>"
        else:
            source = f"{self._link}/{step}/{quote(sample['file'], safe='')}"
            player = f'<video src="{source}" preload="none" controls muted loop playsinline></video>'
        settings = f"seed {sample['seed']}, {sample['steps']} steps, guidance {sample['guidance']:g}"
        return (
            f'<figure>{player}<p class="caption" dir="auto">{escape(sample["caption"])}</p>'
            f"<small>{escape(settings)}</small></figure>"
        )


def _relative_link(folder: AnyPath, start: AnyPath) -> str | None:
    """None if only the network leads from one to the other."""
    homes = {path.absolute().anchor for path in (folder, start)}
    return quote(os.fsencode(os.path.relpath(folder, start))) if len(homes) == 1 else None
