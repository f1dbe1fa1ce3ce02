"""FastVideo's `.precomputed` folders to parquet. Their text has yet to pass the last stage of the text encoder."""

import logging
import os
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
from einops import EinopsError, rearrange
from tqdm.auto import tqdm

from jaxvideo import cluster
from jaxvideo.data.paths import precomputed_folder
from jaxvideo.data.schema import AUDIO, AUDIO_RATE, LATENT, TEXT, frame_rate
from jaxvideo.data.torch_files import read_torch_file
from jaxvideo.errors import InputError, blaming
from jaxvideo.models.family import Family
from jaxvideo.preprocessing.encode import captions_at_once, text_columns
from jaxvideo.preprocessing.store import REPORT, Record, Row, open_store
from jaxvideo.preprocessing.summary import Summary
from jaxvideo.runs import open_model
from jaxvideo.storage import list_files, locate, on_disk

logger = logging.getLogger(__name__)


@runtime_checkable
class Connectors(Protocol):
    def connect(self, features: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Finish the embedding of each prompt's [tokens, width] features."""
        ...


def repack_precomputed(
    model: str | os.PathLike[str], path: str | os.PathLike[str], output: str | os.PathLike[str]
) -> Summary:
    """Make `output` hold a row for each usable sample. A rerun does only what is new or has changed."""
    cluster.start()
    if (found := precomputed_folder(on_disk(path, "A dataset to repack"))) is None:
        raise InputError(f"{path} has no .precomputed folder of latents/ and conditions/. Parquet needs no --model.")
    root, family, output = Path(found), open_model(model)[0], locate(output)
    if family.audio is None or not isinstance(encoder := family.load_text_encoder(np.float32), Connectors):
        raise InputError(
            f"'{family.folder.name}' cannot finish the text in {root}. "
            "Give the LTX-2 model that made it, or else preprocess the clips."
        )
    samples, origin = _find_samples(root), str(root.resolve())
    stamps = {name: [_stamp(file) for file in files] for name, files in samples.items()}
    skipped: dict[str, str] = {}

    def rows(names: Sequence[str]) -> Generator[tuple[Row, Record]]:
        count = captions_at_once(family)
        for start in tqdm(range(0, len(names), count), "Repacking", disable=cluster.progress_is_hidden()):
            read = []
            for name in names[start : start + count]:
                try:
                    read.append(_read_sample(family, name, *samples[name]))
                except InputError as error:
                    skipped[name] = str(error)
                    logger.warning("Skipped: %s", error)
            with blaming(root / "conditions"):
                texts = encoder.connect([row.pop(TEXT) for row in read])
            for row, text in zip(read, texts, strict=True):
                size, name = family.geometry.clip_size(row[LATENT].shape), row["id"]
                record = {"file": name, "folder": origin, "stamp": stamps[name], "size": size, "sound": AUDIO in row}
                yield row | text_columns(family, text, AUDIO in row), record

    with open_store(output, {"rows": "precomputed"}, family) as store:
        if others := {record["folder"] for record in store.records.values()} - {origin}:
            raise InputError(f"{output} was made from {min(others)}. Give a new output folder.")
        store.set_aside({name for name, record in store.records.items() if record["stamp"] != stamps.get(name)})
        new = sorted(samples.keys() - store.records.keys())
        store.add(rows(store.team.share(new)))
        for theirs in store.team.gather(dict(skipped)):
            skipped |= theirs
        outcomes = {name: {"status": "encoded"} for name in new}
        outcomes |= {name: {"status": "skipped", "reason": reason} for name, reason in skipped.items()}
        store.write_report({"file": name, **outcomes.get(name, {"status": "unchanged"})} for name in samples)
    if not (records := store.records.values()):
        first = "".join(f"\n  {reason}" for reason in list(skipped.values())[:5])
        raise InputError(f"No sample in {root} is usable. {output / REPORT} gives every reason, among them:{first}")
    sizes = dict(sorted(Counter(tuple(record["size"]) for record in records).items()))
    mute = sum(not record["sound"] for record in records)
    return Summary(output, len(records), len(new) - len(skipped), skipped, sizes, mute)


def _find_samples(root: Path) -> dict[str, tuple[Path, Path, Path]]:
    """Where each sample's latents, text and sound would be."""
    samples = {}
    for name in list_files(root / "latents"):
        if name.suffix == ".pt" and not name.name.startswith("."):
            text = f"condition_{name.name.removeprefix('latent_')}" if name.name.startswith("latent_") else name
            samples[name.as_posix()] = (
                root / "latents" / name,
                root / "conditions" / text,
                root / "audio_latents" / name,
            )
    return samples


def _stamp(path: Path) -> list[int] | None:
    return [path.stat().st_size, path.stat().st_mtime_ns] if path.is_file() else None


def _read_sample(family: Family, name: str, video_file: Path, text_file: Path, audio_file: Path) -> Row:
    if not text_file.is_file():
        raise InputError(f"{video_file} has no text. It belongs in {text_file}.")
    video, conditions = read_torch_file(video_file), read_torch_file(text_file)
    if "video_prompt_embeds" in conditions:
        raise InputError(f"{text_file} is from Lightricks' trainer, whose files are not read. Preprocess the clips.")
    latents = _video_latents(video_file, video, family.geometry.channels)
    features, mask = (_tensor(text_file, conditions, key) for key in ("prompt_embeds", "prompt_attention_mask"))
    if features.ndim != 2 or mask.shape != features.shape[:1]:
        raise InputError(f"{text_file} needs prompt_embeds [tokens, width] and prompt_attention_mask [tokens].")
    frames, height, width = family.geometry.clip_size(latents.shape)
    fps = frame_rate(video.get("fps"))
    row = {"id": name, "file_name": name, LATENT: latents, TEXT: features[mask != 0], AUDIO_RATE: None}
    row |= {"media_type": "video" if frames > 1 else "image", "width": width, "height": height}
    row |= {"num_frames": latents.shape[1], "fps": fps, "duration_sec": fps and frames / fps}
    if family.audio and audio_file.is_file():
        row |= {AUDIO: _tensor(audio_file, read_torch_file(audio_file), "latents"), AUDIO_RATE: family.audio.rate}
    return row


def _video_latents(path: Path, stored: Mapping[str, Any], channels: int) -> np.ndarray:
    latents = _tensor(path, stored, "latents")
    if latents.ndim == 2:  # tokens; the sizes beside them are then the latents', not the pixels'
        try:
            sizes = {key: int(stored[key]) for key in ("num_frames", "height", "width")}
            latents = rearrange(latents, "(num_frames height width) c -> c num_frames height width", **sizes)
        except (KeyError, TypeError, ValueError, EinopsError) as error:
            raise InputError(
                f"{path} holds {len(latents)} tokens, but no num_frames, height and width to match."
            ) from error
    if latents.ndim != 4 or len(latents) != channels:
        raise InputError(f"{path} holds latents {list(latents.shape)}, but this model's are [{channels}, T, H, W].")
    return latents


def _tensor(path: Path, stored: Mapping[str, Any], key: str) -> np.ndarray:
    if not isinstance(value := stored.get(key), np.ndarray) or not value.size:
        raise InputError(f"{path} has no tensor called {key}. Precompute it again.")
    if not np.isfinite(value := value.astype(np.float32)).all():
        raise InputError(f"{path}: {key} holds NaN or infinity. Precompute it again.")
    return value
