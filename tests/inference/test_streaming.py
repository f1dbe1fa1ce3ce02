import itertools
import json
import shutil
from unittest import mock

import jax
import numpy as np
import pytest
import torch
from diffusers import WanTransformer3DModel

from jaxvideo import InputError, Pipeline
from jaxvideo.diffusion import samplers
from jaxvideo.inference import denoising, residence
from jaxvideo.inference.prompts import Prompt
from jaxvideo.models.experts import Expert
from tests.oracles import masked_velocity, relative_error, write_random_t2v_a14b

SIZE = {"height": 16, "width": 32}


def as_released(model, folder):
    """With the class names that FastVideo gives its causal models."""
    shutil.copytree(model, folder)
    for file, name in (
        ("model_index.json", "WanCausalDMDPipeline"),
        ("transformer/config.json", "CausalWanTransformer3DModel"),
    ):
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | {"_class_name": name}))
    return Pipeline.from_pretrained(folder)


@pytest.fixture(scope="module")
def pipeline(wan_folder, tmp_path_factory):
    return as_released(wan_folder, tmp_path_factory.mktemp("released") / "SFWan2.1-T2V-1.3B-Diffusers")


def test_a_released_folder_has_its_schedule(pipeline):
    record = pipeline.record
    assert record.timesteps == pytest.approx((1000, 937.5, 833.333, 625), abs=1e-3)
    assert (record.guidance, record.causal.num_frames_per_block, record.causal.local_attn_size) == (1, 3, 21)


@pytest.mark.parametrize("guided", [False, True])
def test_each_block_is_denoised_behind_the_clean_ones_before_it(pipeline, wan_folder, guided):
    """Against masked passes over the whole clip so far: the re-noising sampler, and guided Euler steps."""
    settings = {"solver": "phased", "guidance": 3.0} if guided else {}
    record = pipeline.record.changed("", num_frames=21, **SIZE, **settings)
    texts = {"a": np.ones((2, 24), np.float32), "": -np.ones((2, 24), np.float32)}
    model = pipeline.family, pipeline.experts, record, [Prompt(caption="a")], texts, pipeline.mesh, pipeline.dtype
    [ours] = denoising.denoise(*model)

    theirs, done = (
        WanTransformer3DModel.from_pretrained(wan_folder / "transformer"),
        np.zeros((1, 4, 0, 2, 4), np.float32),
    )
    levels = [timestep / 1000 for timestep in record.timesteps]
    for block in range(2):
        noises = (np.array(denoising._noise(np.uint32([0]), 6 * block + draw, (4, 3, 2, 4))) for draw in range(5))
        x, frames = next(noises), np.arange(3 * block + 3)
        for level, after in zip(levels, [*levels[1:], 0], strict=True):
            inputs = np.concatenate([done, x], 2), 1000 * level * (frames >= 3 * block)[None]
            with torch.no_grad():
                v, negative = (
                    masked_velocity(theirs, *inputs, text[None], frames[:, None] // 3 >= frames // 3)[:, :, -3:].numpy()
                    for text in texts.values()
                )
            v = negative + 3 * (v - negative) if guided else v
            x = x + (after - level) * v if guided else (1 - after) * (x - level * v) + after * next(noises)
        done = np.concatenate([done, x], 2)
    assert relative_error(pipeline.family.normalise(ours), done[0]) < 1e-4


def test_a_stream_is_lazy_holds_the_same_memory_and_begins_as_a_shorter_video(pipeline, monkeypatch):
    window, steps, step = SIZE | {"local_attn_size": 6, "sink_size": 1}, [], denoising.sampling_step
    short = pipeline("a cat", num_frames=33, **window).frames
    monkeypatch.setattr(denoising, "sampling_step", lambda *inputs: (steps.append(1), step(*inputs))[1])
    stream = pipeline.stream("a cat", num_frames=12 * 1000 - 3, **window)
    pieces, held = [], []
    for _ in range(24):
        pieces.append(next(stream).copy())  # on a CPU, a piece is a view of a device array
        held.append(sum(array.nbytes for array in jax.live_arrays()))
    assert len(steps) == 4 * 8
    assert held[6:9] == held[21:24]
    np.testing.assert_array_equal(np.concatenate(pieces)[:33], short)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_frames": 77}, "num_frames 77 does not split into .* blocks of 3 latent frames. Use 69 or 81."),
        ({"num_frames": 82}, "Use 81 or 93."),
        ({"num_frames": 1}, "Use 9."),
        ({"local_attn_size": 4, "sink_size": 2}, "local_attn_size 4 cannot hold 2 sink frames and a block of 3. Use 5"),
    ],
)
def test_what_the_blocks_cannot_take_is_refused_with_the_nearest_value(pipeline, settings, message):
    with pytest.raises(InputError, match=message):
        pipeline.stream("a cat", **settings)


def test_a_high_noise_expert_steps_to_the_boundary():
    first, second, _ = samplers.renoise([1000, 950, 500], shift=1, boundary=0.875)
    assert first.predict == pytest.approx([0.4 * 0.875, 0.4 * 0.125, 0, 0.883176], abs=2e-6)
    assert second.predict == pytest.approx([0.875 / 0.95, 0.075 / 0.95, 0, 0], abs=2e-6)


def test_two_causal_experts_start_with_one_frame_and_both_remember_it(tmp_path, monkeypatch):
    pipeline = as_released(write_random_t2v_a14b(tmp_path / "model"), tmp_path / "SFWan2.2-T2V-A14B-Diffusers")
    committed, commit = [], denoising._commit
    monkeypatch.setattr(denoising, "_commit", lambda *inputs: (committed.append(inputs[2]), commit(*inputs))[1])
    prompts, record = [Prompt(caption="a")], pipeline.record.changed("", num_frames=13, **SIZE)
    model = pipeline.family, pipeline.experts, record, prompts, {"a": np.ones((2, 24))}, pipeline.mesh, pipeline.dtype
    assert [block.shape[2] for block in denoising.Denoising(*model).blocks()] == [1, 3]
    assert list(map(id, committed)) == list(map(id, pipeline.experts))


def test_causal_experts_that_take_turns_are_read_once_and_swap_twice_a_block(tmp_path, monkeypatch):
    pipeline = as_released(write_random_t2v_a14b(tmp_path / "model"), tmp_path / "SFWan2.2-T2V-A14B-Diffusers")
    prompts, record = [Prompt(caption="a")], pipeline.record.changed("", num_frames=25, **SIZE)

    def sample(experts):
        model = pipeline.family, experts, record, prompts, {"a": np.ones((2, 24))}, pipeline.mesh, pipeline.dtype
        return np.concatenate(list(denoising.Denoising(*model).blocks()), axis=2)

    expected, asked = sample(pipeline.experts), []
    monkeypatch.setattr(residence, "device_memory_bytes", lambda: 2**10)
    get = residence.ExpertsOnDemand.__getitem__
    monkeypatch.setattr(residence.ExpertsOnDemand, "__getitem__", lambda *both: asked.append(both[1]) or get(*both))
    with mock.patch.object(Expert, "load_for_sampling", autospec=True, side_effect=Expert.load_for_sampling) as read:
        made = sample(residence.ExpertsOnDemand(pipeline.family, pipeline.mesh, pipeline.dtype, record))
    np.testing.assert_array_equal(made, expected)
    assert (read.call_count, [expert for expert, _ in itertools.groupby(asked)]) == (2, [0, 1] * 3)
