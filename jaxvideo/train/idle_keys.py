"""Keys that a run would not use. They are refused unless they hold their defaults, so that none is silently ignored."""

import functools
import itertools
import logging
import operator
from collections.abc import Callable, Iterator
from typing import Any

from jaxvideo.errors import InputError
from jaxvideo.runs.record import SamplingRecord
from jaxvideo.train.config import FIRST_FRAME_CHANCE, VALIDATION_KEYS_OF, RunConfig
from jaxvideo.train.methods import Method

logger = logging.getLogger(__name__)

Idle = Iterator[tuple[str, str]]
"""Dotted keys, each with what it lacks in this run."""

# The defaults that resolving writes out, and FastVideo's where they differ from ours.
_OTHER_DEFAULTS: dict[str, tuple[Any, ...]] = {
    "training.optimizer.lr_num_cycles": (0,),
    "training.optimizer.lr_power": (0,),
    "training.optimizer.min_lr_ratio": (0,),
    "training.distributed.hsdp_replicate_dim": (1,),
    "training.vsa.tile": ((4, 4, 4),),
    "training.vsa.tile_size": (64, 256),
    "training.vsa.decay_rate": (0, 0.01),
    "training.vsa.decay_interval_steps": (0, 1),
    "training.model.first_frame_conditioning_p": (0, FIRST_FRAME_CHANCE),
    "pipeline.dit_config.sink_size": (0,),
    "callbacks.collapse_watch.every_steps": (0,),
}
_SCHEDULERS_OF = {
    "lr_num_cycles": ("cosine_with_restarts",),
    "lr_power": ("polynomial",),
    "min_lr_ratio": ("cosine_with_min_lr",),
    "lr_gamma": ("multistep", "piecewise_constant"),
}
_SCHEME_OF = {"logit_mean": "logit_normal", "logit_std": "logit_normal", "mode_scale": "mode"}


def check_keys_are_used(
    config: RunConfig, method: Method, student: SamplingRecord, is_spared: Callable[[str], bool]
) -> None:
    """`student` is the record of the model that the student starts from."""
    run = config.model_copy(update={"method": method})
    idle = *_of_method(run), *_of_training(run, student), *_of_outputs(run)
    if refused := [f"{key} {lack}" for key, lack in idle if _is_given(run, key) and not is_spared(key)]:
        raise InputError(f"{'; '.join(refused)}. Remove what this run would not use.")
    noted = [(key, why) for key, why in _only_noted(run, student) if _is_given(run, key)]
    for why, group in itertools.groupby(noted, operator.itemgetter(1)):
        logger.info("These keys change nothing, as %s: %s.", why, ", ".join(key for key, _ in group))


def _is_given(config: RunConfig, key: str) -> bool:
    *sections, name = key.split(".")
    section: Any = functools.reduce(getattr, sections, config)
    return getattr(section, name) not in (type(section).model_fields[name].default, *_OTHER_DEFAULTS.get(key, ()))


def _each(section: str, names: tuple[str, ...], lack: str) -> Idle:
    return ((f"{section}.{name}", lack) for name in names)


def _of_method(config: RunConfig) -> Idle:
    method, model = config.method, config.training.model
    yield from ((f"method.{name}", lack) for name, lack in method.idle_keys().items())
    for name in ("weighting_scheme", "precondition_outputs", "first_frame_conditioning_p", *_SCHEME_OF):
        if name not in method.model_keys:
            hint = " (a method of your own lists the keys that it reads in model_keys)" * (method.target == "custom")
            yield f"training.model.{name}", f"is not read by the method {method.target}{hint}"
        elif _SCHEME_OF.get(name, model.weighting_scheme) != model.weighting_scheme:
            yield f"training.model.{name}", f"needs weighting_scheme {_SCHEME_OF[name]}"
    if method.teacher_guidance("") is None:
        yield from _each(
            "callbacks.collapse_watch", ("every_steps", "least_ratio"), "is for dmd2, self_forcing and pcm"
        )
    for role in method.preparing_roles:
        yield f"models.{role}.lora.enable", f"is for a role that trains, and the {role} does not"
        if config.models.by_role[role].frozen_dtype != config.models.student.frozen_dtype:  # or it was inherited
            yield f"models.{role}.frozen_dtype", f"is for roles in the training step, and the {role} only prepares"


def _of_training(config: RunConfig, student: SamplingRecord) -> Idle:
    training, method = config.training, config.method
    schedulers = {
        method.optimiser_changes(role).get("lr_scheduler") or training.optimizer.lr_scheduler for role in method.roles
    }
    for name, users in _SCHEDULERS_OF.items():
        if schedulers.isdisjoint(users):
            yield f"training.optimizer.{name}", f"needs lr_scheduler {' or '.join(users)}"
    if training.vsa.sparsity is None and student.sparsity is None:  # a sparsity of 0 switches a recipe's keys off
        names = "tile", "tile_size", "decay_rate", "decay_interval_steps"
        yield from _each("training.vsa", names, "needs training.vsa.sparsity")
    window = config.pipeline.dit_config.local_attn_size
    if method.causal_settings is not None and (window == -1 or (window is None and not student.causal)):
        yield "pipeline.dit_config.sink_size", "needs a local_attn_size, which frames can drop out of"


def _of_outputs(config: RunConfig) -> Idle:
    saving, validation = config.training.checkpoint, config.callbacks.validation
    if not saving.training_state_checkpointing_steps:
        yield "training.checkpoint.checkpointing_start_step", "needs training_state_checkpointing_steps"
    if not saving.save_inference_checkpoint_on_validation:
        names = "inference_checkpoint_dtype", "inference_checkpoints_total_limit"
        yield from _each("training.checkpoint", names, "needs save_inference_checkpoint_on_validation")
    if validation is None:
        yield "training.checkpoint.save_inference_checkpoint_on_validation", "needs callbacks.validation"
    for source, names in VALIDATION_KEYS_OF.items():
        if validation and getattr(validation, source) is None:
            yield from _each("callbacks.validation", names, f"needs callbacks.validation.{source}")


def _only_noted(config: RunConfig, student: SamplingRecord) -> Idle:
    """FastVideo's files and the recipes carry these beside the keys that win over them. None bears on the result."""
    training, distributed = config.training, config.training.distributed
    trained = student.model_copy(update=config.method.sampling(student.shift, 0))
    if config.callbacks.validation and trained.timesteps:
        as_trained = {
            "guidance_scale": trained.guidance,
            "sampling_steps": (trained.steps,),
            "sampling_timesteps": trained.timesteps,
        }
        names = "guidance_scale", "sampling_timesteps", *["sampling_steps"] * trained.has_fixed_steps
        differing = (name for name in names if getattr(config.callbacks.validation, name) != as_trained.get(name))
        yield from _each("callbacks.validation", tuple(differing), "a distilled student samples as it trains")
    if "wandb" not in training.tracker.trackers:
        yield from _each("training.tracker", ("project_name", "run_name", "entity"), "wandb is not among the trackers")
    if training.data.global_batch_size:
        yield "training.distributed.num_gpus", "global_batch_size is given"
    if distributed.mesh:
        names = "sp_size", "hsdp_shard_dim", "hsdp_replicate_dim", "strategy"
        yield from _each("training.distributed", names, "mesh is given")
    elif distributed.strategy == "ddp":
        yield from _each("training.distributed", ("hsdp_shard_dim", "hsdp_replicate_dim"), "strategy is ddp")
    elif distributed.hsdp_shard_dim:
        yield "training.distributed.hsdp_replicate_dim", "hsdp_shard_dim is given"
