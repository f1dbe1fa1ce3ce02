"""Filling in what a run file leaves to the model, and deciding whether a stored run is the same run."""

import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from jaxvideo.errors import InputError, blaming
from jaxvideo.models.family import Family
from jaxvideo.runs.record import SamplingRecord
from jaxvideo.storage import AnyPath, locate
from jaxvideo.train.cast import Cast
from jaxvideo.train.causal import make_causal
from jaxvideo.train.config import FIRST_FRAME_CHANCE, TILE_OF_SIZE, Models, RunConfig
from jaxvideo.train.config_file import LORA_LEARNING_RATE, as_tree, overridden
from jaxvideo.train.idle_keys import check_keys_are_used
from jaxvideo.train.key_paths import peek
from jaxvideo.train.methods import Method
from jaxvideo.train.schedules import WITH_WARMUP, default_ema_decay

logger = logging.getLogger(__name__)

# None of these changes what a step computes. The global batch, which FastVideo's keys feed, is compared by itself.
_MAY_CHANGE = (
    *(f"models.{role}.flow_shift" for role in Models.model_fields),
    "method.sampling_steps",
    "method.teacher_path_cache",
    "training.attention_kernel",
    "training.loop.",
    "training.distributed.",
    "training.data.data_path",  # the data is compared by its contents
    "training.data.train_batch_size",
    "training.data.dataloader_num_workers",
    "training.model.enable_gradient_checkpointing_type",
    "training.vsa.tile_size",
    "training.checkpoint.",
    "training.tracker.",
    "training.performance.",
    "callbacks.validation.",
    "callbacks.collapse_watch.",
)


def as_begun(config: RunConfig, earlier: RunConfig | None) -> RunConfig:
    """A run that began with a LoRA's rank beside `enable: false` goes on without the LoRA that the rank now implies."""
    begun, kept = earlier.models.by_role if earlier else {}, {}
    for role, model in config.models.by_role.items():
        is_implied = model.lora.enable and "enable" not in model.lora.model_fields_set
        if is_implied and role in begun and begun[role].lora == model.lora.model_copy(update={"enable": False}):
            logger.warning("The %s of this run began with every weight training, and goes on so.", role)
            kept[f"models.{role}.lora.enable"] = False
    rate = config.training.optimizer.learning_rate
    if earlier and "models.student.lora.enable" in kept and rate == LORA_LEARNING_RATE:
        return overridden(config, kept | {"training.optimizer.learning_rate": earlier.training.optimizer.learning_rate})
    return overridden(config, kept) if kept else config


def with_roles(config: RunConfig, method: Method) -> RunConfig:
    """With exactly the method's roles. One that the file leaves out starts as the student does."""
    named = config.models.by_role
    for role in named.keys() - set(method.roles):
        raise InputError(f"models.{role} is set, but the method {method.target} has no {role}. Remove it.")
    return overridden(config, {f"models.{role}": {} for role in method.roles if role not in named})


def resolve_alone(config: RunConfig, method: Method, earlier: RunConfig | None = None) -> RunConfig:
    """Fill in what follows from the file itself. A resumed run keeps the EMA decay and the ramps that it began with."""
    filled: dict[str, Any] = {"training.data.global_batch_size": config.training.global_batch_size}
    if config.callbacks.ema and config.callbacks.ema.decay is None:
        recorded = earlier and earlier.callbacks.ema
        default = method.default_ema_decay or default_ema_decay(config.training.loop.max_train_steps)
        filled["callbacks.ema.decay"] = recorded.decay if recorded else default
    optimizer, ramp = config.training.optimizer, config.training.vsa.ramp
    begun_flat = earlier and earlier.training.optimizer.lr_scheduler in WITH_WARMUP
    if optimizer.lr_warmup_steps and optimizer.lr_scheduler in WITH_WARMUP and not begun_flat:
        filled["training.optimizer.lr_scheduler"] = WITH_WARMUP[optimizer.lr_scheduler]
        if (critics := getattr(config.method, "fake_score_lr_scheduler", None)) in WITH_WARMUP:
            filled["method.fake_score_lr_scheduler"] = WITH_WARMUP[critics]
    if earlier and method.frozen_roles and ramp and ramp[1] == 1 and earlier.training.vsa.decay_interval_steps == 0:
        filled["training.vsa.decay_interval_steps"] = 0
    return overridden(with_roles(config, method), filled)


def resolve(
    config: RunConfig,
    method: Method,
    cast: Cast,
    earlier: RunConfig | None,
    latent_shapes: Collection[tuple[int, ...]] = (),
    clip_settings: Mapping[str, Any] | None = None,
) -> tuple[RunConfig, SamplingRecord]:
    """The config with the models' own defaults in place, and the student's record before the method changes it.

    `clip_settings` are the size and the rate that the data was preprocessed at.
    """
    check_keys_are_used(config, method, cast["student"].record, lambda key: _is_unchanged(key, config, earlier))
    (family, base), data, vsa = cast["student"], config.training.data, config.training.vsa
    if latent_shapes and clip_settings:
        base = base.changed("The dataset's settings", **clip_settings)
    if earlier:
        base = _with_defaults_of(earlier, base, cast["student"].family, makes_samples=not latent_shapes)
    frames = data.num_frames or (data.num_latent_t and family.geometry.clip_size((data.num_latent_t, 1, 1))[0])
    size = {"num_frames": frames or None, "height": data.num_height or None, "width": data.num_width or None}
    with blaming("training.data"):
        family.geometry.check(**size)
    sparsity = base.sparsity if vsa.sparsity is None else vsa.sparsity
    record = base.changed(
        "The run's settings",
        shift=config.asked_shift,
        tile=vsa.tile or (vsa.tile_size and TILE_OF_SIZE[vsa.tile_size]),
        quant=config.pipeline.dit_config.quant_config,
        **size,
    ).model_copy(update={"sparsity": sparsity if sparsity or family.has_gate else None})
    filled: dict[str, Any] = {
        "pipeline.flow_shift": record.shift,
        "training.vsa.sparsity": record.sparsity or 0.0,
        "training.vsa.tile": record.tile,
    }
    asked_frames = family.geometry.latent_shape(record.num_frames, record.height, record.width)[1]
    record, of_causal = make_causal(config, method, cast, record, latent_shapes, earlier)
    with blaming("training.data"):
        record.check_size(family.geometry)
    filled |= of_causal
    chance = config.training.model.first_frame_conditioning_p
    if family.image_input == "frame" and not method.frozen_roles:
        filled["training.model.first_frame_conditioning_p"] = FIRST_FRAME_CHANCE if chance is None else chance
    elif chance:
        raise InputError(
            "training.model.first_frame_conditioning_p is for finetuning Wan 2.2 TI2V or LTX-2. Remove it."
        )
    if family.traits.density and config.models.student.timestep_uniform_prob is None:
        filled["models.student.timestep_uniform_prob"] = family.traits.density.uniform_share
    if not latent_shapes:  # the run makes its own samples, of this size
        filled |= {"training.data.num_height": record.height, "training.data.num_width": record.width}
        filled["training.data.num_latent_t"] = data.num_latent_t or asked_frames
    for role, model in config.models.by_role.items():
        if _is_folder(path := locate(model.init_from), cast[role].family):
            filled[f"models.{role}.init_from"] = str(path.resolve())
        if override := model.transformer_override_safetensor:
            filled[f"models.{role}.transformer_override_safetensor"] = str(locate(override).resolve())
    return resolve_alone(overridden(config, filled), method, earlier), record


def check_same_run(config: RunConfig, earlier: RunConfig, folder: AnyPath) -> None:
    now, before = dict(_flatten(as_tree(config))), dict(_flatten(as_tree(earlier)))
    rates = ("training.optimizer.learning_rate", "method.fake_score_learning_rate")
    free = _MAY_CHANGE + (rates if config.training.checkpoint.reset_lr_on_resume else ())
    changed = [key for key in before | now if now.get(key) != before.get(key) and not key.startswith(free)]
    if changed:
        differences = "; ".join(
            f"{key} was {before.get(key, 'unset')} and is {now.get(key, 'unset')}" for key in changed
        )
        reset = " To go on at a new rate, set training.checkpoint.reset_lr_on_resume." if {*rates} & {*changed} else ""
        raise InputError(
            f"{folder} holds a run with other settings: {differences}. "
            f"Restore them to resume, or set training.checkpoint.output_dir to a new folder.{reset}"
        )


def _is_unchanged(key: str, config: RunConfig, earlier: RunConfig | None) -> bool:
    """Whether a run that has begun had this setting. `check_same_run` sees to those that may not change."""
    if earlier is None:
        return False
    return not key.startswith(_MAY_CHANGE) or peek(as_tree(config), key) == peek(as_tree(earlier), key)


def _with_defaults_of(
    earlier: RunConfig, base: SamplingRecord, family: Family, *, makes_samples: bool
) -> SamplingRecord:
    """What a run took from its model when it began stays, even if more is known of that model by now."""
    data = earlier.training.data
    size = {"height": data.num_height or None, "width": data.num_width or None} if makes_samples else {}
    if makes_samples and data.num_latent_t and not data.num_frames:
        size["num_frames"] = family.geometry.clip_size((data.num_latent_t, 1, 1))[0]
    sparsity = earlier.training.vsa.sparsity if base.sparsity else None
    return base.changed("The run's settings", shift=earlier.pipeline.flow_shift, sparsity=sparsity, **size)


def _is_folder(path: AnyPath, family: Family) -> bool:
    return path.exists() and (path == path.absolute() or str(path) != family.folder.name)  # else a built-in name


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
