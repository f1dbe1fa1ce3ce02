import gc
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from diffusers import WanTransformer3DModel

from jaxvideo import InputError
from jaxvideo.data import Loader, open_dataset
from jaxvideo.errors import DivergenceError
from jaxvideo.runs.folder import RunFolder
from jaxvideo.train.draws import Draws
from jaxvideo.train.losses import Loss
from jaxvideo.train.methods import Method
from jaxvideo.train.trainer import Trainer
from tests.training import LATENT_SHAPE, SPARSE, losses, random_rows, stored_state, write_rows

ONE_STEP = {"training.loop.max_train_steps": 1}


def test_training_matches_diffusers_under_torch(runs, dense_run):
    """Only the rows and random numbers are shared. Normalising, noising, the network, clipping and AdamW are not."""
    model = WanTransformer3DModel.from_pretrained(runs.model / "transformer")
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.01)
    mean, deviation = (torch.tensor(v).view(4, 1, 1, 1) for v in ([0.3, -0.5, 0.1, 0.7], [1.5, 0.6, 2.0, 0.9]))
    batches = Loader(open_dataset(runs.data), batch_size=4, seed=5, max_text_length=512).batches()
    dropped = 0
    for row, batch in zip(dense_run.metrics, batches, strict=False):
        draws = Draws(jax.random.fold_in(jax.random.key(5), row["step"]), jnp.arange(4))
        coin, u, noise = (
            torch.tensor(np.array(draw))
            for draw in (draws.uniform("caption dropout"), draws.uniform("level"), draws.normal("noise", LATENT_SHAPE))
        )
        unshifted = 1 - torch.floor(1000 * u) / 1000
        sigma = (3 * unshifted / (1 + 2 * unshifted)).view(4, 1, 1, 1, 1)
        clean = (torch.tensor(batch.latents) - mean) / deviation
        text = torch.nn.functional.pad(torch.tensor(batch.text), (0, 0, 0, 512 - 16)) * (coin >= 0.3).view(4, 1, 1)
        dropped += (coin < 0.3).sum()
        velocity = model((1 - sigma) * clean + sigma * noise, 1000 * sigma.flatten(), text).sample
        loss = (velocity - (noise - clean)).square().mean()
        optimiser.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        assert (row["loss"], row["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    assert 0 < dropped < 24


def test_each_step_has_one_line_of_metrics(dense_run):
    assert [row["step"] for row in dense_run.metrics] == [1, 2, 3, 4, 5, 6]
    for row in dense_run.metrics:
        assert list(row) == [
            "step",
            "loss",
            "grad_norm",
            "learning_rate",
            "step_time",
            "data_wait",
            "tokens_per_second",
        ]
        assert row["tokens_per_second"] * row["step_time"] == pytest.approx(4 * 45)


@pytest.mark.parametrize(("kind", "overrides"), [("dense_run", {}), ("sparse_run", SPARSE)])
def test_a_2x2x2_mesh_gives_the_losses_of_one_device(runs, request, kind, overrides, tmp_path, monkeypatch):
    shards, release = {}, Trainer.release

    def look_first(trainer):
        for part in ("weights", "adam_mean", "adam_variance", "ema"):
            weight = getattr(trainer.state["student"], part)["blocks.N.attn1.to_q.weight"]
            shards[part] = weight.size // weight.addressable_shards[0].data.size
        release(trainer)

    monkeypatch.setattr(Trainer, "release", look_first)
    sharded = runs.fit(tmp_path, overrides | {"training.distributed.mesh": {"data": 2, "fsdp": 2, "sequence": 2}})
    assert list(shards.values()) == [4] * 4
    assert losses(sharded) == pytest.approx(losses(request.getfixturevalue(kind)), abs=1e-4)


def test_accumulation_does_not_change_the_losses(runs, dense_run, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "jaxvideo"):
        split = runs.fit(tmp_path, {"training.data.train_batch_size": 1})
    assert "4 microbatch" in caplog.text
    assert losses(split) == pytest.approx(losses(dense_run), abs=1e-5)
    assert [row["grad_norm"] for row in split.metrics] == pytest.approx(
        [r["grad_norm"] for r in dense_run.metrics], 1e-4
    )


def test_a_ramp_starts_as_the_dense_model_and_records_how_far_it_got(runs, dense_run, sparse_run, tmp_path):
    ramp = {"training.vsa.decay_rate": 0.2, "training.vsa.decay_interval_steps": 2, "training.loop.max_train_steps": 2}
    run = runs.fit(tmp_path, SPARSE | ramp)
    assert losses(run)[0] == pytest.approx(losses(dense_run)[0], abs=1e-5)
    assert losses(sparse_run)[0] != pytest.approx(losses(dense_run)[0], abs=1e-4)
    assert run.pipeline().record.sparsity == 0.2
    assert np.abs(stored_state(sparse_run.path)["weights"]["blocks.N.to_gate_compress.weight"]).max() > 0


def test_the_largest_shape_is_rehearsed_first_and_leaves_no_trace(runs, tmp_path, monkeypatch):
    rows, shapes, place = random_rows(9, (4, 1, 2, 2)) + random_rows(1), [], Trainer._place
    monkeypatch.setattr(
        Trainer, "_place", lambda self, batch: (shapes.append(batch.latents.shape[1:]), place(self, batch))[1]
    )
    rehearsed = runs.fit(tmp_path / "rehearsed", ONE_STEP, dataset=rows)
    assert shapes == [LATENT_SHAPE, (4, 1, 2, 2)]
    monkeypatch.setattr(Trainer, "_rehearse", lambda *_: None)
    plain = runs.fit(tmp_path / "plain", ONE_STEP, dataset=rows)
    jax.tree.map(np.testing.assert_array_equal, stored_state(rehearsed.path), stored_state(plain.path))


class Poisoned(Method):
    """A method of the user's own, which is not finite on rows that hold a huge value."""

    def losses(self, setup):
        def loss(networks, batch):
            velocity = networks.learner(batch.latents, jnp.full((len(batch.text), 1), 500.0), batch.text)
            return jnp.mean(velocity**2) * jnp.where(batch.latents.max() > 1e6, jnp.nan, 1)

        return [Loss("student", loss)]


def test_non_finite_steps_are_skipped_and_a_streak_stops_the_run(runs, tmp_path, caplog):
    rows, settings = random_rows(3), {"training.data.global_batch_size": 1, "training.loop.max_train_steps": 30}
    rows[1]["vae_latent"][0, 0, 0, 0] = 1e9
    run = runs.fit(tmp_path / "some", settings, dataset=rows, method=Poisoned())
    assert losses(run).count(None) == caplog.text.count("Its rows: clip1\n") == 10
    state = stored_state(run.path)
    assert state["updates"] == 20
    assert all(np.isfinite(tensor).all() for tensor in jax.tree.leaves(state))

    with pytest.raises(DivergenceError, match="10 steps in a row"):
        runs.fit(tmp_path / "all", settings, dataset=rows[1:2], method=Poisoned())
    assert stored_state(tmp_path / "all")["updates"] == 0


def test_fit_leaves_nothing_on_the_devices(runs, dense_run, tmp_path):
    gc.collect()
    before = sum(array.nbytes for array in jax.live_arrays())
    gc.disable()  # a notebook cannot wait for the cycle collector
    try:
        kept = [runs.fit(tmp_path / name, ONE_STEP) for name in "ab"]
        assert sum(array.nbytes for array in jax.live_arrays()) - before < 1000, kept
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"models.student.init_from": "no-such-model"}, "There is no model 'no-such-model'"),
        ({"training.data.data_path": None}, "training.data.data_path is not set"),
        ({"training.data.data_path": "nowhere"}, "nowhere"),
        ({"training.data.num_frames": 80}, "training.data: num_frames 80 .* 77 or 81"),
        ({"callbacks.validation.dataset_file": "none.txt"}, "none.txt"),
    ],
)
def test_bad_input_is_refused_before_the_folder_is_made(runs, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        runs.fit(tmp_path / "run", overrides)
    assert not (tmp_path / "run").exists()


def test_latents_of_another_model_are_refused(runs, tmp_path):
    data = write_rows(tmp_path / "data", random_rows(shape=(16, 3, 10, 6)))
    with pytest.raises(InputError, match=r"rows.parquet.*row 0.*16 channels, but the model takes 4"):
        runs.fit(tmp_path / "run", {"training.data.data_path": str(data)})


def test_a_corrupt_row_stops_the_run_with_its_progress_saved(runs, tmp_path):
    rows = random_rows(40)
    file = write_rows(tmp_path / "data", rows) / "rows.parquet"
    order = Loader(open_dataset(file), batch_size=4, seed=5, max_text_length=512).batches(3)
    number = int(next(order).ids[0].removeprefix("clip"))
    content = bytearray(file.read_bytes())
    content[content.index(rows[number]["vae_latent"].tobytes()) + 9] ^= 1
    file.write_bytes(content)
    with pytest.raises(InputError, match=rf"rows.parquet.*row {number}\b"):
        runs.fit(tmp_path / "run", {"training.data.data_path": str(file)})
    assert RunFolder(tmp_path / "run").steps() == [3]


def test_a_folder_of_other_files_or_a_full_disk_is_refused(runs, tmp_path, monkeypatch):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(InputError, match="never overwritten"):
        runs.fit(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]
    monkeypatch.setattr("shutil.disk_usage", lambda path: type("Usage", (), {"free": 10**6}))
    with pytest.raises(InputError, match="GiB free and needs"):
        runs.fit(tmp_path / "run")
