"""One prompt through UMT5 at its real width, from its words to its embedding on the host, beside transformers."""

import contextlib
import dataclasses
import functools
import json
import tempfile
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.sizes import SIZES, Size
from benchmarks.timing import measure
from jaxvideo.hardware import compute_dtype
from jaxvideo.models import t5
from jaxvideo.models.tensors import write_tensors
from jaxvideo.models.text import Ids, T5TextEncoder
from jaxvideo.models.wan.transformer import TEXT_LENGTH


class _Encoder(T5TextEncoder):
    def tokenize(self, prompts: Sequence[str]) -> list[Ids]:
        """These prompts are clean already, and cleaning needs ftfy, which a stock image lacks."""
        return [tuple(found.ids) for found in self._tokenizer.encode_batch(list(prompts))]


def encode(size: Size, tokens: int) -> Iterator[dict[str, Any]]:
    with random_encoder(size) as encoder:
        yield measure(lambda: encoder([prompt_of(tokens)]), size.repeats) | {"backend": "xla"}


def transformers_encode(size: Size, tokens: int) -> Iterator[dict[str, Any]]:
    """Padded to 512 tokens, as diffusers' pipeline pads it."""
    import torch
    import transformers

    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    config, tokenizer = dataclasses.asdict(_config(size)), _tokenizer()
    del config["model_type"]
    tokenizer.enable_padding(length=TEXT_LENGTH)
    with torch.device(device):
        model: Any = transformers.UMT5EncoderModel(transformers.UMT5Config(**config))
    model.to(dtype).eval()

    @torch.no_grad()
    def run() -> object:
        found = tokenizer.encode(prompt_of(tokens))
        ids, mask = torch.tensor([[found.ids], [found.attention_mask]], device=device)
        return model(ids, mask).last_hidden_state[0, :tokens].float().cpu()

    versions = {
        "backend": "transformers",
        "device": device,
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    yield measure(run, size.repeats) | versions


def _config(size: Size) -> t5.T5Config:
    """As deep as the size's transformer, up to the real 24 layers. The vocabulary's size costs no time."""
    width = 64 if size == SIZES["smoke"] else 4096
    return t5.T5Config(
        "umt5", TEXT_LENGTH, width, 64, width * 5 // 2, width // 64, min(24, size.model.num_layers), "gated-gelu"
    )


def prompt_of(tokens: int) -> str:
    return " ".join(map(str, range(tokens)))


def _tokenizer() -> Tokenizer:
    tokenizer = Tokenizer(models.WordLevel({str(number): number for number in range(TEXT_LENGTH)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return tokenizer


@contextlib.contextmanager
def random_encoder(size: Size) -> Generator[T5TextEncoder]:
    config, dtype, rng = _config(size), compute_dtype(), np.random.default_rng(0)
    random = functools.cache(lambda shape: (0.02 * rng.standard_normal(shape, np.float32)).astype(dtype))
    with tempfile.TemporaryDirectory() as name:
        write_tensors(folder := Path(name), ((key, random(shape)) for key, shape in t5.stored_shapes(config).items()))
        (folder / "config.json").write_text(json.dumps(dataclasses.asdict(config)))
        _tokenizer().save(str(folder / "tokenizer.json"))
        with mock.patch.object(t5.T5Config, "from_json", return_value=config):  # checking the file needs pydantic
            encoder = _Encoder(folder, folder, dtype)
        yield encoder
