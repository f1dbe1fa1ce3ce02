"""LoRA files: reading the dialects of diffusers, peft, ComfyUI's nodes and FastVideo, and writing one for all."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxvideo.errors import InputError
from jaxvideo.models.blueprint import STACKED, stored_tensors
from jaxvideo.models.family import Network, TextLayer
from jaxvideo.models.lora import DOWN, UP, Change, adapter_changes
from jaxvideo.models.lora_settings import read_settings
from jaxvideo.models.tensors import TensorFiles, list_faults, without_wrappers
from jaxvideo.storage import AnyPath

logger = logging.getLogger(__name__)

# How a key may end; what it then is; and what completes its stem to the name of the tensor that it changes.
_ENDINGS = (
    (r"lora_(A|down)(\.\w+)?(?<!\.bias)(\.weight)?|lora(_linear_layer)?\.down\.weight", "down", (".weight",)),
    (r"lora_(B|up)(\.\w+)?(?<!\.bias)(\.weight)?|lora(_linear_layer)?\.up\.weight", "up", (".weight",)),
    (r"lora_B(\.\w+)?\.bias", "up_bias", (".weight",)),
    (r"(lora_)?alpha", "alpha", (".weight",)),
    (r"lora_rank", "rank", (".weight",)),
    (r"diff|w_norm", "difference", (".weight", "")),
    (r"diff_b|b_norm", "difference", (".bias",)),
    (r"diff_m", "difference", (".modulation",)),
)
_DECORATIONS = re.compile(
    r"^(lora_unet_+|lora_transformer_|lycoris_|diffusion\.model\.)|(_orig_mod|_checkpoint_wrapped_module)\."
)
# The layers through which Wan 2.1's image-to-video models see CLIP's features. No model here has them.
_CLIP_LAYERS = re.compile(r"[._]([kv]_img|add_[kv]_proj|norm_added_k)\.|(^|[._])(img_emb|image_embedder)[._]")


class _Target(NamedTuple):
    """One stored tensor of the model."""

    name: str
    layer: int | None
    shape: tuple[int, ...]
    spellings: tuple[str, ...]


def read_lora(
    path: Path,
    network: Network,
    strength: float = 1.0,
    text_layers: Mapping[str, TextLayer] | None = None,
    folder: AnyPath | None = None,
) -> list[Change]:
    """Everything that a LoRA file changes. A file with any key that does not fit the model is refused whole.

    `folder` is where the file came from, if `path` is a copy.
    """
    files, text_layers = TensorFiles(path), text_layers or {}
    of_network, of_text = (read_settings(files, folder or path.parent, part) for part in ("transformer", "connectors"))

    def read(key: str) -> np.ndarray:
        if not np.isfinite(tensor := files.read(key).astype(np.float32)).all():
            raise InputError(f"The LoRA {path} holds NaN or infinity in {key}.")
        return tensor

    changes = []
    for target, keys in _place(files, network, text_layers).items():
        if "difference" in keys:
            changes.append(Change(target.name, target.layer, (strength * read(keys["difference"]),)))
        if "down" in keys:
            down, up = (tensor.reshape(len(tensor), -1) for tensor in (read(keys["down"]), read(keys["up"])))
            if "rank" in keys and read(keys["rank"]).item() != len(down):
                raise InputError(f"The LoRA {path} has a {keys['rank']} other than its tensors' rank of {len(down)}.")
            alpha = read(keys["alpha"]).item() if "alpha" in keys else None
            layers = [spelling.removesuffix(".weight") for spelling in target.spellings]
            scale = strength * (of_text if target.name in text_layers else of_network).scale(layers, len(down), alpha)
            changes.append(Change(target.name, target.layer, (scale * up, down)))
            if "up_bias" in keys:
                bias = target.name.removesuffix("weight") + "bias"
                changes.append(Change(bias, target.layer, (scale * read(keys["up_bias"]),)))
    return changes


def lora_tensors(adapter: Mapping[str, np.ndarray], scale: float, network: Network) -> dict[str, np.ndarray]:
    """An adapter under the original names, with its scale folded into B, which every reader then gets right."""
    tensors = {}
    for name, layer, (up, down) in adapter_changes(adapter, scale):
        original = network.spellings(name.replace(STACKED, f".{layer}.")).original
        stem = "diffusion_model." + original.removesuffix(".weight")
        tensors |= {stem + DOWN: down, stem + UP: up}
    return tensors


def _place(files: TensorFiles, network: Network, text_layers: Mapping[str, TextLayer]) -> dict[_Target, dict[str, str]]:
    """For each tensor that the file changes, the key of each part of the change."""
    targets = {
        spelling.replace(".", "_"): target  # musubi-tuner writes dots as underscores
        for target in _targets(network, text_layers)
        for spelling in target.spellings
    }
    placed: dict[_Target, dict[str, str]] = defaultdict(dict)
    unplaced, for_clip = [], {key for key in files.shapes if _CLIP_LAYERS.search(key)}
    for key in (key for key in files.shapes if key not in for_clip):
        for name, part in _readings(_DECORATIONS.sub("", without_wrappers(key))):
            if (target := targets.get(name.replace(".", "_"))) and part not in placed[target]:
                placed[target][part] = key
                break
        else:
            unplaced.append(key)
    faults = {"no place for": unplaced, "incomplete": [], "made for another size": []}
    for target, keys in placed.items():
        if keys.keys() - {"difference"} and not {"down", "up"} <= keys.keys():
            faults["incomplete"] += keys.values()
        else:
            shapes = {part: files.shapes[key] for part, key in keys.items()}
            faults["made for another size"] += [
                f"{keys[part]} is {list(shapes[part])} for a tensor of {list(target.shape)}"
                for part in _misfits(shapes, target.shape)
            ]
    if found := list_faults(faults) or ("" if placed else "it holds no tensors for it"):
        raise InputError(f"The LoRA {files.path} does not fit this model; {found}. Use a LoRA made for this model.")
    if for_clip:
        logger.info("Left out %d tensors of %s: this model has no layers for CLIP features.", len(for_clip), files.path)
    return placed


def _targets(network: Network, text_layers: Mapping[str, TextLayer]) -> Iterator[_Target]:
    for name, shape in network.weight_shapes(gated=True).items():
        for layer, (stored, layer_shape) in enumerate(stored_tensors(name, shape).items()):
            yield _Target(name, layer if STACKED in name else None, layer_shape, tuple(network.spellings(stored)))
    yield from (_Target(name, None, layer.shape, layer.spellings) for name, layer in text_layers.items())


def _readings(key: str) -> Iterator[tuple[str, str]]:
    """The names of the tensors that `key` may change, each with the part that it would play."""
    for ending, part, completions in _ENDINGS:
        if found := re.fullmatch(rf"(.+)(?:\.|_(?=lora\.))(?:{ending})", key):
            yield from ((found[1] + completion, part) for completion in completions)


def _misfits(shapes: Mapping[str, tuple[int, ...]], target: tuple[int, ...]) -> list[str]:
    """Axes of length one are ignored, since files differ in them."""
    rank = shapes["down"][0] if shapes.get("down") else 1
    expected = {
        "down": (rank, math.prod(target[1:])) if len(shapes.get("down", ())) == 2 else (rank, *target[1:]),
        "up": (target[0], rank),
        "up_bias": target[:1],
        "alpha": (),
        "rank": (),
        "difference": target,
    }

    def squeezed(shape: tuple[int, ...]) -> list[int]:
        return [size for size in shape if size != 1]

    return [part for part, shape in shapes.items() if 0 in shape or squeezed(shape) != squeezed(expected[part])]
