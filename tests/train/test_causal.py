"""ODE initialisation, diffusion and teacher forcing, and self-forcing."""

import shutil
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from diffusers import WanTransformer3DModel

from jaxvideo import InputError, Pipeline
from jaxvideo.attention import Visibility
from jaxvideo.data import Loader, open_dataset
from jaxvideo.diffusion.noise import Levels
from jaxvideo.inference.denoising import Denoising
from jaxvideo.runs import open_model
from jaxvideo.sharding import make_mesh
from jaxvideo.train.draws import Draws
from jaxvideo.train.losses import Microbatch
from jaxvideo.train.methods.forcing import level_weights
from jaxvideo.train.methods.kd import Kd
from jaxvideo.train.rollouts import BlockRollout
from jaxvideo.train.trainer import Trainer
from jaxvideo.train.trajectories import Trajectories
from jaxvideo.train.trajectory_making import open_trajectories
from tests.oracles import masked_velocity, relative_error
from tests.training import losses, random_rows, snapshot, stored_state

SHAPE = (4, 4, 2, 6)
ROWS = random_rows(shape=SHAPE)
SHARED = {
    "pipeline.dit_config.num_frames_per_block": 2,
    "training.data": {"global_batch_size": 4, "seed": 5, "num_frames": 13, "num_height": 16, "num_width": 48},
    "training.loop.max_train_steps": 3,
    "training.checkpoint.training_state_checkpointing_steps": 2,
    "callbacks.collapse_watch.every_steps": 0,
}
METHODS = {
    "kd": {
        "_target_": "kd",
        "causal": True,
        "teacher_inference_steps": 4,
        "student_sample_steps": 2,
        "teacher_guidance_scale": 2,
        "trajectories_per_prompt": 4,
    },
    "diffusion_forcing": {"_target_": "diffusion_forcing"},
    "teacher_forcing": {"_target_": "teacher_forcing"},
    "self_forcing": {"_target_": "self_forcing", "context_noise": 100, "real_score_guidance_scale": 2},
}
BLOCK_MASK = np.arange(4)[:, None] // 2 >= np.arange(4) // 2


def fit(runs, name, folder, overrides=None):
    return runs.fit(folder / "run", SHARED | {"method": METHODS[name]} | (overrides or {}), dataset=ROWS)


@pytest.fixture(scope="module")
def finished(runs, tmp_path_factory):
    made, release = {}, Trainer.release

    def compiled_once(trainer):
        assert trainer.program.step._cache_size() == 1
        release(trainer)

    def get(name):
        if name not in made:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(Trainer, "release", compiled_once)
                made[name] = fit(runs, name, tmp_path_factory.mktemp(name))
        return made[name]

    return get


@pytest.fixture(scope="module")
def theirs(runs):
    return WanTransformer3DModel.from_pretrained(runs.model / "transformer").requires_grad_(False)


def first_draws():
    return Draws(jax.random.fold_in(jax.random.key(5), 1), jnp.arange(4))


@pytest.mark.parametrize("name", ["kd", "teacher_forcing", "self_forcing"])
def test_a_2x2x2_mesh_gives_the_losses_of_one_device(runs, finished, name, tmp_path):
    mesh = {"training.distributed.mesh": {"data": 2, "fsdp": 2, "sequence": 2}}
    assert losses(fit(runs, name, tmp_path, mesh)) == pytest.approx(losses(finished(name)), rel=1e-4)


@pytest.mark.parametrize("name", ["kd", "self_forcing"])
def test_a_run_resumes_bit_for_bit(runs, finished, name, tmp_path):
    unbroken = finished(name)
    shutil.copytree(unbroken.path.parent, tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "run/checkpoints/3")
    assert losses(fit(runs, name, tmp_path)) == losses(unbroken)
    jax.tree.map(
        np.testing.assert_array_equal, *(stored_state(p, role=None) for p in (tmp_path / "run", unbroken.path))
    )


def test_the_weights_of_the_levels():
    expected = [0, 0.004870, 1.107882, 1.579605, 1.107882, 0.004870]
    assert level_weights()[[0, 1, 250, 500, 750, 999]] == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize("name", ["diffusion_forcing", "teacher_forcing"])
def test_the_forcing_losses_match_masked_passes_in_diffusers(finished, theirs, name):
    batch, draws = next(Loader(ROWS, batch_size=4, seed=5, max_text_length=512).batches()), first_draws()
    mean, deviation = (np.float32(v).reshape(4, 1, 1, 1) for v in ([0.3, -0.5, 0.1, 0.7], [1.5, 0.6, 2.0, 0.9]))
    clean, noise = (batch.latents - mean) / deviation, np.array(draws.normal("noise", SHAPE))
    index = (1000 * np.array(draws.uniform_by_block("level", 4, 2))).astype(int)
    level = (3 * (1 - index / 1000) / (1 + 2 * (1 - index / 1000))).astype(np.float32)

    def velocity(level):
        sigma = level[:, None, :, None, None]
        return masked_velocity(
            theirs, (1 - sigma) * clean + sigma * noise, 1000 * level, batch.text, BLOCK_MASK
        ).numpy()

    predicted = velocity(level)
    if name == "teacher_forcing":
        predicted[:, :, 2:] = velocity(level * np.float32([0, 0, 1, 1]))[:, :, 2:]
    expected = np.mean(level_weights()[index] * np.square(predicted - (noise - clean)).mean((1, 3, 4)))
    assert losses(finished(name))[0] == pytest.approx(expected, rel=1e-4)
    record = finished(name).pipeline().record
    assert (record.solver, record.guidance, record.causal.num_frames_per_block) == ("unipc", 5, 2)


def test_trajectories_are_the_teachers_and_the_loss_pairs_each_state_with_its_own_level(runs, finished, theirs):
    run = finished("kd")
    stored = open_dataset(run.path.with_name("run-trajectories"))
    row = stored[11]
    states, text = row["trajectory_latents"].astype(np.float32), row["text_embedding"][None]
    assert (len(stored), row["trajectory_latents"].dtype.name, row["trajectory_timesteps"].tolist()) == (
        40,
        "bfloat16",
        [1000, 750, 0],
    )
    [negative], x = Pipeline.from_pretrained(runs.model)._text_encoder([""]), states[:1]
    for level, after in ((1, 0.9), (0.9, 0.75)):
        v, u = (
            masked_velocity(theirs, x, np.full((1, 4), 1000 * level), t, np.ones((4, 4), bool)).numpy()
            for t in (text, negative[None])
        )
        x = x + (after - level) * (u + 2 * (v - u))
    assert relative_error(states[1], x[0]) < 0.01  # bfloat16

    rows = {row["id"]: row for row in map(stored.read, range(40))}
    batch = next(Loader(list(stored), batch_size=4, seed=5, max_text_length=512).batches())
    states = np.array([rows[name]["trajectory_latents"] for name in batch.ids], np.float32)
    is_later = np.array(first_draws().uniform_by_block("level", 4, 2)) >= 0.5
    sigma = np.where(is_later, 0.75, 1).astype(np.float32)[:, None, :, None, None]
    noisy = np.where(sigma < 1, states[:, 1], states[:, 0])
    v = masked_velocity(theirs, noisy, 1000 * sigma[:, 0, :, 0, 0], batch.text, BLOCK_MASK).numpy()
    assert losses(run)[0] == pytest.approx(0.5 * np.mean(np.square(noisy - sigma * v - states[:, 2])), rel=1e-4)
    assert run.pipeline().record.timesteps == (1000, 750)


def test_only_missing_trajectories_are_made_and_other_settings_are_refused(runs, finished, tmp_path, monkeypatch):
    cache = shutil.copytree(finished("kd").path.with_name("run-trajectories"), tmp_path / "cache")
    before, batches, states = snapshot(cache), [], Denoising.states
    max(cache.glob("*.parquet")).unlink()
    monkeypatch.setattr(Denoising, "states", lambda self: (batches.append(1), states(self))[1])
    settings = {"method.teacher_path_cache": str(cache), "training.loop.max_train_steps": 1}
    with pytest.raises(InputError, match="made with guidance 2.0, not 3.0"):
        fit(runs, "kd", tmp_path, settings | {"method.teacher_guidance_scale": 3})
    assert not batches
    fit(runs, "kd", tmp_path, settings)
    assert (snapshot(cache), len(batches)) == (before, 1)


def test_fastvideos_trajectories_hold_the_state_after_each_timestep(tmp_path, caplog):
    timesteps = 1000 * 5 * (1 - np.arange(48) / 48) / (1 + 4 * (1 - np.arange(48) / 48))
    after_step = np.arange(48).reshape(1, 48, 1, 1, 1, 1) + np.zeros((1, 48, 1, 1, 2, 2))
    row = {"id": "a"}
    for name, tensor in {
        "text_embedding": np.ones((2, 4)),
        "trajectory_latents": after_step,
        "trajectory_timesteps": timesteps,
    }.items():
        row |= {
            f"{name}_bytes": np.float32(tensor).tobytes(),
            f"{name}_shape": tensor.shape,
            f"{name}_dtype": "float32",
        }
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "ode.parquet")
    for method in (Kd(), Kd(t_list=[995, 937, 833, 624, 0])):
        source = Trajectories(open_dataset(tmp_path), method, "")
        assert source.timesteps == pytest.approx([995.763, 937.5, 833.333, 625], abs=1e-3)
        assert source[0]["vae_latent"][:, 0, 0, 0].tolist() == [0, 11, 23, 35, 47]
    with pytest.raises(InputError, match="no state at 1000. Use 996"):
        Trajectories(open_dataset(tmp_path), Kd(t_list=[1000, 937, 0]), "")
    with caplog.at_level("INFO", "jaxvideo"):
        open_trajectories(Kd(teacher_guidance_scale=6), None, None, open_dataset(tmp_path))
    assert "holds its trajectories already: method.teacher_guidance_scale." in caplog.text


@dataclass
class Student:
    network: object
    weights: dict
    learning_weights: dict

    def by_block(self, *, learning):
        return self.network.block_denoiser(self.learning_weights if learning else self.weights, np.float32)

    def empty_cache(self, shape):
        return self.network.empty_cache(shape, np.float32)


def test_the_rollout_and_its_gradient_match_a_plain_loop_in_diffusers(runs):
    """Blocks of 3, 2 and 2 behind a window. The first does not learn, and no gradient crosses blocks or steps."""
    family, shape, exits = open_model(runs.model)[0], (4, 7, 2, 6), np.int32([1, 0, 1])
    rollout = BlockRollout(
        Levels.of(np.array([1000.0, 500]), 1), Visibility(2, 4, sinks=1), 7, None, first_learning_frame=1
    )
    draws, text = Draws(jax.random.key(0), jnp.arange(1)), ROWS[0]["text_embedding"][None]
    weights, name = family.experts[0].load(make_mesh(), np.float32, gated=False), "blocks.N.attn1.to_k.weight"

    def total(learning):
        networks, batch = (
            Student(family.network, weights, weights | {name: learning}),
            Microbatch(None, None, shape, text, None, draws, None),
        )
        sample = rollout.sample(networks, batch, draws, jnp.asarray(exits), learning=True)
        return jnp.sin(sample).sum(), sample

    gradient, sample = jax.jit(jax.grad(total, has_aux=True))(weights[name])

    model, done = WanTransformer3DModel.from_pretrained(runs.model / "transformer"), torch.zeros(1, 4, 0, 2, 6)
    mask = np.array([[str(key) in seen for key in range(7)] for seen in ["012"] * 3 + ["0234"] * 2 + ["0456"] * 2])
    for number, length in enumerate((3, 2, 2)):
        start, own = done.shape[2], draws.apart(number)
        x = torch.tensor(np.array(own.normal("start", (4, length, 2, 6))))

        def cached(module, inputs, output, start=start):
            return torch.cat([output[:, : 3 * start].detach(), output[:, 3 * start :]], 1)

        hooks = [part.register_forward_hook(cached) for b in model.blocks for part in (b.attn1.norm_k, b.attn1.to_v)]
        for step, level in enumerate([1, 0.5][: exits[number] + 1]):
            timesteps = 1000 * level * (np.arange(start + length) >= start)[None]
            seen = mask[: start + length, : start + length]
            clean = x - level * masked_velocity(model, torch.cat([done, x], 2), timesteps, text, seen)[:, :, start:]
            x = 0.5 * clean.detach() + 0.5 * torch.tensor(
                np.array(own.apart(step).normal("rollout", (4, length, 2, 6)))
            )
        if number:
            clean.sin().sum().backward()
        done = torch.cat([done, clean.detach()], 2)
        for hook in hooks:
            hook.remove()
    assert relative_error(sample, done) < 1e-4
    assert relative_error(gradient, torch.stack([block.attn1.to_k.weight.grad for block in model.blocks])) < 1e-4


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("self_forcing", {"method.rollout_mode": "data"}, "rollout_mode must be simulate"),
        (
            "self_forcing",
            {"pipeline.dit_config.local_attn_size": 2, "pipeline.dit_config.sink_size": 1},
            "Use 3 or more",
        ),
        ("self_forcing", {"pipeline.dit_config.local_attn_size": 2, "training.data.num_latent_t": 5}, "a block of 3"),
        ("self_forcing", {"method.chunk_size": 3}, "num_frames_per_block is 2 but method.chunk_size is 3"),
        ("teacher_forcing", {"pipeline.dit_config.local_attn_size": 3}, "teacher_forcing takes no window"),
        ("diffusion_forcing", {"training.vsa.sparsity": 0.5}, "cannot also be sparse"),
        ("diffusion_forcing", {"method": {}}, "num_frames_per_block is set, but the method is not causal"),
        ("kd", {"callbacks.validation.dataset_file": "none.txt"}, "none.txt"),
        ("kd", {"method.t_list": [1000, 800, 0]}, "no state at 800. Use 750"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(runs, tmp_path, name, overrides, message):
    with pytest.raises(InputError, match=message):
        fit(runs, name, tmp_path, overrides)
    assert not list(tmp_path.iterdir())


def test_a_causal_checkpoint_is_no_teacher_and_takes_no_bidirectional_method(runs, finished, tmp_path):
    causal = {"models.student.init_from": str(finished("diffusion_forcing").path)}
    with pytest.raises(InputError, match="The teacher must be bidirectional"):
        fit(runs, "self_forcing", tmp_path, causal)
    with pytest.raises(InputError, match="is causal, which finetune would undo"):
        runs.fit(tmp_path, causal)
