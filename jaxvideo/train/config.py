"""The run file's types. The layout is FastVideo's; None stands for a value that the model or the hardware decides."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    model_validator,
)

from jaxvideo.attention import check_kernel_name
from jaxvideo.diffusion.noise import WeightingScheme
from jaxvideo.models.family import Remat
from jaxvideo.models.matrices import Quant
from jaxvideo.runs.record import RopePolicy, Shift, Sparsity, StepCount, Tile
from jaxvideo.runs.settings import Settings
from jaxvideo.train.field_types import Betas, Chance, Decay, OptionalText, as_list
from jaxvideo.train.methods import METHODS, Method
from jaxvideo.train.schedules import LearningRateSchedule

TILE_OF_SIZE: dict[int, Tile] = {64: (4, 4, 4), 128: (2, 8, 8), 256: (4, 8, 8)}
FIRST_FRAME_CHANCE = 0.1
VALIDATION_KEYS_OF = {
    "dataset_file": (
        *("sampling_steps", "sampling_timesteps", "guidance_scale", "num_frames"),
        *("num_videos_per_prompt", "use_validation_media_conditioning"),
    ),
    "data_path": ("loss_rows",),
}
_LARGEST_BATCH = 2**16
_MOST_PROFILED_STEPS = 100  # a trace is held in memory


def _as_number(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _as_method(given: Any) -> Any:
    if not isinstance(given, dict):
        return given
    if (name := given.get("_target_") or "finetune") not in list(METHODS):
        raise ValueError(f"_target_ '{name}' is not supported. Use one of: {', '.join(METHODS)}.")
    return METHODS[name].model_validate(given)


def _unless_waiting(validation: Any) -> Any:
    """Settings beside an empty `dataset_file` or `data_path` wait for one, so a recipe can carry them."""
    if not isinstance(validation, dict):
        return validation
    if validation.get("dataset_file") == "" and not validation.get("data_path"):
        return None
    empty = [source for source in VALIDATION_KEYS_OF if source in validation and not validation[source]]
    return {key: value for key, value in validation.items() if not any(key in VALIDATION_KEYS_OF[one] for one in empty)}


DataPath = str | tuple[str, ...] | dict[str, int]


class Lora(Settings):
    enable: bool = False
    """Train an adapter and freeze the rest. Left out, it is true if any of the next three is given."""
    rank: Annotated[int, Field(gt=0, le=2**14)] | None = None
    """Required for a LoRA."""
    alpha: PositiveFloat | None = None
    """The rank by default. The adapter's output is scaled by alpha / rank."""
    target_modules: Annotated[tuple[str, ...], BeforeValidator(as_list)] | None = None
    """Parts of layer paths, such as `ffn`, in diffusers', the model's original or FastVideo's names. Whole parts match
    before substrings. By default attention's projections, and the gate of sparse attention."""

    @model_validator(mode="after")
    def _has_a_rank(self) -> Self:
        if "enable" not in self.model_fields_set:  # and it stays out, so that a resume can tell
            self.__dict__["enable"] = any((self.rank, self.alpha, self.target_modules))
        if self.enable and self.rank is None:
            raise ValueError(
                "enable needs a rank, such as 32" if self.model_fields_set >= {"enable"} else "give a rank, such as 32"
            )
        return self

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha and self.rank else 1.0


class Model(Settings):
    init_from: str
    """A diffusers folder, a hub id, a run folder or `tiny-wan`."""
    transformer_override_safetensor: OptionalText = None
    """A safetensors file or folder that replaces the transformer's weights, in diffusers', the model's original or
    FastVideo's names. Of two experts it replaces the high-noise one."""
    lora: Lora = Lora()
    frozen_dtype: Literal["auto", "int8"] = "auto"
    """Of weights that do not train. `auto` is the compute dtype; `int8` halves the blocks' matrices again, with a scale
    for each row."""
    flow_shift: Shift | None = None
    """Another name for `pipeline.flow_shift`."""
    train_audio: bool = False
    """For a model with sound: train on the clips' sound too, and not on their pictures alone."""
    timestep_uniform_prob: Chance | None = None
    """For a model with its own density of noise levels: the share (0.1) of levels that are uniform instead."""


class Models(Settings):
    student: Model
    teacher: Model | None = None
    critic: Model | None = None

    @model_validator(mode="before")
    @classmethod
    def _like_the_student(cls, given: Any) -> Any:
        """A role that names no checkpoint starts as the student does."""
        if not isinstance(given, dict) or not isinstance(student := given.get("student"), dict):
            return given
        filled = dict(given)
        for role, left_out in (("teacher", "lora"), ("critic", None)):
            if isinstance(own := given.get(role), dict) and own.get("init_from") is None:
                inherited = {key: value for key, value in student.items() if key != left_out}
                filled[role] = inherited | {key: value for key, value in own.items() if value is not None}
        return filled

    @property
    def by_role(self) -> dict[str, Model]:
        return {role: model for role, model in self if model is not None}


class MeshShape(Settings):
    data: PositiveInt = 1
    """Splits the batch."""
    fsdp: PositiveInt = 1
    """Splits the batch and the weights."""
    sequence: PositiveInt = 1
    """Splits each clip's tokens and the weights."""


class Distributed(Settings):
    mesh: MeshShape | None = None
    """Fixes the mesh, which is otherwise fitted to the devices."""
    num_gpus: PositiveInt = 1
    """Of the machine that the file was written for. It counts only towards the global batch."""
    sp_size: PositiveInt | None = None
    """Devices that share a clip's tokens, as far as there are that many. For the global batch it defaults to
    `num_gpus`."""
    hsdp_shard_dim: PositiveInt | None = None
    """How many ways to shard the weights, as far as the devices and their memory allow. By default all ways."""
    hsdp_replicate_dim: PositiveInt | None = None
    """How many copies of the weights to keep, if `hsdp_shard_dim` is not given."""
    strategy: Literal["fsdp", "ddp"] = "fsdp"
    """`ddp` asks for whole weights on every device."""

    @model_validator(mode="after")
    def _groups_are_whole(self) -> Self:
        if self.num_gpus > 1 and self.num_gpus % (self.sp_size or 1):
            raise ValueError(f"sp_size {self.sp_size} must divide num_gpus {self.num_gpus}")
        return self


class Data(Settings):
    data_path: DataPath | None = None
    """A dataset, a list of them, or `{path: repeats}`."""
    global_batch_size: Annotated[int, Field(gt=0, le=_LARGEST_BATCH)] | None = None
    """Rows per update, on any hardware. By default `train_batch_size` x (`num_gpus` / `sp_size`) x
    `gradient_accumulation_steps`."""
    train_batch_size: PositiveInt | None = None
    """The most rows that a device takes at once. For the global batch it defaults to 1."""
    dataloader_num_workers: Annotated[int, Field(ge=0, le=256)] = 0
    """Reading threads; 0 means two. They never change the order."""
    training_cfg_rate: Chance = 0.0
    """The chance that a caption is dropped, drawn at every visit. For Wan it becomes zeros."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Decides order, noise, levels and dropout."""
    num_latent_t: NonNegativeInt = 0
    """Leading latent frames to keep; 0 keeps all."""
    num_height: NonNegativeInt = 0
    """Of the samples that the run makes, and of those that its result makes by default; 0 is the size that the clips
    were preprocessed at, or else the model's own. Stored latents are never resized."""
    num_width: NonNegativeInt = 0
    """Likewise."""
    num_frames: NonNegativeInt = 0
    """Likewise; 0 follows `num_latent_t` if that is set."""


class Optimizer(LearningRateSchedule):
    betas: Betas = (0.9, 0.999)
    """AdamW's, as is `eps`."""
    weight_decay: NonNegativeFloat = 0.0
    """Every tensor that trains decays."""
    eps: PositiveFloat = 1e-8


class Loop(Settings):
    max_train_steps: PositiveInt = 1000
    """Updates."""
    gradient_accumulation_steps: PositiveInt = 1
    """Microbatches to an update, at least. More are used if memory needs them."""


class Checkpointing(Settings):
    output_dir: str = "runs/run"
    """The run folder. For a file or a recipe, `runs/` and its name."""
    resume_from_checkpoint: str = "latest"
    """Another run, or one of its `checkpoints/N`, to continue in this folder. Once the folder has checkpoints they come
    first, and a source other than the one that the run began from is refused."""
    reset_lr_on_resume: bool = False
    """Allow other learning rates. The moments and the schedule's position stay."""
    every_minutes: NonNegativeFloat = 15
    """Timed saves, of which the newest two stay; 0 for none."""
    training_state_checkpointing_steps: NonNegativeInt = 0
    """Also save at multiples of this; 0 for never. The last step is always saved."""
    checkpointing_start_step: NonNegativeInt = 0
    """The first step at which those saves happen."""
    checkpoints_total_limit: NonNegativeInt = 0
    """How many of those, and of last steps, stay; 0 keeps all."""
    save_inference_checkpoint_on_validation: bool = False
    """Export the validated weights to `inference/STEP` in the run folder."""
    inference_checkpoint_dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16"
    inference_checkpoints_total_limit: NonNegativeInt = 0
    """How many of those exports stay; 0 keeps all."""


class Tracker(Settings):
    trackers: Annotated[tuple[Literal["wandb", "tensorboard", "none"], ...], BeforeValidator(as_list)] = ()
    """Each needs the extra of its name."""
    project_name: str = "jaxvideo"
    """For wandb, as are the next two."""
    run_name: OptionalText = None
    """By default the run folder's name."""
    entity: OptionalText = None


class Performance(Settings):
    peak_tflops_per_gpu: PositiveFloat | None = None
    """For `mfu`. It is known for the hardware that `jaxvideo plan` knows."""
    profile_steps: Annotated[tuple[PositiveInt, PositiveInt], BeforeValidator(as_list)] | None = None
    """The first and last step to trace with JAX's profiler, into `profile/` in the run folder."""

    @model_validator(mode="after")
    def _window_is_short(self) -> Self:
        first, last = self.profile_steps or (1, 1)
        if not first <= last < first + _MOST_PROFILED_STEPS:
            raise ValueError(
                f"profile_steps must be a first and a last step, as [10, 12], and span at most {_MOST_PROFILED_STEPS}"
            )
        return self


class SparseAttention(Settings):
    sparsity: Sparsity | None = None
    """The share of tiles skipped; by default the model's. Above 0, a dense model gets a gate that starts at zero."""
    tile: Tile | None = None
    """In tokens: frames, height, width. By default the model's, or else [4, 4, 4]."""
    tile_size: Annotated[Literal[64, 128, 256], BeforeValidator(_as_number)] | None = None
    """Another way to give the tiles [4, 4, 4], [2, 8, 8] and [4, 8, 8]."""
    decay_rate: NonNegativeFloat | None = None
    """With this or the next key, the sparsity rises from 0 by this much (0.01) at a time, for at most four compiles."""
    decay_interval_steps: NonNegativeInt | None = None
    """Steps between rises (1)."""

    @model_validator(mode="after")
    def _one_tile(self) -> Self:
        if self.tile and self.tile_size and self.tile != TILE_OF_SIZE[self.tile_size]:
            raise ValueError(f"tile_size {self.tile_size} contradicts tile {list(self.tile)}. Keep one of them.")
        return self

    @property
    def ramp(self) -> tuple[float, int] | None:
        """(rise, steps between rises), if either key is set. A 0 in either means no ramp."""
        keys = (self.decay_rate, self.decay_interval_steps)
        return None if keys == (None, None) or 0 in keys else (self.decay_rate or 0.01, self.decay_interval_steps or 1)


class ModelTraining(Settings):
    weighting_scheme: WeightingScheme = "uniform"
    """How a finetune draws its noise levels. The loss is not weighted."""
    logit_mean: float = 0.0
    """For `logit_normal`, as is the next. Above 0 favours low noise."""
    logit_std: PositiveFloat = 1.0
    mode_scale: float = 1.0
    """For `mode`."""
    precondition_outputs: bool = False
    """Take the loss on the implied clean latents, which weights it by the square of the level."""
    first_frame_conditioning_p: Chance | None = None
    """For finetuning a model that may start from an image: the chance (0.1) that a row keeps its first frame clean and
    out of the loss."""
    enable_gradient_checkpointing_type: Literal["auto", "block_skip", Remat] = "auto"
    """What a block keeps for the backward pass. `auto` is the quickest that is estimated to fit."""


class Training(Settings):
    distributed: Distributed = Distributed()
    data: Data = Data()
    optimizer: Optimizer = Optimizer()
    loop: Loop = Loop()
    checkpoint: Checkpointing = Checkpointing()
    tracker: Tracker = Tracker()
    performance: Performance = Performance()
    vsa: SparseAttention = SparseAttention()
    model: ModelTraining = ModelTraining()
    compute_dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """`auto` is bfloat16 where the hardware has it. Weights that train, moments, the EMA and the loss are always
    float32."""
    attention_kernel: Annotated[str, AfterValidator(check_kernel_name)] = "auto"
    """`auto` checks and times the device's kernels on first use. Or give the name of an attention backend, such as
    `triton`, for every call of its kind."""

    @model_validator(mode="after")
    def _batch_is_bounded(self) -> Self:
        if self.global_batch_size > _LARGEST_BATCH:
            raise ValueError(
                f"train_batch_size x (num_gpus / sp_size) x gradient_accumulation_steps is {self.global_batch_size:,} "
                f"rows, and the most is {_LARGEST_BATCH:,}. Lower one of them."
            )
        return self

    @property
    def global_batch_size(self) -> int:
        """Rows per update. FastVideo's keys describe the machine that the file was written for, not this one."""
        groups = max(1, self.distributed.num_gpus // (self.distributed.sp_size or self.distributed.num_gpus))
        from_fastvideo = (self.data.train_batch_size or 1) * groups * self.loop.gradient_accumulation_steps
        return self.data.global_batch_size or from_fastvideo


class GradClip(Settings):
    max_grad_norm: float = 1.0
    """For each role by itself; 0 or less turns clipping off."""


class Ema(Settings):
    decay: Decay | None = None
    """By default 1 - 10 / `max_train_steps`, at most 0.9999; for `pcm`, 0.95."""
    start_iter: NonNegativeInt = 0
    """The step at which the average starts, from the weights as they are then."""


class Validation(Settings):
    dataset_file: OptionalText = None
    """A file of prompts to sample. Their own settings win over those here. Empty text leaves validation off."""
    data_path: DataPath | None = None
    """Held-out latents, for `validation_loss` (finetune) or `validation_objective` (other methods)."""
    loss_rows: Annotated[int, Field(gt=0, le=2**20)] = 64
    """How many of them. They are always the same rows, with the same noise."""
    every_steps: NonNegativeInt = 100
    """Validation also runs at the last step; 0 for never."""
    run_at_start: bool = True
    sampling_steps: Annotated[tuple[StepCount, ...], BeforeValidator(as_list)] = ()
    """One count or several. By default the model's, as are the guidance and the length. A distilled model keeps its
    own steps and guidance."""
    sampling_timesteps: Annotated[tuple[float, ...], BeforeValidator(as_list)] = ()
    """Allowed for a distilled model, which samples on its own timesteps all the same."""
    guidance_scale: NonNegativeFloat | None = None
    num_frames: PositiveInt | None = None
    num_videos_per_prompt: Annotated[int, Field(gt=0, le=1000)] = 1
    """Seeds count up from the prompt's own, or from `training.data.seed`."""
    use_validation_media_conditioning: bool = True
    """If false, the images and videos that the prompts name are left out."""
    output_dir: OptionalText = None
    """By default `validation/` in the run folder. One folder serves one run."""

    @model_validator(mode="after")
    def _has_work(self) -> Self:
        if self.dataset_file is None and self.data_path is None:
            raise ValueError("give dataset_file (prompts to sample), data_path (latents for a held-out loss) or both")
        return self


class CollapseWatch(Settings):
    every_steps: NonNegativeInt = 50
    """0 turns the watch off."""
    least_ratio: Chance = 0.25
    """Of the student's variance, motion and diversity to the teacher's. Less raises the alarm."""


class Callbacks(Settings):
    grad_clip: GradClip = GradClip()
    ema: Ema | None = None
    """Naming it, even with no keys, keeps an average of the student's weights."""
    validation: Annotated[Validation | None, BeforeValidator(_unless_waiting)] = None
    """Needs `dataset_file`, `data_path` or both. It does not change how the result samples."""
    collapse_watch: CollapseWatch = CollapseWatch()
    """For distillation."""


class CausalAttention(Settings):
    num_frames_per_block: PositiveInt | None = None
    """For causal methods, as are the next three. They count latent frames, and default to those of a causal checkpoint.
    Frames in a block (3) see each other."""
    local_attn_size: Annotated[int, Field(ge=-1)] | None = None
    """All that a frame sees, with its own block and the sinks. By default, or with -1, the length of the training
    clips."""
    sink_size: NonNegativeInt | None = None
    """The first frames (0), which stay in view. It needs a `local_attn_size`."""
    rope_cache_policy: RopePolicy | None = None
    """With `relativistic`, the sinks count as lying just before the other visible frames. Otherwise frames keep their
    positions."""


class DitConfig(CausalAttention):
    quant_config: Quant | None = None
    """Train the student with its blocks' matrix products in 8 bits, as it will then sample."""


class PipelineSettings(Settings):
    flow_shift: Shift | None = None
    """The run's one shift of its noise levels, in training and in sampling. By default the model's."""
    dit_config: DitConfig = DitConfig()


class RunConfig(Settings):
    models: Models
    method: Annotated[SerializeAsAny[Method], BeforeValidator(_as_method)] = METHODS["finetune"]()
    training: Training = Training()
    callbacks: Callbacks = Callbacks()
    pipeline: PipelineSettings = PipelineSettings()

    @model_validator(mode="after")
    def _one_shift(self) -> Self:
        shifts = {f"models.{role}": model.flow_shift for role, model in self.models.by_role.items()}
        given = {key: shift for key, shift in (shifts | {"pipeline": self.pipeline.flow_shift}).items() if shift}
        if len(set(given.values())) > 1:
            listed = " but ".join(f"{key}.flow_shift is {shift}" for key, shift in given.items())
            raise ValueError(f"{listed}. A run has one shift.")
        return self

    @property
    def asked_shift(self) -> float | None:
        shifts = [self.pipeline.flow_shift, *(model.flow_shift for model in self.models.by_role.values())]
        return next(filter(None, shifts), None)
