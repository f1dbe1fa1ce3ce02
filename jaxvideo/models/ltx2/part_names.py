"""diffusers' name for each tensor of the parts round the transformer, given that name or Lightricks'.

FastVideo's repositories keep Lightricks' names. Only names differ: nothing is transposed or split.
"""

import re
from collections.abc import Mapping

STATISTICS = ("latents_mean", "latents_std")

_STATISTICS = {
    "per_channel_statistics.mean-of-means": "latents_mean",
    "per_channel_statistics.std-of-means": "latents_std",
}
_VOCODER = {
    "ups": "upsamplers",
    "resblocks": "resnets",
    "conv_pre": "conv_in",
    "conv_post": "conv_out",
    "act_post": "act_out",
    "downsample.lowpass": "downsample",
}
_CONNECTORS = {
    "feature_extractor.": "",
    "aggregate_embed": "text_proj_in",
    "video_aggregate_embed": "video_text_proj_in",
    "audio_aggregate_embed": "audio_text_proj_in",
    "embeddings_connector": "video_connector",
    "audio_embeddings_connector": "audio_connector",
    "transformer_1d_blocks": "transformer_blocks",
    "q_norm": "norm_q",
    "k_norm": "norm_k",
}
_VAE_BLOCK = re.compile(r"(encoder\.down|decoder\.up)_blocks\.(\d+)\.(res_blocks|conv)\.(.*)")
_GEMMA_WRAPPERS = re.compile(r"^((base_text_encoder|language_model|model)\.)*")


def video_vae(name: str, levels: int) -> str:
    """Lightricks numbers residual blocks and resamplers in one list. `levels` counts the encoder's resamplers."""
    if not (match := _VAE_BLOCK.fullmatch(name)):
        return _STATISTICS.get(name, name)
    half, number, kind, rest = match.groups()
    is_encoder = half == "encoder.down"
    level = int(number) // 2 if is_encoder else (int(number) - 1) // 2
    if kind == "conv":
        return f"{half}_blocks.{level}.{'down' if is_encoder else 'up'}samplers.0.conv.{rest}"
    if level == (levels if is_encoder else -1):
        return f"{half.partition('.')[0]}.mid_block.resnets.{rest}"
    return f"{half}_blocks.{level}.resnets.{rest}"


def audio_vae(name: str) -> str:
    return _STATISTICS.get(name, name)


def is_spare_statistic(name: str) -> bool:
    """Lightricks stores more of them than normalising uses."""
    return name.startswith("per_channel_statistics.")


def vocoder(name: str) -> str:
    return _replace_words(name, _VOCODER)


def connectors(name: str) -> str:
    return _replace_words(name, _CONNECTORS)


def connectors_in_loras(name: str) -> tuple[str, ...]:
    """What diffusers' LoRAs and Lightricks' call the connectors' tensor that diffusers calls `name`."""
    theirs = _replace_words(name, {ours: theirs for theirs, ours in _CONNECTORS.items() if ours})
    if "aggregate_embed" in theirs:
        theirs = f"text_embedding_projection.{theirs}"
    return f"connectors.{name}", re.sub(r"^embeddings_", "video_embeddings_", theirs)


def gemma(name: str) -> str:
    """Without the prefixes that transformers' classes and versions put before the language model."""
    return _GEMMA_WRAPPERS.sub("", name)


def _replace_words(name: str, table: Mapping[str, str]) -> str:
    for theirs, ours in table.items():
        name = re.sub(rf"\b{re.escape(theirs)}\b", ours, name)
    return name
