"""The two passes that need a model. Each loads its own, and lets go of it at the end."""

import functools
import itertools
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from jaxvideo import cluster
from jaxvideo.data.schema import AUDIO, AUDIO_RATE, AUDIO_TEXT, FIRST_FRAME, LATENT, TEXT
from jaxvideo.errors import InputError
from jaxvideo.models.family import Family
from jaxvideo.preprocessing.decode import Window
from jaxvideo.preprocessing.store import Record, Row, Store

_CAPTIONS_AT_ONCE, _BYTES_AT_ONCE = 256, 2**31


def captions_at_once(family: Family) -> int:
    """A large encoder reads its weights from disk once per call, and all of a call's results are in memory."""
    longest = 4 * family.text_length * (family.text_width + family.audio_text_width)
    return max(1, min(_CAPTIONS_AT_ONCE, _BYTES_AT_ONCE // longest))


def text_columns(family: Family, embedding: np.ndarray, has_sound: bool) -> dict[str, np.ndarray]:
    """The audio's text is stored apart, and only beside sound, so that the video's is just what FastVideo reads."""
    video, audio = np.split(embedding, [family.text_width], axis=1)
    return {TEXT: video} | ({AUDIO_TEXT: audio} if has_sound and audio.size else {})


def embed(family: Family, captions: Sequence[str]) -> Generator[np.ndarray]:
    """Each caption's embedding, in order."""
    if not captions:
        return
    encode, count = family.load_text_encoder(np.float32), captions_at_once(family)
    with tqdm(desc="Encoding text", total=len(captions), disable=cluster.progress_is_hidden()) as progress:
        for start in range(0, len(captions), count):
            for embedding in encode(captions[start : start + count]):
                yield _finite(embedding, family, "text encoder")
                progress.update()


def encode_captions(family: Family, captions: Iterable[str], store: Store) -> None:
    """Leave each caption's embedding on disk, since a large dataset's would not fit in memory."""
    missing = sorted({caption for caption in captions if not store.embedding_path(caption).exists()}, key=_by_length)
    for caption, embedding in zip(missing, embed(family, missing), strict=True):
        store.save_embedding(caption, embedding)


def encode_clips(
    family: Family, windows: Iterable[Window], fps: float, origin: str, store: Store, overlong: Mapping[str, int]
) -> None:
    """Add a row to the store for each window. `overlong` has the tokens of each caption that is cut."""
    vae, audio = family.load_autoencoder(np.float32), family.audio
    load_codec = functools.cache(family.load_audio_codec)

    def start_encoding() -> Generator[tuple[Window, dict[str, Any]] | None]:
        for window in windows:
            frames = window.clip.frames
            latents = {LATENT: vae.encode(frames)}
            if family.image_input == "channels":
                latents[FIRST_FRAME] = family.encode_first_frame(vae, frames[0], len(frames))
            if audio and window.samples is not None:
                latents[AUDIO] = load_codec().encode(window.samples, audio.length(len(frames), fps))
            yield window, latents
        yield None

    def rows() -> Generator[tuple[Row, Record]]:
        lengths = []
        # A window is written only once the next has been started, so that the device never waits for the disk.
        for started, following in itertools.pairwise(start_encoding()):
            assert started is not None
            window, latents = started
            lengths = [*lengths[: window.number], len(window.clip.frames)]
            tensors = {name: _finite(values, family, "VAE") for name, values in latents.items()}
            tensors |= text_columns(family, np.load(store.embedding_path(window.job.input.caption)), AUDIO in tensors)
            sound = {AUDIO_RATE: audio.rate if AUDIO in tensors else None} if audio else {}
            more = following is not None and following[0].number > 0
            record: Record = (
                {"more": True} if more else {"folder": origin, **_record(window, lengths, fps, bool(audio))}
            )
            if not more and (tokens := overlong.get(window.job.input.caption)):
                record["details"]["caption_tokens"] = tokens
            yield _row(window, tensors, fps) | sound, {"file": window.job.input.file, **record}

    store.add(rows())


def _by_length(caption: str) -> tuple[int, str]:
    """Captions of like length share a batch with little padding."""
    return len(caption), caption


def _finite(values: Any, family: Family, component: str) -> np.ndarray:
    if not np.isfinite(values := np.asarray(values)).all():
        raise InputError(f"The {component} of '{family.folder.name}' gives NaN or infinity. Check its weights.")
    return values


def _row(window: Window, tensors: Mapping[str, np.ndarray], fps: float) -> Row:
    input, (frames, height, width, _) = window.job.input, window.clip.frames.shape
    return {
        "id": f"{input.file}#{window.number + 1}" if window.number else input.file,
        **tensors,
        "file_name": input.file,
        "caption": input.caption,
        "media_type": "video" if frames > 1 else "image",
        "width": width,
        "height": height,
        "num_frames": tensors[LATENT].shape[1],  # FastVideo's writers count latent frames here
        "duration_sec": frames / fps,
        "fps": fps,
    }


def _record(last: Window, lengths: Sequence[int], fps: float, wants_sound: bool) -> Record:
    info, (_, height, width, _) = last.job.info, last.clip.frames.shape
    details = {
        "source": {"frames": info.frames, "fps": info.fps, "height": info.height, "width": info.width},
        "kept": {"frames": sum(lengths), "fps": fps, "height": height, "width": width},
        "crop": dict(zip(("left", "top", "width", "height"), last.clip.crop, strict=True)),
    } | ({"sound": info.has_sound} if wants_sound else {})
    return {"signature": last.job.signature, "details": details | ({"windows": lengths} if last.number else {})}
