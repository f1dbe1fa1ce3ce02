"""Each key of a run file, at a value other than its default, changes the run or is refused.

A run is observed at the cheapest of three levels that shows the key: what the host decides, the lowered step, or the
files that a short run leaves. The network is replaced by a cheap function of its inputs, since it is not under test.
"""

import functools
import hashlib
import json
import logging
import shutil
import sys
from pathlib import Path
from unittest import mock

import jax
import pytest

import jaxvideo
from jaxvideo import InputError
from jaxvideo.data import Loader
from jaxvideo.diffusion.noise import per_sample
from jaxvideo.hardware import Machine
from jaxvideo.models.wan.network import WanNetwork
from jaxvideo.train import batches
from jaxvideo.train.cast import open_cast
from jaxvideo.train.config import RunConfig
from jaxvideo.train.key_paths import keys_of
from jaxvideo.train.methods import METHODS
from jaxvideo.train.program import Program
from jaxvideo.train.resolve import resolve, with_roles
from jaxvideo.train.suitability import check_suited
from scripts.steps import abstract_arguments
from tests.oracles import CHANNELS, random_transformer, write_random_ti2v, write_random_wan
from tests.training import random_rows, write_rows

SHAPE = (CHANNELS, 6, 4, 4)
BASE = {
    "models": {"student": {"init_from": "wan"}},
    "training": {
        "data": {"data_path": "data", "num_frames": 21, "num_height": 32, "num_width": 32},
        "loop": {"max_train_steps": 12},
    },
}
DMD2 = {"method._target_": "dmd2", "method.rollout_mode": "simulate", "method.real_score_guidance_scale": 2}
SELF_FORCING = {"method._target_": "self_forcing"}
PCM = {"method._target_": "pcm", "method.multi_phased_distill_schedule": "100-1"}
CURVED_PCM = PCM | {"method.scheduler_type": "pcm_linear_quadratic"}
KD = {"method._target_": "kd", "method.teacher_inference_steps": 4, "training.data.num_frames": 1}
FORCING = {"method._target_": "diffusion_forcing"}
WINDOW = FORCING | {"pipeline.dit_config.local_attn_size": 5}
LORA, SPARSE = {"models.student.lora.rank": 2}, {"training.vsa.sparsity": 0.5, "training.data.num_height": 128}
EIGHT_ROWS, EMA = {"training.data.global_batch_size": 8}, {"callbacks.ema": {}}
PERIODIC = {"training.checkpoint.training_state_checkpointing_steps": 1}
PROMPTS, HELD_OUT = {"callbacks.validation.dataset_file": "prompts.csv"}, {"callbacks.validation.data_path": "other"}
EXPORTS = HELD_OUT | {"training.checkpoint.save_inference_checkpoint_on_validation": True}
WANDB = {"training.tracker.trackers": ["wandb"]}


def scheduler(name):
    return {"training.optimizer.lr_scheduler": name}


def scheme(name):
    return {"training.model.weighting_scheme": name}


def of_roles(cases):
    """The teacher's and the critic's keys are the student's, and are tried where each has a meaning."""
    return [(f"models.{role}.{key}", value, DMD2 | beside) for role, key, value, beside in cases]


# Rows of a key, its value, and the other settings of both runs.
DECIDED_ON_THE_HOST = [
    ("models.student.init_from", "other-wan", {}),
    ("models.student.transformer_override_safetensor", "other-wan/transformer", {}),
    ("models.student.lora.enable", False, LORA),
    ("models.student.lora.rank", 2, {}),
    ("models.student.lora.alpha", 4, LORA),
    ("models.student.lora.target_modules", ["ffn"], LORA),
    ("models.student.frozen_dtype", "int8", LORA),
    ("models.student.flow_shift", 7, {}),
    ("models.student.train_audio", True, {"models.student.init_from": "ltx", "training.data.num_frames": 9}),
    *of_roles((role, "init_from", "other-wan", {}) for role in ("teacher", "critic")),
    *of_roles((role, "transformer_override_safetensor", "other-wan/transformer", {}) for role in ("teacher", "critic")),
    *of_roles((role, "flow_shift", 7, {}) for role in ("teacher", "critic")),
    *of_roles([("teacher", "frozen_dtype", "int8", {}), ("critic", "frozen_dtype", "int8", LORA)]),
    *of_roles([("critic", "lora.rank", 2, {}), ("critic", "lora.enable", False, LORA)]),
    *of_roles([("critic", "lora.alpha", 4, {"models.critic.lora.rank": 2})]),
    *of_roles([("critic", "lora.target_modules", ["ffn"], {"models.critic.lora.rank": 2})]),
    ("method._target_", "diffusion_forcing", {}),
    ("method.multi_phased_distill_schedule", "100-2", PCM),
    ("method.num_euler_timesteps", 50, PCM),
    ("method.scheduler_type", "pcm_linear_quadratic", PCM),
    ("method.linear_quadratic_threshold", 0.05, CURVED_PCM),
    ("method.linear_range", 0.6, CURVED_PCM),
    ("method.distill_cfg", 2, PCM),
    ("method.not_apply_cfg_solver", True, PCM),
    ("method.use_ema", True, PCM),
    ("method.sampling_steps", 3, PCM),
    ("method.dmd_denoising_steps", [1000, 400], DMD2),
    ("method.warp_denoising_step", True, DMD2),
    ("method.generator_update_interval", 2, DMD2),
    ("method.real_score_guidance_scale", 3, DMD2),
    ("method.cfg_uncond.text", "zero", DMD2),
    ("method.negative_prompt", "blur", DMD2),
    ("method.fake_score_learning_rate", 0.1, DMD2),
    ("method.fake_score_betas", [0, 0.5], DMD2),
    ("method.fake_score_lr_scheduler", "linear", DMD2),
    ("method.same_step_across_blocks", True, SELF_FORCING),
    ("method.last_step_only", True, SELF_FORCING),
    ("method.context_noise", 100, SELF_FORCING),
    ("method.causal", True, KD),
    ("method.t_list", [1000, 500, 0], KD),
    ("method.student_sample_steps", 2, KD),
    ("training.compute_dtype", "float32", {}),
    *(
        (f"training.distributed.mesh.{axis}", 2, EIGHT_ROWS | {"training.distributed.mesh": {}})
        for axis in ("data", "fsdp", "sequence")
    ),
    ("training.distributed.num_gpus", 4, {"training.distributed.sp_size": 1}),
    ("training.distributed.sp_size", 2, EIGHT_ROWS),
    ("training.distributed.hsdp_shard_dim", 2, EIGHT_ROWS),
    ("training.distributed.hsdp_replicate_dim", 2, EIGHT_ROWS),
    ("training.distributed.strategy", "ddp", EIGHT_ROWS),
    ("training.data.global_batch_size", 8, {}),
    ("training.data.train_batch_size", 2, {}),
    ("training.data.train_batch_size", 1, {"training.data.global_batch_size": 32}),
    ("training.data.training_cfg_rate", 0.5, {}),
    ("training.data.seed", 1, {}),
    ("training.data.num_latent_t", 2, DMD2),
    ("training.data.num_height", 64, {}),
    ("training.data.num_width", 64, {}),
    ("training.data.num_frames", 5, {}),
    ("training.optimizer.learning_rate", 0.1, {}),
    ("training.optimizer.lr_scheduler", "cosine", {}),
    ("training.optimizer.lr_warmup_steps", 3, {}),
    ("training.optimizer.lr_num_cycles", 2, scheduler("cosine_with_restarts")),
    ("training.optimizer.lr_power", 2, scheduler("polynomial")),
    ("training.optimizer.min_lr_ratio", 0.2, scheduler("cosine_with_min_lr")),
    ("training.optimizer.lr_milestones", [3], scheduler("multistep") | {"training.optimizer.lr_milestones": [5]}),
    ("training.optimizer.lr_gamma", 0.5, scheduler("multistep") | {"training.optimizer.lr_milestones": [5]}),
    ("training.optimizer.betas", [0, 0.5], {}),
    ("training.optimizer.weight_decay", 0.1, {}),
    ("training.optimizer.eps", 0.1, {}),
    ("training.loop.max_train_steps", 5, {}),
    ("training.loop.gradient_accumulation_steps", 2, {}),
    ("training.loop.gradient_accumulation_steps", 2, {"training.data.global_batch_size": 32}),
    ("training.vsa.sparsity", 0.5, {}),
    ("training.vsa.tile", [2, 2, 2], SPARSE),
    ("training.vsa.tile_size", 128, SPARSE),
    ("training.vsa.decay_rate", 0.1, SPARSE),
    ("training.vsa.decay_rate", 0.1, SPARSE | DMD2),
    ("training.vsa.decay_interval_steps", 3, SPARSE),
    ("training.model.enable_gradient_checkpointing_type", "full", {}),
    ("callbacks.grad_clip.max_grad_norm", 2, {}),
    ("callbacks.ema.decay", 0.5, EMA),
    ("callbacks.ema.start_iter", 4, EMA),
    ("pipeline.flow_shift", 7, {}),
    ("pipeline.dit_config.num_frames_per_block", 2, FORCING),
    ("pipeline.dit_config.local_attn_size", 4, FORCING),
    ("pipeline.dit_config.sink_size", 1, WINDOW),
    ("pipeline.dit_config.rope_cache_policy", "relativistic", WINDOW),
    ("pipeline.dit_config.quant_config", "int8", {}),
]
IN_THE_LOWERED_STEP = [
    ("models.student.timestep_uniform_prob", 0.5, {"models.student.init_from": "ltx", "training.data.num_frames": 9}),
    ("method.pred_decay_weight", 0.1, PCM),
    ("method.pred_decay_type", "l2", PCM | {"method.pred_decay_weight": 0.1}),
    ("method.rollout_mode", "data_latent", DMD2),
    *((f"method.{end}_timestep_ratio", 0.5, method) for end in ("min", "max") for method in (DMD2, FORCING)),
    ("method.student_sample_type", "ode", SELF_FORCING),
    ("method.start_gradient_frame", 3, SELF_FORCING),
    ("training.model.weighting_scheme", "mode", {}),
    ("training.model.logit_mean", 1, scheme("logit_normal")),
    ("training.model.logit_std", 2, scheme("logit_normal")),
    ("training.model.mode_scale", 2, scheme("mode")),
    *(("training.model.precondition_outputs", True, method) for method in ({}, FORCING)),
    ("training.model.first_frame_conditioning_p", 0.5, {"models.student.init_from": "ti2v"}),
]
SHOWN_BY_A_SHORT_RUN = [
    ("method.teacher_inference_steps", 8, KD),
    ("method.teacher_guidance_scale", 2, KD),
    ("method.negative_prompt", "dog", KD | {"method.teacher_guidance_scale": 2}),
    ("method.trajectories_per_prompt", 2, KD),
    ("method.teacher_path_cache", "out/cache", KD),
    ("training.data.data_path", "other", {}),
    ("training.data.dataloader_num_workers", 3, {}),
    ("training.checkpoint.output_dir", "out/elsewhere", {}),
    ("training.checkpoint.resume_from_checkpoint", "begun", {}),
    ("training.checkpoint.every_minutes", 1e-9, {}),
    ("training.checkpoint.training_state_checkpointing_steps", 1, {}),
    ("training.checkpoint.checkpointing_start_step", 2, PERIODIC),
    ("training.checkpoint.checkpoints_total_limit", 1, PERIODIC),
    ("training.checkpoint.save_inference_checkpoint_on_validation", True, HELD_OUT),
    ("training.checkpoint.inference_checkpoint_dtype", "float32", EXPORTS),
    ("training.checkpoint.inference_checkpoints_total_limit", 1, EXPORTS | {"callbacks.validation.every_steps": 1}),
    ("training.tracker.trackers", ["wandb"], {}),
    *((f"training.tracker.{label}", "mine", WANDB) for label in ("project_name", "run_name", "entity")),
    ("training.performance.peak_tflops_per_gpu", 1, {}),
    ("training.performance.profile_steps", [2, 2], {}),
    ("callbacks.validation.dataset_file", "prompts.csv", HELD_OUT),
    ("callbacks.validation.data_path", "other", {}),
    ("callbacks.validation.loss_rows", 1, HELD_OUT),
    ("callbacks.validation.every_steps", 1, HELD_OUT),
    ("callbacks.validation.run_at_start", False, HELD_OUT),
    ("callbacks.validation.output_dir", "out/videos", HELD_OUT),
    ("callbacks.validation.sampling_steps", [2], PROMPTS),
    ("callbacks.validation.guidance_scale", 2, PROMPTS),
    ("callbacks.validation.num_frames", 1, PROMPTS),
    ("callbacks.validation.num_videos_per_prompt", 2, PROMPTS),
    ("callbacks.collapse_watch.every_steps", 1, PCM),
    (
        "callbacks.collapse_watch.least_ratio",
        1,
        PCM | {"training.optimizer.learning_rate": 0.02, "method.pred_decay_weight": 10},
    ),
]
# Without these the run is refused.
UNLOCKING = [
    (
        "training.checkpoint.reset_lr_on_resume",
        True,
        {"training.checkpoint.resume_from_checkpoint": "begun", "training.optimizer.learning_rate": 0.1},
    ),
    (
        "callbacks.validation.use_validation_media_conditioning",
        False,
        {"callbacks.validation.dataset_file": "images.csv"},
    ),
]
REFUSED = [
    *of_roles((role, "train_audio", True, {}) for role in ("teacher", "critic")),
    *of_roles((role, "timestep_uniform_prob", 0.5, {}) for role in ("teacher", "critic")),
    *of_roles(
        ("teacher", f"lora.{key}", value, {})
        for key, value in {"enable": True, "rank": 2, "alpha": 2, "target_modules": ["ffn"]}.items()
    ),
    ("method.enable_gradient_in_rollout", False, SELF_FORCING),
    ("method.rollout_mode", "data_latent", SELF_FORCING),
    ("callbacks.validation.sampling_timesteps", [900], PROMPTS),
    *(
        (f"training.model.{key}", value, method)
        for method in (DMD2, PCM, KD)
        for key, value in {"weighting_scheme": "mode", "precondition_outputs": True}.items()
    ),
    ("training.model.first_frame_conditioning_p", 0.5, FORCING | {"models.student.init_from": "ti2v"}),
]
ONLY_NOTED = [
    *((f"training.tracker.{label}", "mine", {}) for label in ("project_name", "run_name", "entity")),
    ("training.distributed.num_gpus", 4, EIGHT_ROWS),
    ("training.distributed.sp_size", 2, {"training.distributed.mesh": {}}),
    ("training.distributed.strategy", "ddp", {"training.distributed.mesh": {}}),
    ("training.distributed.hsdp_shard_dim", 2, {"training.distributed.strategy": "ddp"}),
    ("training.distributed.hsdp_replicate_dim", 2, {"training.distributed.hsdp_shard_dim": 2}),
    *(
        (f"callbacks.validation.{key}", value, DMD2 | PROMPTS)
        for key, value in {"guidance_scale": 6, "sampling_steps": [50], "sampling_timesteps": [900]}.items()
    ),
]
TESTED_ELSEWHERE = {
    "training.attention_kernel",  # with the kernels
    *("method.name", "method.settings"),  # a run writes these itself, to know a method of the user's again
}


def cases(rows):
    return pytest.mark.parametrize(("key", "value", "beside"), rows, ids=[row[0] for row in rows])


@pytest.fixture(scope="module", autouse=True)
def workplace(tmp_path_factory, wan_folder, ltx_folders):
    folder = tmp_path_factory.mktemp("keys")
    (folder / "wan").symlink_to(wan_folder)
    (folder / "ltx").symlink_to(ltx_folders("2.0"))
    write_random_wan(folder / "other-wan", transformer=random_transformer(1))
    write_random_ti2v(folder / "ti2v")
    for name, seed in (("data", 0), ("other", 1)):
        write_rows(folder / name, random_rows(4, (CHANNELS, 2, 2, 2), seed))
    (folder / "prompts.csv").write_text("caption\na cat\n")
    (folder / "images.csv").write_text("caption,image_path\na cat,cat.png\n")

    def denoiser(network, weights, *arguments):
        def velocity(latents, timesteps, text, **conditions):
            return (latents + per_sample(timesteps.mean(axis=1) / 1000 + text[:, 0, 0], latents)) * weights[
                "proj_out.bias"
            ][0]

        return velocity

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(WanNetwork, "denoiser", denoiser)
        short_run({"training.loop.max_train_steps": 1, "training.checkpoint.output_dir": "begun"})
        yield


def once(observe):
    cached = functools.cache(lambda text: observe(json.loads(text)))
    return lambda keys: cached(json.dumps(keys))


def program(keys, machine):
    config = jaxvideo.load_config(BASE, keys)
    config = with_roles(config, method := config.method)
    cast = open_cast(config, None)
    check_suited(config, method, cast)
    shapes = [(cast["student"].family.geometry.channels, *SHAPE[1:])] if method.latents_needed_by else []
    config, record = resolve(config, method, cast, None, shapes)
    return Program(config, method, cast, record, shapes, machine)


@once
def decisions(keys):
    """All that the host hands to the step and to the sampler. The settings themselves are not among it."""
    run = program(keys, Machine.named("h100-8"))
    steps = range(1, run.config.training.loop.max_train_steps + 1)
    controls = [run.controls(step, run.largest_shape, run.objective.turns(0, step)) for step in steps]
    held = run.holdings.abstract_state(run.mesh), run.holdings.abstract_bases(run.mesh, run.dtype)
    sources = [player.family.experts[0].fingerprint for player in run.cast.values()]
    rows = run.config.training.global_batch_size, run.largest_shape
    return repr(
        (
            controls,
            [*map(run.record, steps)],
            run.layout,
            run.holdings.roles,
            held,
            sources,
            rows,
            run.dtype,
            run.guidance,
        )
    )


@once
def lowered_step(keys):
    run = program(keys | {"training.distributed.mesh": {}}, None)
    with jax.set_mesh(run.mesh):
        return run.step.lower(*abstract_arguments(run)).as_text()


@once
def short_run(keys):
    """What two steps leave behind, without the copies of the settings and without times."""
    small = {
        "training.distributed.mesh": {},
        "training.loop.max_train_steps": 2,
        "training.checkpoint.output_dir": "out/run",
    }
    small |= {"training.data.num_frames": 5, "training.data.num_height": 16, "training.data.num_width": 16}
    shutil.rmtree("out", ignore_errors=True)
    with (
        mock.patch.dict(sys.modules, wandb=(wandb := mock.MagicMock())),
        mock.patch.object(batches, "Loader", wraps=Loader) as loader,
    ):
        metrics = jaxvideo.fit(jaxvideo.load_config(BASE, small | keys)).metrics
    timed = ("step_time", "data_wait", "tokens_per_second", "mfu")
    return {
        "metrics": [{name: name in timed or value for name, value in row.items()} for row in metrics],
        "folders": sorted(
            {"/".join(path.parts[:4]) for path in Path("out").rglob("*/") if "plugins" not in path.parts}
        ),
        "files": {
            str(path): hashlib.sha256(path.read_bytes()).hexdigest()
            for suffix in ("mp4", "safetensors")
            for path in Path("out").rglob(f"*.{suffix}")
        },
        "labels": [[call.kwargs[name] for name in ("project", "name", "entity")] for call in wandb.init.call_args_list],
        "threads": loader.call_args.kwargs["threads"],
    }


def test_every_key_is_listed():
    own = (key for method in METHODS.values() for key in keys_of(method, "method."))
    keys = {*keys_of(RunConfig), *own}
    leaves = {key for key in keys if not any(other.startswith(f"{key}.") for other in keys)}
    tried = {
        row[0] for row in (*DECIDED_ON_THE_HOST, *IN_THE_LOWERED_STEP, *SHOWN_BY_A_SHORT_RUN, *UNLOCKING, *REFUSED)
    }
    assert tried | TESTED_ELSEWHERE == leaves


@pytest.mark.parametrize(
    ("observe", "keys"), [(decisions, DMD2 | SPARSE), (lowered_step, PCM), (short_run, PROMPTS)], ids=range(3)
)
def test_the_same_run_is_observed_alike(observe, keys):
    """Or any key would seem to change it."""
    assert observe(keys) == observe(keys | {"training.data.seed": 0})


@cases(DECIDED_ON_THE_HOST)
def test_it_changes_what_the_host_decides(key, value, beside):
    assert decisions(beside | {key: value}) != decisions(beside)


@cases(IN_THE_LOWERED_STEP)
def test_it_changes_the_step(key, value, beside):
    assert lowered_step(beside | {key: value}) != lowered_step(beside)


@cases(SHOWN_BY_A_SHORT_RUN)
def test_it_changes_what_a_run_leaves(key, value, beside):
    assert short_run(beside | {key: value}) != short_run(beside)


@cases(UNLOCKING)
def test_it_lets_a_run_through(key, value, beside):
    with pytest.raises(InputError):
        short_run(beside)
    assert short_run(beside | {key: value})["metrics"][-1]["step"] == 2


@cases(REFUSED)
def test_it_is_refused(key, value, beside):
    with pytest.raises(InputError, match="lora" if ".lora." in key else key.rpartition(".")[2]):
        short_run(beside | {key: value})


@cases(ONLY_NOTED)
def test_it_is_named_in_the_log_and_changes_nothing(key, value, beside, caplog):
    with caplog.at_level(logging.INFO, "jaxvideo"):
        assert decisions(beside | {key: value}) == decisions(beside)
    assert key in caplog.text
