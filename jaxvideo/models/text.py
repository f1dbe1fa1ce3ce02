"""Prompts to embeddings with an encoder that may be larger than the device and the host."""

import functools
import html
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array
from tokenizers import Tokenizer, pre_tokenizers

from jaxvideo.errors import InputError
from jaxvideo.hardware import device_memory_bytes
from jaxvideo.models import t5
from jaxvideo.models.blueprint import Weights
from jaxvideo.models.json_files import read_object
from jaxvideo.models.layers import RMSNorm
from jaxvideo.models.signatures import signature
from jaxvideo.models.tensors import TensorFiles, count_parameters
from jaxvideo.sharding import make_mesh

_UNUSED_TENSORS = ("encoder.embed_tokens.", "decoder.", "lm_head.")
_SHORTEST_BUCKET = 16
BATCH_TOKENS = 4096
MEMORY_SHARE = 1 / 8
"""Of the device's memory: the most that activations take, and the most that weights kept between calls take."""

Ids = Sequence[int]


def clean_prompt(prompt: str) -> str:
    """Mend broken Unicode, decode HTML entities and collapse white space, as Wan's captions were."""
    import ftfy  # the benchmarks build the encoder where it is not installed

    return " ".join(html.unescape(html.unescape(ftfy.fix_text(prompt))).split())


class Layers:
    """An encoder's weights, brought a layer at a time to this process's first device. Few `parameters` stay there."""

    def __init__(self, files: TensorFiles, dtype: DTypeLike, parameters: int) -> None:
        self._files, self._dtype = files, np.dtype(dtype)
        self.mesh = make_mesh(devices=jax.local_devices())
        self.budget = MEMORY_SHARE * device_memory_bytes() / self._dtype.itemsize
        """How many values of activations may be on the device."""
        self._keep = parameters <= self.budget
        self._kept: Weights = {}

    def load(self, stored_names: Mapping[str, str]) -> Weights:
        """Under the keys of `stored_names`."""
        absent = {name: self._files.shapes[name] for name in stored_names.values() if name not in self._kept}
        loaded = self._kept | self._files.load(absent, self.mesh, self._dtype)
        if self._keep:
            self._kept = loaded
        return {name: loaded[stored] for name, stored in stored_names.items()}

    def embed(self, table: str, batches: list[list[Ids]]) -> tuple[list[Array], list[np.ndarray]]:
        """Each batch as rows of `table`, with zeros for padding, and the lengths of its prompts."""
        # Only the rows in use are read: the table alone is 4 GiB.
        known = self._files.read_rows(table, {token for batch in batches for ids in batch for token in ids})
        hidden, lengths = [], []
        for batch in batches:
            rows = np.zeros((*_padded_shape(batch), self._files.shapes[table][1]), self._dtype)
            lengths.append(np.zeros(len(rows), np.int32))
            for number, ids in enumerate(batch):
                rows[number, : len(ids)] = [known[token] for token in ids]
                lengths[-1][number] = len(ids)
            hidden.append(jax.device_put(rows, jax.P()))
        return hidden, lengths


def encode_in_passes(
    prompts: list[Ids], layers: Layers, values_per_token: int, encode: Callable[[list[list[Ids]]], list[Array]]
) -> list[np.ndarray]:
    """Each prompt's float32 rows, without padding. `encode` is given as many batches at once as fit the device."""
    results: dict[Ids, np.ndarray] = {}
    with jax.set_mesh(layers.mesh):
        for batches in _passes(_batches(list(dict.fromkeys(prompts))), layers.budget / values_per_token):
            for batch, hidden in zip(batches, encode(batches), strict=True):
                results |= {ids: rows[: len(ids)] for ids, rows in zip(batch, np.asarray(hidden), strict=False)}
    return [results[ids].astype(np.float32) for ids in prompts]


class T5TextEncoder:
    """Runs on this process's first device, whatever mesh is set.

    Each layer is read once for as many prompts as fit the device, so pass many prompts to one call.
    """

    def __init__(self, encoder_dir: Path, tokenizer_dir: Path, dtype: DTypeLike, max_length: int = 512) -> None:
        self._config = t5.T5Config.from_json(read_object(encoder_dir / "config.json"))
        self._files = TensorFiles(encoder_dir)
        shapes = t5.stored_shapes(self._config)
        self._files.check(shapes, ignored=lambda name: name.startswith(_UNUSED_TENSORS))
        self._tokenizer = open_tokenizer(tokenizer_dir / "tokenizer.json", max_length, self._config.vocab_size)
        self._layers = Layers(self._files, dtype, count_parameters(shapes) - math.prod(shapes[t5.EMBEDDING]))

    def __call__(self, prompts: Sequence[str]) -> list[np.ndarray]:
        """One float32 [tokens, width] embedding per prompt, without padding."""
        return encode_in_passes(self.tokenize(prompts), self._layers, self._config.d_model, self._encode)

    def signature(self) -> str:
        return signature([(self._files, t5.stored_shapes(self._config))])

    def tokenize(self, prompts: Sequence[str]) -> list[Ids]:
        """The cleaned prompts' token ids, cut at `max_length` with the end token included."""
        return [tuple(found.ids) for found in self._tokenizer.encode_batch(list(map(clean_prompt, prompts)))]

    def _encode(self, batches: list[list[Ids]]) -> list[Array]:
        hidden, lengths = self._layers.embed(t5.EMBEDDING, batches)
        for layer in range(self._config.num_layers):
            weights = self._layers.load(t5.layer_tensors(self._config, layer))  # while the device runs the one before
            jax.block_until_ready(hidden)  # or queued layers would pile up on the device
            hidden = [run_layer(self._config, weights, x, length) for x, length in zip(hidden, lengths, strict=True)]
        scale = self._files.read(t5.FINAL_NORM)
        return [_final_norm(self._config, scale, x) for x in hidden]


@functools.partial(jax.jit, static_argnames="config", donate_argnames="hidden")
def run_layer(config: t5.T5Config, weights: Weights, hidden: Array, lengths: Array) -> Array:
    return t5.layer_blueprint(config).assemble(weights)(hidden, lengths)


@functools.partial(jax.jit, static_argnames="config", donate_argnames="hidden")
def _final_norm(config: t5.T5Config, scale: Array, hidden: Array) -> Array:
    norm = RMSNorm(config.d_model, config.layer_norm_epsilon)
    norm.weight.set_value(scale)
    return norm(hidden)


def open_tokenizer(path: Path, max_length: int, vocab_size: int) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{path} is missing or damaged ({error}). Download or copy it again.") from error
    if (tokens := tokenizer.get_vocab_size()) > vocab_size:
        raise InputError(f"{path} has {tokens} tokens but the text encoder has {vocab_size}. Use the model's own.")
    if isinstance(tokenizer.pre_tokenizer, pre_tokenizers.Metaspace):
        # SentencePiece and transformers drop a space that ends a text. Older T5 files would make a token of it.
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), tokenizer.pre_tokenizer])
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_length)
    return tokenizer


def _bucket(ids: Ids) -> int:
    return max(_SHORTEST_BUCKET, 2 ** math.ceil(math.log2(len(ids))))


def _padded_shape(batch: list[Ids]) -> tuple[int, int]:
    """(prompts, tokens), each rounded up to a power of two so that few shapes compile."""
    return 2 ** math.ceil(math.log2(len(batch))), _bucket(batch[0])


def _batches(prompts: list[Ids]) -> Iterator[list[Ids]]:
    """Groups of prompts of similar length."""
    buckets = defaultdict(list)
    for ids in prompts:
        buckets[_bucket(ids)].append(ids)
    for length, members in buckets.items():
        size = max(1, BATCH_TOKENS // length)
        yield from (members[start : start + size] for start in range(0, len(members), size))


def _passes(batches: Iterator[list[Ids]], most_tokens: float) -> Iterator[list[list[Ids]]]:
    """Groups of batches whose activations fit the device together."""
    group, tokens = [], 0
    for batch in batches:
        size = math.prod(_padded_shape(batch))
        if group and tokens + size > most_tokens:
            yield group
            group, tokens = [], 0
        group.append(batch)
        tokens += size
    if group:
        yield group
