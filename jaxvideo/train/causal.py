"""Whether a run's student is causal, and if so what it sees."""

from collections.abc import Collection
from typing import Any

from jaxvideo.errors import InputError
from jaxvideo.runs.record import Causal, SamplingRecord
from jaxvideo.train.cast import Cast
from jaxvideo.train.config import CausalAttention, RunConfig
from jaxvideo.train.methods import Method

_KEYS = set(CausalAttention.model_fields)
_DEFAULTS: dict[str, Any] = {"num_frames_per_block": 3, "local_attn_size": -1}


def make_causal(
    config: RunConfig,
    method: Method,
    cast: Cast,
    record: SamplingRecord,
    latent_shapes: Collection[tuple[int, ...]],
    earlier: RunConfig | None,
) -> tuple[SamplingRecord, dict[str, Any]]:
    """The student's record under this method, and the keys of the config that follow from it."""
    _check_roles(method, cast)
    geometry = cast["student"].family.geometry
    asked = config.pipeline.dit_config.model_dump(include=_KEYS, exclude_none=True)
    if method.causal_settings is None:
        if given := [key for key, value in asked.items() if value not in (-1, 0, "absolute")]:
            raise InputError(f"pipeline.dit_config.{given[0]} is set, but the method is not causal. Remove it.")
        return record, {}

    inherited = record.causal.model_dump(include=_KEYS) if record.causal else _DEFAULTS
    settings = inherited | asked | method.causal_settings
    sampled = geometry.latent_shape(record.num_frames, record.height, record.width)[1]
    trained = max((shape[1] for shape in latent_shapes), default=config.training.data.num_latent_t or sampled)
    sampled += -sampled % settings["num_frames_per_block"]  # the default length must split into blocks
    if settings["local_attn_size"] == -1:  # a longer video then slides a window as long as the clips that it knows
        begun = (earlier and earlier.pipeline.dit_config.local_attn_size) or 0  # the default length may have changed
        settings |= {"local_attn_size": begun if begun >= trained else max(trained, sampled), "sink_size": 0}
    causal = Causal.parse(settings, "pipeline.dit_config")
    filled = {f"pipeline.dit_config.{key}": getattr(causal, key) for key in _KEYS}
    filled["training.data.num_latent_t"] = trained
    frames, *_ = geometry.clip_size((sampled, 1, 1))
    return record.changed("The run's settings", causal=causal, num_frames=frames), filled


def _check_roles(method: Method, cast: Cast) -> None:
    family, record = cast["student"]
    if method.causal_settings is None:
        if record.causal:
            raise InputError(f"models.student is causal, which {method.target} would undo. Use a causal method.")
    elif family.boundary or family.image_input == "channels":
        raise InputError("models.student: a causal method needs a text-to-video model with one expert.")
    for role, player in cast.items():
        if role not in ("student", *method.preparing_roles) and player.record.causal:
            raise InputError(f"The {role} must be bidirectional, not causal. Set models.{role}.init_from.")
