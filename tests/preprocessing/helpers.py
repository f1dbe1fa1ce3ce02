"""A model that only counts its work, and views of an output folder."""

import functools
import json
import weakref

import numpy as np

from jaxvideo.data import open_dataset
from tests.media.clips import save_clip


class CountingModel:
    """Stands in for the two networks, and records what they were asked to do."""

    def __init__(self, family):
        self.folder, self.geometry, self.denormalise = family.folder, family.geometry, family.denormalise
        self.image_input, self.audio, self.load_audio_codec = family.image_input, None, family.load_audio_codec
        self.text_length, self.text_width, self.audio_text_width = family.text_length, family.text_width, 0
        self.signature = functools.cache(family.signature)
        self.loaded, self.captions, self.clips, self.fail_at = [], [], 0, None
        self._text_encoder = lambda: None

    def load_text_encoder(self, dtype):
        def encode(captions):
            self.captions += captions
            return [np.full((1, 24), len(caption), np.float32) for caption in captions]

        self.loaded.append(("text", dtype))
        self._text_encoder = weakref.ref(encode)
        return encode

    def load_autoencoder(self, dtype):
        assert self._text_encoder() is None
        self.loaded.append(("vae", dtype))
        return self

    def encode(self, frames):
        self.clips += 1
        if self.clips == self.fail_at:
            raise KeyboardInterrupt
        return np.full(self.geometry.latent_shape(*frames.shape[:3]), frames.mean(), np.float32)


def add_clip(path, frames, caption="a cat", **options):
    save_clip(path, frames, **options).with_suffix(".txt").write_text(caption)


def report(out):
    return {line["file"]: line for line in map(json.loads, (out / "report.jsonl").read_text().splitlines())}


def statuses(out):
    return {file: line["status"] for file, line in report(out).items()}


def ids(out):
    return sorted(row["id"] for row in open_dataset(out))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}
