"""Keys that FastVideo's run files carry and our types do not: translated, noted or refused, but never ignored."""

import logging
import re
from typing import Any

import pydantic

from jaxvideo.errors import InputError, blaming
from jaxvideo.train.config import RunConfig
from jaxvideo.train.key_paths import Tree, check_places, peek, pop, put
from jaxvideo.train.methods import METHODS

logger = logging.getLogger(__name__)

_METHODS: dict[str, dict[str, Any]] = {
    "fine_tuning.finetune.FineTuneMethod": {"_target_": "finetune"},
    "fine_tuning.dfsft.DiffusionForcingSFTMethod": {"_target_": "diffusion_forcing"},
    "fine_tuning.tfsft.TeacherForcingSFTMethod": {"_target_": "teacher_forcing"},
    "distribution_matching.dmd2.DMD2Method": {"_target_": "dmd2"},
    "distribution_matching.self_forcing.SelfForcingMethod": {"_target_": "self_forcing"},
    "knowledge_distillation.kd.KDMethod": {"_target_": "kd"},
    "knowledge_distillation.kd.KDCausalMethod": {"_target_": "kd", "causal": True},
}
_CALLBACKS = {
    "grad_clip.GradNormClipCallback": "grad_clip",
    "ema.EMACallback": "ema",
    "validation.ValidationCallback": "validation",
}
_WAN, _CAUSAL_WAN, _LTX2 = (
    f"fastvideo.train.models.{name}" for name in ("wan.WanModel", "wan.WanCausalModel", "ltx2.LTX2Model")
)
_PIPELINES = (
    "wan.wan_pipeline.WanPipeline",
    "wan.wan_dmd_pipeline.WanDMDPipeline",
    "wan.wan_i2v_pipeline.WanImageToVideoPipeline",
    "wan.wan_causal_pipeline.WanCausalPipeline",
    "wan.wan_causal_dmd_pipeline.WanCausalDMDPipeline",
    "ltx2.ltx2_pipeline.LTX2Pipeline",
)
_SPARSE_BACKEND = "VIDEO_SPARSE_ATTN"
_ROLES, _SCORERS = ("student", "teacher", "critic"), ("teacher", "critic")
_BLOCK, _FIRST_FRAME = "pipeline.dit_config.num_frames_per_block", "training.model.first_frame_conditioning_p"
_REMAT, _PACKING = "enable_gradient_checkpointing_type", "training.data.cross_sample_sequence_packing"


def _each(section: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{section}.{name}" for name in names)


def _of_roles(name: str, roles: tuple[str, ...] = _ROLES) -> tuple[str, ...]:
    return tuple(f"models.{role}.{name}" for role in roles)


_SYNONYMS = {
    _BLOCK: ("method.chunk_size", "method.num_frames_per_block", "models.student.num_frames_per_block"),
    _FIRST_FRAME: tuple(f"{place}ltx2_first_frame_conditioning_p" for place in ("training.model.", "training.", "")),
}

# Keys, the values that say what jaxvideo does anyway, and the answer to any other value.
_LIMITED: tuple[tuple[tuple[str, ...], tuple[Any, ...], str], ...] = (
    (
        ("models.student._target_",),
        (_WAN, _CAUSAL_WAN, _LTX2, "wan", "ltx2"),
        "jaxvideo trains Wan and LTX-2. For those this key may be left out.",
    ),
    (_of_roles("_target_", _SCORERS), (_WAN, _LTX2, "wan", "ltx2"), "This role takes a bidirectional model."),
    (_each("models", "ema", "old", "reference"), (), "No method here has this role. Remove it."),
    (_of_roles("trainable", ("student", "critic")), (True,), "This role always trains. Remove it."),
    (("models.teacher.trainable",), (False,), "The teacher is always frozen. Remove it."),
    (_of_roles("disable_custom_init_weights"), (True, False), "Use true or false."),
    (
        _of_roles("attention_backend"),
        ("FLASH_ATTN", "TORCH_SDPA", _SPARSE_BACKEND),
        "Attention is dense, or sparse by training.vsa.sparsity. Remove it.",
    ),
    (("training.distributed.tp_size",), (1,), "There is no tensor parallelism. Use sp_size or hsdp_shard_dim."),
    (
        ("training.data.preprocessed_data_type",),
        ("t2v", "i2v", "t2va", "text_only"),
        "Use data of type t2v, i2v, t2va or text_only.",
    ),
    (
        _each("training.data", "fixed_sequence_capacities", "max_presentation_tokens")
        + _each(_PACKING, "enabled", "max_joint_tokens", "max_samples_per_pack"),
        (False, []),
        "Sequences are not packed, and text is cut at the model's own limit. Remove it.",
    ),
    (("training.checkpoint.inference_checkpoint_role",), ("student",), "Only the student is exported. Remove it."),
    (
        ("training.checkpoint.inference_base_model_revision", "training.vsa.ref_keep_rate"),
        ("",),
        "It is for MiniMax-H3, which is not ported. Remove it.",
    ),
    (("training.model.moba_config",), ({},), "VMoBA is not ported. Use training.vsa.sparsity."),
    (
        ("training.dit_precision",),
        ("fp32", "bf16", "fp16"),
        "Weights that train are always float32. Remove it.",
    ),
    (
        _each("pipeline.dit_config", "r_embedder", "r_embedder_fusion", "r_embedder_gate_value")
        + _each("pipeline.dit_config", "r_embedder_deltatime_type"),
        (False,),
        "It is for AnyFlow, which is not ported. Remove it.",
    ),
    (
        ("callbacks.validation.pipeline_target",),
        tuple(f"fastvideo.pipelines.basic.{name}" for name in _PIPELINES),
        "Validation samples as the trained model will. Remove it.",
    ),
    (
        _each("callbacks.validation", "attn_qat_infer", "overlay_actions", "metrics"),
        (False, {}, {"enabled": False}),
        "Validation only samples videos and takes a loss. Remove it.",
    ),
    (("callbacks.validation.keyboard_value_scale",), (1.0,), "No model here takes actions. Remove it."),
)

# None of these changes what a step computes here. Those that are limited too get here only with a harmless value.
_MEANINGLESS = (
    *_of_roles("attention_backend"),
    *_of_roles(_REMAT, _SCORERS),
    *_of_roles("num_frames_per_block", _SCORERS),
    "method.attn_kind",
    "training.dit_precision",
    "training.distributed.pin_cpu_memory",
    *_each("training.data", "preprocessed_data_type", "native_shape_bucketing", "require_existing_parquet_cache"),
    *_each("training.data", "dataloader_type", "streaming_manifest_path", "streaming_read_batch_size"),
    "training.data.streaming_shuffle_row_groups",
    "training.optimizer.fused",
    "training.loop.fsdp_defer_backward_finalize",
    "training.checkpoint.require_complete_training_checkpoint",
    "training.performance.enabled",
    "training.vsa.cache_tile_buf",
    *_each("training.model", "enable_torch_compile", "compile_train_fn", "torch_compile_kwargs"),
    *_each("training.model", "allow_low_precision_master_weights", "minimax_h3_activation_offload_min_tokens"),
    *_each("training.model", "minimax_h3_student_compile", "minimax_h3_compile_limit_fallback"),
    "training.model.minimax_h3_accumulated_recompile_limit",
    "callbacks.grad_clip.log_grad_norms",
    *_each("callbacks.validation", "pipeline_target", "offload_training_state", "unload_pipeline_after_validation"),
    *_each("callbacks.validation", "text_encoder_cpu_offload", "vae_cpu_offload"),
)

FASTVIDEO_KEYS = (
    *(key for keys in _SYNONYMS.values() for key in keys),
    *(key for keys, _, _ in _LIMITED for key in keys),
    *_MEANINGLESS,
    f"models.student.{_REMAT}",
    "training.model_path",
)


def parse_run(tree: Tree, source: str) -> RunConfig:
    """Validate a run file's tree, which is used up. A `_target_` is looked up, never imported."""
    student_class, backend = peek(tree, "models.student._target_"), peek(tree, "models.student.attention_backend")
    with blaming(source):
        noted = _translate(tree, student_class)
        check_places(tree, FASTVIDEO_KEYS)
    config = RunConfig.parse(tree, source)
    with blaming(source):
        _check_attention(config, student_class, backend)
    if noted:
        logger.info("These keys have no meaning here and change nothing: %s.", ", ".join(noted))
    return config


def _translate(tree: Tree, student_class: str | None) -> list[str]:
    """Leave only our keys in the tree, and return those that had no meaning."""
    _name_method(tree)
    _name_callbacks(tree)
    for keys, accepted, answer in _LIMITED:
        for key in keys:
            if (value := peek(tree, key)) is not None and not any(_equals(value, one) for one in accepted):
                raise InputError(f"{key}: {value!s:.100} is not supported. {answer}")
    if "nvfp4" in (quant := str(peek(tree, "pipeline.dit_config.quant_config"))).lower():
        raise InputError(f"pipeline.dit_config.quant_config: {quant:.100} is not supported. Use fp8 or int8.")
    _check_paths(tree, student_class)
    _move_keys(tree, student_class)
    noted = [key for key in _MEANINGLESS if peek(tree, key) is not None]
    for key in FASTVIDEO_KEYS:
        pop(tree, key)
    if not peek(tree, _PACKING):
        pop(tree, _PACKING)
    return noted


def _name_method(tree: Tree) -> None:
    if (target := peek(tree, "method._target_")) is None:
        return
    ours = _METHODS.get(str(target).removeprefix("fastvideo.train.methods."), {"_target_": str(target)})
    if ours["_target_"] not in METHODS:
        raise InputError(f"method._target_: '{target}' is not supported. Use one of: {', '.join(METHODS)}.")
    tree["method"] |= ours


def _name_callbacks(tree: Tree) -> None:
    """A callback with a `_target_` may have any name."""
    callbacks = tree["callbacks"] if isinstance(tree.get("callbacks"), dict) else {}
    for name, keys in list(callbacks.items()):
        if (target := pop(keys, "_target_")) is None:
            continue
        if (ours := _CALLBACKS.get(str(target).removeprefix("fastvideo.train.callbacks."))) is None:
            raise InputError(f"callbacks.{name}._target_: '{target}' is not supported. Remove this callback.")
        if ours != name and ours in callbacks:
            raise InputError(f"callbacks.{name} and callbacks.{ours} are of one kind. Keep one of them.")
        callbacks[ours] = callbacks.pop(name)


def _check_paths(tree: Tree, student_class: str | None) -> None:
    student = str(peek(tree, "models.student.init_from"))
    if (shared := peek(tree, "training.model_path")) and str(shared).rstrip("/") != student.rstrip("/"):
        raise InputError(
            f"training.model_path: {shared} is not the student's model, which supplies every component. Give it as "
            "models.student.init_from, and other transformer weights as transformer_override_safetensor."
        )
    if student_class == _WAN and re.search("turbodiffusion|turbowan", student.lower()):
        raise InputError(f"models.student.init_from: {student} needs SLA attention, which is not ported.")
    if re.search(r"(^|/)checkpoint-\d+/?$", resumed := str(peek(tree, "training.checkpoint.resume_from_checkpoint"))):
        raise InputError(
            f"training.checkpoint.resume_from_checkpoint: {resumed} is a PyTorch checkpoint. Export it with FastVideo, "
            "and start from that with models.student.init_from."
        )


def _move_keys(tree: Tree, student_class: str | None) -> None:
    for ours, theirs in _SYNONYMS.items():
        given = {key: value for key in (ours, *theirs) if (value := peek(tree, key)) is not None}
        if len(set(map(str, given.values()))) > 1:
            raise InputError(" but ".join(f"{key} is {value}" for key, value in given.items()) + ". Keep one of them.")
        for value in given.values():
            put(tree, ours, value)
    if student_class == _LTX2 and peek(tree, _FIRST_FRAME) is None:
        put(tree, _FIRST_FRAME, 0)  # that class never starts from an image
    if remat := peek(tree, f"models.student.{_REMAT}"):
        put(tree, f"training.model.{_REMAT}", remat)
    for role in _ROLES:
        if _equals(peek(tree, f"models.{role}.disable_custom_init_weights"), True):
            put(tree, f"models.{role}.transformer_override_safetensor", "")  # unlike null, this inherits none
    if isinstance(trackers := peek(tree, "training.tracker.trackers"), list) and "swanlab" in trackers:
        logger.warning("training.tracker.trackers: swanlab is not supported, and the run goes on without it.")
        trackers.remove("swanlab")


def _check_attention(config: RunConfig, student_class: str | None, backend: str | None) -> None:
    """In FastVideo the student's class and backend decide how it attends. Here the method and the sparsity do."""
    is_causal = config.method.causal_settings is not None
    if student_class == (_WAN if is_causal else _CAUSAL_WAN):
        raise InputError(
            f"models.student._target_: {student_class} is not supported with the method {config.method.target}, whose "
            f"student is {'causal' if is_causal else 'bidirectional'}. Remove it, or use another method."
        )
    if backend == _SPARSE_BACKEND and not config.training.vsa.sparsity:
        raise InputError(f"models.student.attention_backend: {backend} needs a training.vsa.sparsity above 0.")


def _equals(value: Any, accepted: Any) -> bool:
    """As the types would read it, since the command line gives 1 as text and YAML gives `yes` as text."""
    try:
        return pydantic.TypeAdapter(type(accepted)).validate_python(value) == accepted
    except pydantic.ValidationError:
        return False
