import json
import logging
import random

import pytest

from jaxvideo import InputError, load_config
from jaxvideo.hardware import Machine
from jaxvideo.train.config import RunConfig
from jaxvideo.train.config_file import as_tree, overridden
from jaxvideo.train.fastvideo_keys import FASTVIDEO_KEYS
from jaxvideo.train.key_paths import keys_of, peek
from jaxvideo.train.plan import plan

MODELS, METHODS, CALLBACKS = (f"fastvideo.train.{part}." for part in ("models", "methods", "callbacks"))
DMD2 = {"method._target_": METHODS + "distribution_matching.dmd2.DMD2Method", "method.rollout_mode": "sim"}
FORCING = {"method._target_": METHODS + "fine_tuning.dfsft.DiffusionForcingSFTMethod"}
FIRST_FRAME, REMAT = "training.model.first_frame_conditioning_p", "enable_gradient_checkpointing_type"


def loaded(keys):
    run = {"models": {"student": {"init_from": "m"}}, "callbacks": {"validation": {"dataset_file": "prompts.txt"}}}
    return load_config(run, keys)


def test_keys_with_no_meaning_change_nothing_and_are_noted_once(caplog):
    noted = {
        "models.student.attention_backend": "FLASH_ATTN",
        "method.attn_kind": "vsa",
        "training.dit_precision": "bf16",
        "training.distributed.pin_cpu_memory": False,
        "training.data.preprocessed_data_type": "t2va",
        "training.data.dataloader_type": "streaming",
        "training.data.streaming_read_batch_size": 8,
        "training.model.torch_compile_kwargs": {"mode": "default"},
        "training.model.allow_low_precision_master_weights": True,
        "training.model.minimax_h3_student_compile": "off",
        "callbacks.validation.pipeline_target": "fastvideo.pipelines.basic.ltx2.ltx2_pipeline.LTX2Pipeline",
    }
    at_their_defaults = {
        "models.student.trainable": "yes",
        "models.student.transformer_override_safetensor": "",
        "training.model_path": "m/",
        "training.distributed.tp_size": "1",
        "training.data.cross_sample_sequence_packing": {"enabled": False, "max_joint_tokens": None},
        "training.model.moba_config": {},
        "pipeline.dit_config.r_embedder": False,
        "callbacks.validation.metrics": {"enabled": False},
    }
    with caplog.at_level(logging.INFO, "jaxvideo"):
        assert overridden(loaded(noted | at_their_defaults), {}) == loaded({})
    [line] = caplog.messages
    assert set(line.partition(": ")[2].rstrip(".").split(", ")) == set(noted)


@pytest.mark.parametrize(
    ("keys", "ours", "expected"),
    [
        ({f"models.student.{REMAT}": "ops", f"training.model.{REMAT}": "full"}, f"training.model.{REMAT}", "ops"),
        ({"models.student._target_": MODELS + "ltx2.LTX2Model"}, FIRST_FRAME, 0),
        (
            {"models.student._target_": MODELS + "ltx2.LTX2Model", "ltx2_first_frame_conditioning_p": 0.3},
            FIRST_FRAME,
            0.3,
        ),
        (FORCING | {"method.chunk_size": 2}, "pipeline.dit_config.num_frames_per_block", 2),
        ({"callbacks.mine": {"_target_": CALLBACKS + "ema.EMACallback", "decay": 0.5}}, "callbacks.ema.decay", 0.5),
        ({"training.tracker.trackers": ["swanlab", "wandb"]}, "training.tracker.trackers", ["wandb"]),
        (
            {"models.student.attention_backend": "VIDEO_SPARSE_ATTN", "training.vsa.sparsity": 0.5},
            "training.vsa.sparsity",
            0.5,
        ),
    ],
)
def test_a_key_is_mapped(keys, ours, expected):
    assert peek(as_tree(loaded(keys)), ours) == expected


def test_a_role_that_disables_replacement_weights_does_not_inherit_the_students():
    roles = {"models.teacher.disable_custom_init_weights": True, "models.critic": {}}
    models = overridden(loaded(DMD2 | roles | {"models.student.transformer_override_safetensor": "w"}), {}).models
    assert [model.transformer_override_safetensor for model in models.by_role.values()] == ["w", None, "w"]


def test_the_pipeline_may_be_a_file(tmp_path):
    (file := tmp_path / "pipeline.json").write_text(json.dumps({"flow_shift": 7}))
    assert load_config({"models": {"student": {"init_from": "m"}}, "pipeline": str(file)}).pipeline.flow_shift == 7


@pytest.mark.parametrize(
    ("key", "value", "beside"),
    [
        ("method._target_", METHODS + "rl.diffusion_nft.DiffusionNFTMethod", {"models.old": {}, "method.beta": 1}),
        ("models.student._target_", MODELS + "minimax_h3.MiniMaxH3Model", {}),
        ("models.student._target_", MODELS + "wan.WanCausalModel", DMD2),
        ("models.student._target_", MODELS + "wan.WanModel", FORCING),
        ("models.teacher._target_", MODELS + "wan.WanCausalModel", DMD2),
        ("models.student.init_from", "org/TurboWan2.1", {"models.student._target_": MODELS + "wan.WanModel"}),
        ("models.student.trainable", False, {}),
        ("models.student.attention_backend", "SLA_ATTN", {}),
        ("models.student.attention_backend", "VIDEO_SPARSE_ATTN", {}),
        ("models.reference", {"init_from": "m"}, {}),
        ("method.chunk_size", 2, FORCING | {"models.student.num_frames_per_block": 3}),
        ("training.model_path", "another", {}),
        ("training.dit_precision", "fp4", {}),
        ("training.distributed.tp_size", 2, {}),
        ("training.data.preprocessed_data_type", "ref2va", {}),
        ("training.data.fixed_sequence_capacities", [4096], {}),
        ("training.data.cross_sample_sequence_packing.enabled", True, {}),
        ("training.data.max_presentation_tokens", 100, {}),
        ("training.checkpoint.resume_from_checkpoint", "outputs/run/checkpoint-100", {}),
        ("training.vsa.ref_keep_rate", 0.5, {}),
        ("training.model.moba_config", {"moba_topk": 3}, {}),
        ("pipeline", "missing.json", {}),
        ("pipeline.dit_config.r_embedder", True, {}),
        ("pipeline.dit_config.quant_config", "nvfp4_qat_train", {}),
        ("pipeline.vae_tiling", True, {}),
        ("callbacks.mine._target_", "my.Callback", {}),
        ("callbacks.mine", {"_target_": CALLBACKS + "validation.ValidationCallback"}, {}),
        ("callbacks.validation.metrics", {"enabled": True}, {}),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(key, value, beside):
    with pytest.raises(InputError, match=key):
        loaded(beside | {key: value})


def test_validation_can_leave_out_the_prompts_media(runs, tmp_path):
    (prompts := tmp_path / "prompts.csv").write_text(
        "caption,control_video_path,image_path,steps,num_frames,height,width\na cat,a.mp4,a.png,1,5,16,16\n"
    )
    keys = {"callbacks.validation.dataset_file": str(prompts), "training.loop.max_train_steps": 1}
    with pytest.raises(InputError, match="video_path is set"):
        runs.fit(tmp_path / "run", keys)
    runs.fit(tmp_path / "run", keys | {"callbacks.validation.use_validation_media_conditioning": False})
    assert len(list(tmp_path.glob("run/validation/1/*.mp4"))) == 1


def test_any_value_under_any_key_loads_or_is_an_input_error():
    rng, keys = random.Random(0), [*FASTVIDEO_KEYS, *keys_of(RunConfig), "extends"]
    values = [None, True, -1, 0.5, "", "text", [], ["a", 1], [{}], {}, {"a": 1}, {1: 2}]
    refused = 0
    for _ in range(1000):
        try:
            loaded({key: rng.choice(values) for key in rng.sample(keys, 2)})
        except InputError:
            refused += 1
    assert 500 < refused < 1000


@pytest.mark.parametrize("hardware", ["h100-1", "h100-3", "v5p-64"])
def test_the_global_batch_is_the_files_on_any_devices(hardware):
    machine = {"num_gpus": 8, "sp_size": 2, "hsdp_replicate_dim": 2, "hsdp_shard_dim": 4}
    keys = {"models.student.init_from": "tiny-wan", "training.distributed": machine}
    keys |= {"training.data.train_batch_size": 3, "training.loop.gradient_accumulation_steps": 5}
    assert "60 rows" in plan(loaded(keys), Machine.named(hardware)).summary()


@pytest.mark.parametrize(("model", "frames"), [("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", 77), ("Lightricks/LTX-2", 153)])
def test_a_workload_takes_either_family(model, frames):
    config = load_config("lora_t2v", {"models.student.init_from": model})
    assert f"({frames} x 480 x 832)" in plan(config, Machine.named("h100-8")).summary()


@pytest.mark.parametrize(
    ("name", "method", "frames", "dropout", "own"),
    [
        ("full_t2v", "finetune", 20, 0.1, {}),
        ("vsa_t2v", "finetune", 20, 0.1, {"training.vsa.sparsity": 0.8}),
        ("lora_t2v", "finetune", 20, 0.1, {"models.student.lora.enable": True, "models.student.lora.rank": 32}),
        ("ode_init", "kd", 21, 0.1, {"method.causal": True}),
        ("dmd_t2v", "dmd2", 20, 0, {"method.dmd_denoising_steps": [1000, 757, 522]}),
        ("self_forcing_t2v", "self_forcing", 21, 0, {"method.real_score_guidance_scale": 4.5}),
    ],
)
def test_the_workloads_have_fastvideos_settings(name, method, frames, dropout, own):
    config = load_config(name)
    training = config.training
    assert (config.method.target, training.data.num_latent_t, training.data.training_cfg_rate) == (
        method,
        frames,
        dropout,
    )
    assert (training.global_batch_size, training.optimizer.learning_rate, training.optimizer.weight_decay) == (
        8,
        5e-5,
        1e-4,
    )
    assert {key: peek(as_tree(config), key) for key in own} == own
    assert config.callbacks.validation is None
    validation = load_config(name, {"callbacks.validation.dataset_file": "prompts.txt"}).callbacks.validation
    assert (validation.every_steps, validation.sampling_steps, validation.guidance_scale) == (200, (50,), 3)
