"""What a LoRA's header, or peft's file beside it, says about how its tensors add up."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxvideo.errors import InputError
from jaxvideo.models.configs import parse_config
from jaxvideo.models.json_files import read_object
from jaxvideo.models.tensors import TensorFiles
from jaxvideo.storage import AnyPath
from jaxvideo.storage.json_text import parse_json

_PEFT_WEIGHTS, _PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"
_PEFT_ALPHA = 8
# With any of these set, peft computes something other than W x + scale B A x.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens"),
    *("arrow_config", "kasa_config", "layer_replication"),
)
# The other initialisations, such as PiSSA and OLoRA, rewrite the base's weights, which the file does not hold.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True)
class LoraSettings:
    lora_alpha: float | None = None
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    use_rslora: bool = False

    def scale(self, paths: list[str], rank: int, alpha: float | None) -> float:
        """Of the layer that has these spellings. `alpha` is its own, if the file holds one as a tensor."""
        if alpha is None:
            endings = [path.split(".", start)[-1] for path in paths for start in range(path.count(".") + 1)]
            patterns = (self.alpha_pattern or {}).items()
            alpha = next((own for pattern, own in patterns if any(map(pattern.fullmatch, endings))), self.lora_alpha)
        return 1.0 if alpha is None else alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_settings(files: TensorFiles, folder: AnyPath, component: str) -> LoraSettings:
    """For the `transformer` or the `connectors`. `folder` is where the user's file lies."""
    stored, source = _stored(files, folder, component), f"The settings of the LoRA {files.path}"
    unsupported = [key for key in _VARIANTS if stored.get(key)]
    unsupported += ["peft_type"] * (stored.get("peft_type") not in (None, "LORA"))
    unsupported += ["init_lora_weights"] * (stored.get("init_lora_weights") not in _PLAIN_STARTS)
    for key in unsupported:
        raise InputError(
            f"{source} have {key} {stored[key]!r:.80}, so it is not a plain LoRA. Merge it into its model with peft, "
            "and give that as the model."
        )
    settings = parse_config(LoraSettings, ({"lora_alpha": _PEFT_ALPHA} if "r" in stored else {}) | stored, source)
    if not all(map(math.isfinite, [settings.lora_alpha or 0, *(settings.alpha_pattern or {}).values()])):
        raise InputError(f"{source} have an alpha that is NaN or infinity.")
    return settings


def _stored(files: TensorFiles, folder: AnyPath, component: str) -> dict[str, Any]:
    """kohya's `ss_network_alpha` is not read: its files have alpha as tensors, or have it multiplied in already."""
    header = files.metadata
    if "lora_adapter_metadata" in header:  # diffusers'
        stored = _from_header(files, "lora_adapter_metadata")
        return {key.removeprefix(f"{component}."): value for key, value in stored.items()}
    if "lora_config" in header:  # finetrainers'
        return _from_header(files, "lora_config")
    if (folder / _PEFT_CONFIG).is_file() and _is_pefts(files, folder):
        return read_object(folder / _PEFT_CONFIG)
    return {"lora_alpha": header.get("lora_alpha", header.get("alpha"))}


def _is_pefts(files: TensorFiles, folder: AnyPath) -> bool:
    """Whether the config beside the file is this file's: it has peft's name, or was renamed and has peft's keys."""
    if files.path.name == _PEFT_WEIGHTS:
        return True
    return all(key.startswith("base_model.") for key in files.shapes) and not (folder / _PEFT_WEIGHTS).exists()


def _from_header(files: TensorFiles, key: str) -> dict[str, Any]:
    source = f"The {key} in the header of {files.path}"
    if not isinstance(stored := parse_json(files.metadata[key], source), Mapping):
        raise InputError(f"{source} is damaged: it is not a JSON object.")
    return dict(stored)
