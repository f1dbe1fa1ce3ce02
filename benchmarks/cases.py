"""What the benchmark can run."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Case(NamedTuple):
    function: str
    """In a module of this package. It takes a `Size` and the options, and yields rows."""
    options: Mapping[str, Any] = {}
    peers: tuple[str, ...] = ()

    @property
    def may_be_skipped(self) -> bool:
        """Peers and whole commands need packages that a stock accelerator image lacks. Our other cases must not."""
        return any(word in self.function for word in ("peers", "fastvideo", "diffusers", "transformers", "speed"))


_DIFFUSERS_STEPS = ("diffusers-step", "diffusers-compiled-step")

# In order of worth, since the time limit cuts from the end.
FIRST = {
    "self-check": Case("attention.kernels"),
    "sparse-kernels": Case("attention.sparse_kernels", {}, ("fastvideo-kernels", "fastvideo-triton-kernels")),
    "sparse-step": Case("train_step.finetune", {"sparse": True}, ("fastvideo-step", *_DIFFUSERS_STEPS)),
    "dense-step": Case("train_step.finetune", {"sparse": False}, _DIFFUSERS_STEPS),
    "fastvideo-kernels": Case("fastvideo.sparse_kernels"),
    "fastvideo-step": Case("fastvideo.train_step"),
    "diffusers-step": Case("peers.train_step"),
    "kernel-variants": Case("attention.table"),
    "few-step": Case("inference.few_step"),
    **{name: Case(f"inference.{name}", {}, (f"diffusers-{name}",)) for name in ("sampling", "decode", "encode")},
}
MORE = {
    "sparse-layer": Case("attention.layer", {"sparse": True}, ("fastvideo-layer",)),
    "fastvideo-layer": Case("fastvideo.layer"),
    "fastvideo-triton-kernels": Case("fastvideo.sparse_kernels", {"triton": True}),
    "dense-layer": Case("attention.layer", {"sparse": False}),
    "crossover": Case("attention.crossover"),
    "attention-memory": Case("attention.memory"),
    "diffusers-compiled-step": Case("peers.train_step", {"compiled": True}),
    "dmd2-iteration": Case("train_step.dmd2"),
    **{f"diffusers-{name}": Case(f"peers.{name}") for name in ("sampling", "decode", "encode")},
    "text": Case("text.encode", {"tokens": 128}, ("transformers-text",)),
    "longest-text": Case("text.encode", {"tokens": 512}, ("transformers-text",)),
    "transformers-text": Case("text.transformers_encode", {"tokens": 512}),  # it pads a shorter prompt to this
    "ltx2": Case("ltx2.train_step", {"audio": True}, ("diffusers-ltx2",)),
    "ltx2-video": Case("ltx2.train_step", {"audio": False}),
    "diffusers-ltx2": Case("ltx2.diffusers_step"),
    "streaming": Case("inference.streaming"),
    **{
        f"{name}-fp8": Case(f"inference.{name.replace('-', '_')}", {"quant": "fp8"})
        for name in ("few-step", "streaming")
    },
    "commands": Case("commands.speed"),
    "loader": Case("loader.speed"),
}
CASES = FIRST | MORE
