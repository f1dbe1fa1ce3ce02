"""What a run refuses before it reads weights or data, and what a run that has begun keeps."""

import re

import pytest

from jaxvideo import InputError, load_config
from jaxvideo.train.cast import outline_cast
from jaxvideo.train.config_file import as_tree, overridden, recipes
from jaxvideo.train.dry_run import dry_run
from jaxvideo.train.resolve import as_begun, check_same_run, resolve, with_roles

DMD2 = {"method._target_": "dmd2", "method.rollout_mode": "simulate"}
PCM = {"method._target_": "pcm", "method.multi_phased_distill_schedule": "100-4"}
KD, FORCING = {"method._target_": "kd"}, {"method._target_": "diffusion_forcing"}
SHAPES = [(8, 6, 8, 8)]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def loaded(keys):
    return load_config(
        {"models": {"student": {"init_from": "tiny-wan"}}, "training": {"data": {"data_path": "d"}}}, keys
    )


def resolved(keys, earlier=None, **data):
    config = as_begun(loaded(keys), earlier)
    config = with_roles(config, config.method)
    shapes = SHAPES if config.method.latents_needed_by else ()
    return resolve(config, config.method, outline_cast(config), earlier, shapes, **data)


@pytest.mark.parametrize(
    ("key", "value", "beside", "advised"),
    [
        ("training.model.weighting_scheme", "mode", DMD2, None),
        ("training.model.precondition_outputs", True, PCM, None),
        ("training.model.logit_mean", 1, {}, {"training.model.weighting_scheme": "logit_normal"}),
        ("training.optimizer.lr_power", 2, {}, {"training.optimizer.lr_scheduler": "polynomial"}),
        ("training.optimizer.lr_power", 2, DMD2, {"method.fake_score_lr_scheduler": "polynomial"}),
        ("training.vsa.tile", [2, 2, 2], {}, {"training.vsa.sparsity": 0.5}),
        (
            "training.checkpoint.checkpointing_start_step",
            9,
            {},
            {"training.checkpoint.training_state_checkpointing_steps": 3},
        ),
        ("method.negative_prompt", "blur", DMD2, {"method.real_score_guidance_scale": 2}),
        ("method.teacher_guidance_scale", 0.5, KD, None),
        ("method.pred_decay_type", "l2", PCM, {"method.pred_decay_weight": 1}),
        ("models.teacher.frozen_dtype", "int8", KD, None),
        ("pipeline.dit_config.sink_size", 1, FORCING, {"pipeline.dit_config.local_attn_size": 4}),
        ("callbacks.collapse_watch.least_ratio", 0.5, {}, DMD2),
        (
            "callbacks.validation.num_frames",
            5,
            {"callbacks.validation.data_path": "v"},
            {"callbacks.validation.dataset_file": "p"},
        ),
    ],
)
def test_a_key_that_would_change_nothing_is_refused_and_the_advice_works(key, value, beside, advised):
    with pytest.raises(InputError, match=f"^{key} "):
        resolved(beside | {key: value})
    resolved(beside | ({key: value} | advised if advised else {}))


@pytest.mark.parametrize("method", [{}, DMD2, PCM, KD, FORCING])
def test_a_run_written_out_with_all_its_defaults_is_the_same_run(method):
    config, _ = resolved(method)
    assert resolved(as_tree(config))[0] == config


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"training.data.data_path": None}, "data_path is not set"),
        ({"models.student.init_from": "./absent"}, "no model './absent'"),
        ({"models.student.train_audio": True}, "has no sound"),
        ({"models.student.frozen_dtype": "int8"}, "all its weights train"),
        ({"models.student.lora": {"rank": 2, "target_modules": "nothing"}}, "match no layer"),
        (DMD2 | {"models.teacher.init_from": "Wan-AI/Wan2.1-T2V-14B-Diffusers"}, "another latent space"),
        ({"training.attention_kernel": "hopper"}, "training.attention_kernel"),
        ({"training.data.num_frames": 80}, "Use 77 or 81"),
        ({"training.data.num_height": 10**6}, "over the limit"),
        ({"training.distributed.mesh.fsdp": 64}, "splits the batch 64 ways"),
        (FORCING | {"training.vsa.sparsity": 0.5}, "cannot also be sparse"),
        (KD | {"callbacks.validation.data_path": "v"}, "no held-out loss"),
        ({"callbacks.validation.dataset_file": "p.csv"}, "p.csv, line 2: height 33"),
        ({"callbacks.validation": {"dataset_file": "absent", "sampling_timesteps": [900]}}, "for a distilled model"),
        ({"callbacks.validation.dataset_file": "absent.csv", "training.data.data_path": "."}, "needs absent.csv"),
        ({"training.checkpoint.resume_from_checkpoint": "absent"}, "resume_from_checkpoint: "),
        ({"training.checkpoint.output_dir": "."}, "not a jaxvideo run"),
    ],
)
def test_a_dry_run_refuses_what_the_run_would(tmp_path, keys, message):
    (tmp_path / "p.csv").write_text("caption,height\na cat,33\n")
    with pytest.raises(InputError, match=re.escape(message)):
        dry_run(loaded(keys))


def test_a_dry_run_does_not_hold_a_pods_file_to_this_machine():
    pod = {"training.distributed.mesh.fsdp": 64, "training.data.global_batch_size": 64}
    assert dry_run(loaded(pod | {"training.checkpoint.output_dir": "gs://bucket/run"})).training.global_batch_size == 64


def test_a_dry_run_compares_with_the_run_in_its_folder(runs, dense_run):
    same = {"training.checkpoint.training_state_checkpointing_steps": 2}
    dry_run(runs.config(dense_run.path, same))
    with pytest.raises(InputError, match="seed was 5 and is 6"):
        dry_run(runs.config(dense_run.path, same | {"training.data.seed": 6}))


@pytest.mark.parametrize("name", [name for name in recipes() if not name.endswith("/self-forcing")])
def test_every_recipe_uses_all_its_keys(name):
    config = load_config(name)
    config = with_roles(config, config.method)
    assert resolve(config, config.method, outline_cast(config), None)[0].method.target == config.method.target


def test_a_warm_up_is_honoured_under_any_scheduler():
    config, _ = resolved(DMD2 | {"training.optimizer.lr_warmup_steps": 4, "method.fake_score_lr_scheduler": "constant"})
    assert [config.training.optimizer.rate(step, 9) for step in (1, 3, 5, 9)] == [0, 5e-6, 1e-5, 1e-5]
    assert config.method.fake_score_lr_scheduler == "constant_with_warmup"


@pytest.mark.parametrize(
    ("keys", "stored"),
    [
        ({"models.student.lora.rank": 32}, {"models.student.lora": {"enable": False, "rank": 32}}),
        ({"training.optimizer.lr_warmup_steps": 4}, {}),
        ({"training.model.logit_mean": 1, "training.checkpoint.checkpointing_start_step": 2}, {}),
        ({}, {"pipeline.flow_shift": 1.5}),
        (
            DMD2 | {"training.vsa.sparsity": 0.5, "training.vsa.decay_rate": 0.1},
            {"training.vsa.decay_interval_steps": 0},
        ),
    ],
)
def test_a_run_that_began_under_earlier_rules_goes_on_under_them(keys, stored):
    """`stored` is what was once written in config.yaml for `keys`."""
    earlier = overridden(resolved(DMD2 if "method._target_" in keys else {})[0], keys | stored)
    for given in (keys, as_tree(earlier)):
        config, _ = resolved(given, earlier)
        check_same_run(config, earlier, "run")
        assert config == earlier


def test_a_lora_that_is_asked_for_is_not_taken_for_the_finetune_in_its_folder():
    earlier, _ = resolved({"models.student.lora": {"enable": False, "rank": 32}})
    with pytest.raises(InputError, match="lora.enable was False and is True"):
        check_same_run(resolved({"models.student.lora": {"enable": True, "rank": 32}}, earlier)[0], earlier, "run")


def test_the_result_samples_at_the_size_and_rate_of_its_clips_unless_the_file_says_otherwise():
    _, record = resolved({"training.data.num_width": 64}, clip_settings={"height": 48, "width": 16, "fps": 24})
    assert (record.height, record.width, record.fps) == (48, 64, 24)
