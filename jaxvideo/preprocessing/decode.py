"""Decoding on threads, a little ahead of the encoder."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from jaxvideo import cluster
from jaxvideo.errors import InputError
from jaxvideo.media import Clip, read_sound_windows, read_windows
from jaxvideo.models.audio import AudioGeometry
from jaxvideo.preprocessing.buckets import Buckets
from jaxvideo.preprocessing.survey import Job

_CLIPS_AHEAD = 4


class Window(NamedTuple):
    """The frames of one row, and their sound if it is wanted and there is any."""

    job: Job
    number: int
    clip: Clip
    samples: np.ndarray | None


def decode_windows(
    jobs: Sequence[Job],
    buckets: Buckets,
    fps: float,
    most: int,
    audio: AudioGeometry | None,
    skip: Callable[[str, str], None],
) -> Generator[Window]:
    """Up to `most` windows of each job, in order. A clip in progress holds one window ahead, however long it is."""
    with ThreadPoolExecutor(_CLIPS_AHEAD) as pool:

        def begin(job: Job) -> tuple[Iterator[Window], Future[Window | None]]:
            windows = _windows(job, buckets, fps, most, audio)
            return windows, pool.submit(next, windows, None)

        begun = map(begin, jobs)
        ahead = deque(itertools.islice(begun, _CLIPS_AHEAD))
        for job in tqdm(jobs, "Encoding clips", disable=cluster.progress_is_hidden()):
            (windows, pending), note = ahead.popleft(), ""
            ahead.extend(itertools.islice(begun, 1))
            try:
                while window := pending.result():
                    pending = pool.submit(next, windows, None)
                    note = " The windows before that are kept."
                    yield window
            except InputError as error:
                skip(job.input.file, f"{error}{note}")


def _windows(job: Job, buckets: Buckets, fps: float, most: int, audio: AudioGeometry | None) -> Generator[Window]:
    (height, width), longest = buckets.nearest_size(job.info.height, job.info.width), max(buckets.lengths)
    media, rate = job.input.media(), audio.rate if audio and job.info.has_sound else 0
    clips = read_windows(media, height=height, width=width, fps=fps, max_frames=longest, legacy=buckets.legacy)
    sounds = read_sound_windows(media, rate=rate, seconds=longest / fps)  # opens nothing until it is asked
    with closing(clips), closing(sounds):
        for number, clip in enumerate(itertools.islice(clips, most)):
            if number > 0 and 2 * len(clip.frames) < longest:
                return  # a short tail would count as much as a whole window
            kept = buckets.longest_within(len(clip.frames))
            samples = next(sounds)[:, : round(kept / fps * rate)] if rate else None
            yield Window(job, number, Clip(clip.frames[:kept], clip.crop), samples)
