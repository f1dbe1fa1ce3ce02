"""Prompts to LTX-2's text: Gemma 3, a projection of all its layers' outputs, and a connector for each stream."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array
from tokenizers import Tokenizer

from jaxvideo.errors import InputError
from jaxvideo.models.blueprint import Weights, stored_tensors
from jaxvideo.models.family import TextLayer
from jaxvideo.models.folder import ModelFolder
from jaxvideo.models.layers import unit_rms
from jaxvideo.models.lora import Change, ChangedFiles
from jaxvideo.models.ltx2 import connectors, gemma, part_names
from jaxvideo.models.ltx2.connectors_config import ConnectorConfig, ConnectorsConfig
from jaxvideo.models.ltx2.rope import Rotation
from jaxvideo.models.matrices import precision_for
from jaxvideo.models.signatures import signature
from jaxvideo.models.tensors import TensorFiles, count_parameters
from jaxvideo.models.text import Ids, Layers, encode_in_passes, open_tokenizer

TEXT_LENGTH = 1024
_ROWS_AT_ONCE = 64


class LtxTextEncoder:
    """Runs on this process's first device, whatever mesh is set, and a layer at a time.

    Each layer is read once for as many prompts as fit the device, so pass many prompts to one call.
    """

    def __init__(
        self, folder: ModelFolder, dtype: DTypeLike, max_length: int = TEXT_LENGTH, changes: Sequence[Change] = ()
    ) -> None:
        """`changes` are those of LoRAs, to the `adaptable_layers`."""
        self._folder, self._dtype, self._length = folder, np.dtype(dtype), max_length
        self._config, self._gemma_folder, self._gemma_config, shapes = _read_configs(folder)
        self._states, self._shapes = self._gemma_config.num_hidden_layers + 1, shapes
        self._files = ChangedFiles(folder.component(self._config.component), part_names.connectors, changes)
        self._files.check(shapes)
        self._parameters = count_parameters(shapes | gemma.stored_shapes(self._gemma_config))
        self._connectors = Layers(self._files, dtype, self._parameters)

    def __call__(self, prompts: Sequence[str]) -> list[np.ndarray]:
        """One float32 [max_length, video width + audio width] embedding per prompt. No row is padding."""
        projections = self._config.projections
        values_per_token = self._gemma_config.hidden_size + 4 * sum(projections.values()) // self._dtype.itemsize
        features = encode_in_passes(self.tokenize(prompts), self._gemma, values_per_token, self._project)
        if self._config.proj_bias:
            bias = np.concatenate([self._files.read(f"{name}.bias") for name in projections]).astype(np.float32)
            features = [rows + bias for rows in features]
        return self.connect(features)

    def signature(self) -> str:
        return signature([(self._gemma_files, gemma.stored_shapes(self._gemma_config)), (self._files, self._shapes)])

    def tokenize(self, prompts: Sequence[str]) -> list[Ids]:
        """The prompts' token ids, cut at `max_length` with the start token included."""
        texts = [prompt.strip().encode(errors="replace").decode() for prompt in prompts]
        return [tuple(found.ids) for found in self._tokenizer.encode_batch(texts)]

    def connect(self, features: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The last stage alone, which needs no Gemma: from projected states [tokens, width] without padding.

        If those are only the video's, as FastVideo precomputes them for LTX-2.3, so is the result.
        """
        video, audio = self._config.video.width, self._config.audio.width
        width, streams = sum(self._config.projections.values()), {"video": slice(video), "audio": slice(-audio, None)}
        if width > video and all(rows.shape[1:] == (video,) for rows in features):
            width, audio, streams = video, 0, {"video": slice(video)}
        for rows in features:
            if rows.ndim != 2 or len(rows) > self._length or rows.shape[1] != width:
                raise InputError(
                    f"The connectors of '{self._folder.name}' take up to {self._length} tokens of width {width}, "
                    f"not {list(rows.shape)}. Preprocess the clips with this model."
                )
        embeddings = [np.empty((self._length, video + audio), np.float32) for _ in features]
        count = max(1, int(self._connectors.budget / (self._length * max(video, audio))))
        with jax.set_mesh(self._connectors.mesh):
            for start in range(0, len(features), count):
                for stream, columns in streams.items():  # with one projection, both read the same columns
                    results = self._run_connector(
                        stream, [rows[:, columns] for rows in features[start : start + count]]
                    )
                    for embedding, result in zip(embeddings[start:], results, strict=False):
                        embedding[:, columns] = result
        return embeddings

    def _project(self, batches: list[list[Ids]]) -> list[Array]:
        """The projection is a sum over layers, so no layer's output is kept beyond the next."""
        config, width = self._gemma_config, sum(self._config.projections.values())
        rows, lengths = self._gemma.embed(gemma.EMBEDDING, batches)
        hidden = [x * self._dtype.type(math.sqrt(config.hidden_size)) for x in rows]
        sums: list[Array] = [jnp.zeros((*x.shape[:2], width), jnp.float32) for x in hidden]
        for state in range(self._states):
            if state:
                weights = self._gemma.load(gemma.layer_tensors(config, state - 1))
                jax.block_until_ready(sums)  # or queued layers would pile up on the device
                hidden = [run_layer(config, weights, x, *config.reach(state - 1)) for x in hidden]
            if state == self._states - 1:
                weights = self._gemma.load({"weight": gemma.FINAL_NORM})
                hidden = [_final_norm(config, weights["weight"], x) for x in hidden]
            matrix = jax.device_put(self._projection[state], jax.P())
            sums = [_add_state(self._config, matrix, *batch) for batch in zip(hidden, lengths, sums, strict=True)]
        return sums

    def _run_connector(self, stream: str, features: Sequence[np.ndarray]) -> list[Array]:
        config = self._config.streams[stream]
        registers = np.resize(self._files.read(connectors.registers_name(stream)), (self._length, config.width))
        filled = (np.concatenate([rows, registers[len(rows) :]], dtype=np.float32) for rows in features)
        hidden = [jax.device_put(x[None].astype(self._dtype), jax.P()) for x in filled]
        rotation = connectors.rotation(config, self._length)
        for layer in range(config.num_layers):
            weights = self._connectors.load(connectors.block_tensors(config, stream, layer))
            jax.block_until_ready(hidden)
            hidden = [run_block(config, weights, x, rotation) for x in hidden]
        return [_finish(x) for x in hidden]

    @functools.cached_property
    def _gemma_files(self) -> TensorFiles:
        files = TensorFiles(self._folder.component(self._gemma_folder), part_names.gemma)
        files.check(gemma.stored_shapes(self._gemma_config), ignored=lambda name: not name.startswith("layers."))
        return files

    @functools.cached_property
    def _gemma(self) -> Layers:
        return Layers(self._gemma_files, self._dtype, self._parameters)

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        path = self._folder.component("tokenizer") / "tokenizer.json"
        return open_tokenizer(path, self._length, self._gemma_config.vocab_size)

    @functools.cached_property
    def _projection(self) -> np.ndarray:
        """[states, all projections' widths, Gemma's width], on the host. The files interleave the states' columns."""
        blocks = [
            (f"{name}.weight", slice(start, min(start + _ROWS_AT_ONCE, width)))
            for name, width in self._config.projections.items()
            for start in range(0, width, _ROWS_AT_ONCE)
        ]
        rows = (row for name, block in blocks for row in self._files.read(name, (block,)))
        stored = self._files.read(blocks[0][0], (slice(1),)).dtype
        shape = self._states, sum(self._config.projections.values()), self._gemma_config.hidden_size
        matrices = np.empty(shape, min(stored, self._dtype, key=lambda dtype: dtype.itemsize))
        for number, row in enumerate(rows):
            matrices[:, number] = row.reshape(-1, self._states).T
        return matrices


def adaptable_layers(folder: ModelFolder) -> dict[str, TextLayer]:
    """The tensors of the projections and the connectors."""
    *_, shapes = _read_configs(folder)
    tensors = (stored for entry in shapes.items() for stored in stored_tensors(*entry).items())
    return {name: TextLayer(part_names.connectors_in_loras(name), shape) for name, shape in tensors}


def _read_configs(folder: ModelFolder) -> tuple[ConnectorsConfig, str, gemma.GemmaConfig, dict[str, tuple[int, ...]]]:
    """The connectors' config, Gemma's folder and config, and the shapes of the connectors' tensors."""
    config = ConnectorsConfig.of(folder)
    gemma_folder = "text_encoder" if config.component == "connectors" else "text_encoder/gemma"
    language = gemma.GemmaConfig.from_json(folder.config(file := f"{gemma_folder}/config.json"), file)
    shapes = connectors.stored_shapes(config, (language.num_hidden_layers + 1) * language.hidden_size)
    return config, gemma_folder, language, shapes


@functools.partial(jax.jit, static_argnames="config", donate_argnames="hidden")
def run_layer(config: gemma.GemmaConfig, weights: Weights, hidden: Array, frequencies: Array, window: Array) -> Array:
    return gemma.layer_blueprint(config).assemble(weights)(hidden, frequencies, window)


@functools.partial(jax.jit, static_argnames="config", donate_argnames="hidden")
def run_block(config: ConnectorConfig, weights: Weights, hidden: Array, rotation: Rotation) -> Array:
    return connectors.block_blueprint(config).assemble(weights)(hidden, rotation)


@functools.partial(jax.jit, static_argnames="config", donate_argnames="hidden")
def _final_norm(config: gemma.GemmaConfig, weight: Array, hidden: Array) -> Array:
    norm = gemma.Norm(config.hidden_size, config.rms_norm_eps)
    norm.weight.set_value(weight)
    return norm(hidden)


@functools.partial(jax.jit, static_argnames="config", donate_argnames="total")
def _add_state(config: ConnectorsConfig, matrix: Array, hidden: Array, lengths: Array, total: Array) -> Array:
    x = connectors.normalise_states(config, hidden, lengths)
    exact = {"precision": precision_for(x), "preferred_element_type": jnp.float32}
    term = jnp.einsum("...i,oi->...o", x, matrix.astype(x.dtype), **exact)
    if config.per_modality_projections:
        widths = list(config.projections.values())
        term *= np.sqrt(np.repeat(widths, widths) / x.shape[-1], dtype=np.float32)
    return total + term


@jax.jit
def _finish(hidden: Array) -> Array:
    return unit_rms(hidden[0], connectors.EPS)
