"""Training with two experts, and from first frames."""

import json
import shutil
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from diffusers import WanTransformer3DModel

from jaxvideo import InputError, Pipeline
from jaxvideo.data import Loader
from jaxvideo.media import write_image
from jaxvideo.models.wan.network import WanNetwork
from jaxvideo.train.draws import Draws
from jaxvideo.train.flow_loss import flow_loss
from jaxvideo.train.losses import Loss
from jaxvideo.train.methods import Method
from jaxvideo.train.methods.base import Prepared
from jaxvideo.train.methods.kd import Kd
from tests.oracles import write_random_i2v_a14b, write_random_t2v_a14b, write_random_ti2v
from tests.training import LATENT_SHAPE, Runs, losses, random_rows, stored_state

MEAN, DEVIATION = (torch.tensor(v).view(4, 1, 1, 1) for v in ([0.3, -0.5, 0.1, 0.7], [1.5, 0.6, 2.0, 0.9]))
IMAGE_ROWS = [
    row | {"first_frame_latent": other["vae_latent"]}
    for row, other in zip(random_rows(), random_rows(seed=1), strict=True)
]
SETTINGS = {"training.data.training_cfg_rate": 0, "pipeline.flow_shift": 5}


def drawn_for(step, rows):
    """The batch of a step and its random numbers, as torch tensors."""
    loader = Loader(rows, batch_size=4, seed=5, max_text_length=512, first_frames=rows is IMAGE_ROWS)
    batch, draws = next(loader.batches(step - 1)), Draws(jax.random.fold_in(jax.random.key(5), step), jnp.arange(4))
    drawn = draws.uniform("level"), draws.normal("noise", LATENT_SHAPE), draws.uniform("first frame")
    text = torch.nn.functional.pad(torch.tensor(batch.text), (0, 0, 0, 512 - 16))
    return batch, (torch.tensor(batch.latents) - MEAN) / DEVIATION, text, *(torch.tensor(np.array(x)) for x in drawn)


def level_of(index):
    return (5 * (1 - index / 1000) / (1 + 4 * (1 - index / 1000))).view(4, 1, 1, 1, 1)


@pytest.fixture(scope="module")
def image_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("i2v")
    write_image(folder / "first.png", np.random.default_rng(0).integers(256, size=(80, 48, 3), dtype=np.uint8))
    size = {"height": 80, "width": 48, "num_frames": 9, "steps": 2, "guidance": 1}
    (folder / "prompts.json").write_text(json.dumps([{"caption": "a cat", "image_path": "first.png"} | size]))
    runs = Runs(write_random_i2v_a14b(folder / "model"), None)
    settings = SETTINGS | {
        "callbacks.validation": {"dataset_file": str(folder / "prompts.json"), "run_at_start": False},
        "training.checkpoint.training_state_checkpointing_steps": 3,
    }
    return runs, settings, runs.fit(folder / "run", settings, dataset=IMAGE_ROWS)


@pytest.mark.parametrize(
    ("expert", "component", "span"), [(1, "transformer", (0, 358)), (2, "transformer_2", (358, 1000))]
)
def test_each_expert_learns_on_its_own_range_from_the_stored_first_frames(image_runs, expert, component, span):
    runs, _, run = image_runs
    row = next(row for row in run.metrics if row["student_expert"] == expert)
    batch, clean, text, u, noise, _ = drawn_for(row["step"], IMAGE_ROWS)
    sigma = level_of(span[0] + torch.floor(u * (span[1] - span[0])))
    mask = (torch.arange(3) == 0).float().view(3, 1, 1).expand(4, 4, 3, 10, 6)
    inputs = torch.cat([(1 - sigma) * clean + sigma * noise, mask, torch.tensor(batch.first_frames)], dim=1)
    velocity = WanTransformer3DModel.from_pretrained(runs.model / component)(
        inputs, 1000 * sigma.flatten(), text
    ).sample
    assert row["loss"] == pytest.approx((velocity - (noise - clean)).square().mean().item(), rel=1e-4)


def test_both_experts_resume_and_export(image_runs, tmp_path):
    runs, settings, run = image_runs
    folder = shutil.copytree(run.path, tmp_path / "run")
    shutil.rmtree(folder / "checkpoints/6")
    assert losses(runs.fit(folder, settings, dataset=IMAGE_ROWS)) == losses(run)
    state, turns = stored_state(run.path, role=None), [row["student_expert"] for row in run.metrics]
    jax.tree.map(np.testing.assert_array_equal, stored_state(folder, role=None), state)
    assert [state[role]["updates"] for role in ("student", "student_2")] == [turns.count(1), turns.count(2)]
    exported = Pipeline.from_pretrained(run.export(tmp_path / "model")).experts
    for number, role in enumerate(("student", "student_2")):
        np.testing.assert_array_equal(exported[number]["proj_out.weight"], state[role]["ema"]["proj_out.weight"])
    assert len(list(run.path.glob("validation/6/*.mp4"))) == 1


def test_data_without_first_frames_is_refused(image_runs, tmp_path):
    with pytest.raises(InputError, match="first_frame_latent is missing"):
        image_runs[0].fit(tmp_path, dataset=random_rows())


def test_a_ti2v_model_sometimes_keeps_the_first_frame_clean(tmp_path):
    runs, rows = Runs(write_random_ti2v(tmp_path / "model"), None), random_rows()
    settings = SETTINGS | {"training.model.first_frame_conditioning_p": 0.5, "training.loop.max_train_steps": 1}
    [loss] = losses(runs.fit(tmp_path / "run", settings, dataset=rows))
    _, clean, text, u, noise, coin = drawn_for(1, rows)
    model, expected = WanTransformer3DModel.from_pretrained(runs.model / "transformer"), []
    for row, (sigma, given) in enumerate(zip(level_of(torch.floor(1000 * u)), (coin < 0.5).int(), strict=True)):
        noisy, timesteps = (1 - sigma) * clean[row] + sigma * noise[row], torch.full((3, 15), 1000 * sigma.item())
        noisy[:, :given], timesteps[:given] = clean[row, :, :given], 0
        velocity = model(noisy[None], timesteps.view(1, 45), text[row, None]).sample[0]
        expected.append((velocity - (noise - clean)[row])[:, given:].square().mean().item())
    assert 0 < (coin < 0.5).sum() < 4
    assert loss == pytest.approx(np.mean(expected), rel=1e-4)


def test_a_still_that_is_given_has_no_loss():
    still = jnp.ones((1, 4, 1, 2, 2))
    assert flow_loss(lambda x, t, c: x, still, None, -still, jnp.array([0.5]), from_image=jnp.array([True])) == 0


def test_dmd2_calls_every_expert_only_in_its_range_and_steps_only_those_that_learn(tmp_path, monkeypatch):
    calls = []

    def spy(network, weights, *arguments):
        def call(latents, timesteps, text, fps):
            jax.debug.callback(lambda *seen: calls.append(seen), weights["proj_out.bias"][0], timesteps)
            return latents * weights["proj_out.bias"][0]  # the network itself is not under test, and is slow to compile

        return call

    monkeypatch.setattr(WanNetwork, "denoiser", spy)
    runs = Runs(write_random_t2v_a14b(tmp_path / "model"), None)
    method = {"_target_": "dmd2", "rollout_mode": "simulate", "dmd_denoising_steps": [1000, 900, 500]}
    settings = {"method": method, "training.optimizer.learning_rate": 1e-6, "training.loop.max_train_steps": 12}
    size = {"training.data.num_frames": 1, "training.data.num_height": 16, "training.data.num_width": 16}
    run = runs.fit(
        tmp_path / "run",
        SETTINGS | settings | size | {"callbacks.collapse_watch.every_steps": 0},
        dataset=random_rows(),
    )

    biases = [float(expert["proj_out.bias"][0]) for expert in Pipeline.from_pretrained(runs.model).experts]
    assert len(calls) > 60
    for bias, timesteps in calls:
        assert ((timesteps >= 875) == (abs(bias - biases[0]) < abs(bias - biases[1]))).all()
    state = stored_state(run.path, role=None)
    for role in ("student", "critic"):
        turns = [row[f"{role}_expert"] for row in run.metrics]
        assert [state[role]["updates"], state[f"{role}_2"]["updates"]] == [turns.count(1), turns.count(2)]
        assert set(turns) == {1, 2}


@pytest.fixture
def linear_experts(tmp_path, monkeypatch):
    """Runs on two experts whose velocity is one of their weights times the latents, and those two weights."""

    def linear(network, weights, *arguments):
        return lambda latents, timesteps, text, fps: latents * weights["proj_out.bias"][0]

    monkeypatch.setattr(WanNetwork, "denoiser", linear)
    runs = Runs(write_random_t2v_a14b(tmp_path / "model"), None)
    return runs, [float(expert["proj_out.bias"][0]) for expert in Pipeline.from_pretrained(runs.model).experts]


class EvenLevels(Method):
    """It knows nothing of experts."""

    def losses(self, setup):
        def loss(networks, batch):
            level = 0.7 + 0.3 * batch.draws.uniform("level")
            return flow_loss(
                networks.learner, batch.latents, batch.text, batch.draws.normal("noise", batch.shape), level
            )

        return [Loss("student", loss)]


def test_each_sample_of_a_custom_method_trains_the_expert_that_serves_its_timestep(linear_experts, tmp_path):
    (runs, weights), rows = linear_experts, random_rows()
    settings = {"training.optimizer.learning_rate": 1e-9, "training.loop.max_train_steps": 12}
    run, served = runs.fit(tmp_path / "run", SETTINGS | settings, dataset=rows, method=EvenLevels()), []
    for row in run.metrics:
        _, clean, _, u, noise, _ = drawn_for(row["step"], rows)
        sigma, slopes = (0.7 + 0.3 * u).view(4, 1, 1, 1, 1), torch.tensor(weights, requires_grad=True)
        velocity = torch.where(sigma >= 0.875, *slopes) * ((1 - sigma) * clean + sigma * noise)
        (loss := (velocity - (noise - clean)).square().mean()).backward()
        assert (row["loss"], row["grad_norm"]) == pytest.approx((loss.item(), slopes.grad.norm().item()), rel=1e-4)
        served.append((slopes.grad != 0).numpy())
    state = stored_state(run.path, role=None)
    assert [state["student"]["updates"], state["student_2"]["updates"]] == np.sum(served, axis=0).tolist()
    assert 12 < np.sum(served) < 24  # in some steps both learn, and in some only one


def test_kd_trains_each_expert_on_its_own_states(linear_experts, tmp_path):
    (runs, weights), timesteps = linear_experts, np.array([1000, 900, 500, 200, 0], np.float32)
    states = np.broadcast_to(np.arange(1, 6, dtype=np.float32).reshape(5, 1, 1, 1, 1), (5, 4, 1, 2, 2))
    text = random_rows()[0]["text_embedding"]
    method = Kd(t_list=timesteps.tolist())
    prepared = Prepared(method, [{"vae_latent": states.reshape(20, 1, 2, 2), "text_embedding": text}], 5)
    settings = {"training.optimizer.learning_rate": 1e-9, "training.data.global_batch_size": 1, "method._target_": "kd"}
    with mock.patch.object(Kd, "prepare", return_value=prepared):
        run = runs.fit(tmp_path / "run", SETTINGS | settings, dataset=random_rows(), method=method)
    for row in run.metrics:
        own = (0, 1) if row["student_expert"] == 1 else (2, 3)
        errors = [(n + 1) * (1 - timesteps[n] / 1000 * weights[row["student_expert"] - 1]) - 5 for n in own]
        assert any(row["loss"] == pytest.approx(0.5 * error**2, rel=1e-5) for error in errors)
    assert {row["student_expert"] for row in run.metrics} == {1, 2}
