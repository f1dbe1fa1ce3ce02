import base64
import contextlib
import json
import re
import shutil

import av
import numpy as np
import pytest

from jaxvideo import InputError, Pipeline
from jaxvideo.inference.prompts import Prompt
from jaxvideo.models.families import outline_released
from jaxvideo.runs.record import SamplingRecord
from jaxvideo.sharding import make_mesh
from tests.oracles import CHANNELS, diffusers_video, pixel_gap

NOISE = np.random.default_rng(0).standard_normal((CHANNELS, 3, 4, 6), np.float32)
SIZE = {"num_frames": 9, "height": 32, "width": 48, "steps": 2}


@pytest.fixture(scope="module")
def pipeline(wan_folder):
    return Pipeline.from_pretrained(wan_folder)


@pytest.mark.parametrize(("guidance", "negative_prompt"), [(5.0, "the red dog"), (3.0, ""), (1.0, "")])
def test_matches_diffusers(pipeline, wan_folder, guidance, negative_prompt):
    settings = {"steps": 6, "guidance": guidance, "negative_prompt": negative_prompt}
    expected = diffusers_video(wan_folder, "a cat &amp;  a dog", NOISE, **settings)
    assert expected.std() > 20  # a blank or saturated clip would match anything
    assert pixel_gap(pipeline("a cat &amp;  a dog", latents=NOISE, **settings).frames, expected) <= 2


def test_a_folder_samples_by_its_own_scheduler(wan_folder, tmp_path):
    folder = shutil.copytree(wan_folder, tmp_path / "euler")
    (folder / "scheduler/scheduler_config.json").write_text(
        '{"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": 7}'
    )
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(
        json.dumps(index | {"scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"]})
    )
    ours = Pipeline.from_pretrained(folder)("a cat", latents=NOISE, steps=4)
    assert pixel_gap(ours.frames, diffusers_video(folder, "a cat", NOISE, steps=4, guidance=5.0)) <= 2


def test_the_seed_decides_the_video_on_any_mesh(pipeline):
    first = pipeline("a cat", seed=1, **SIZE).frames
    assert pixel_gap(pipeline("a cat", seed=2, **SIZE).frames, first) > 20
    sharded = Pipeline(pipeline.family, pipeline.record, pipeline.dtype, make_mesh(1, 2, 4))
    assert pixel_gap(sharded("a cat", seed=1, **SIZE).frames, first) <= 1


def test_a_video_plays_in_a_notebook(pipeline, tmp_path):
    [data] = re.findall(r'<video .*base64,([^"]+)"', pipeline("a cat", **SIZE)._repr_html_())
    (tmp_path / "inline.mp4").write_bytes(base64.b64decode(data))
    with av.open(tmp_path / "inline.mp4") as file:
        assert [(frame.height, frame.width) for frame in file.decode(video=0)] == [(32, 48)] * 9


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_frames": 80}, "num_frames 80 .* Use 77 or 81"),
        ({"height": 100}, "height 100 .* Use 96 or 112"),
        ({"steps": 0}, "steps: .*greater than or equal to 1"),
        ({"guidance": float("nan")}, "guidance: .*finite"),
        ({"seed": -1}, "seed: "),
        ({"height": 160_000}, "height 160000 is over the limit. Use 8192 or less"),
        ({"height": 8192, "width": 8192}, "5,505,024 tokens, and the most is"),
        ({"num_inference_steps": 3}, "no setting 'num_inference_steps'. Did you mean 'steps'"),
        ({"colour": 3}, "The settings are: num_frames, .*seed, image, latents"),
        ({"timesteps": [1, 0.5]}, "Multiply these noise levels by 1000"),
        ({"timesteps": [1000, 500], "steps": 3}, "Leave steps unset"),
        ({"solver": "renoise"}, "needs timesteps"),
        ({"negative_prompt": "\ud83d"}, "negative_prompt"),
        ({"latents": NOISE, "height": 64}, r"latents have shape \[4, 3, 4, 6\], and this video needs \[4, 3, 8, 6\]"),
    ],
)
def test_bad_settings_are_refused_before_weights_load(wan_folder, settings, message):
    pipeline = Pipeline.from_pretrained(wan_folder)
    with pytest.raises(InputError, match=message):
        pipeline("a cat", **settings)
    assert "experts" not in vars(pipeline)


@pytest.mark.parametrize(
    ("model", "options", "timesteps"),
    [
        ("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", {"timesteps": "1000,937.5"}, [1000, 937.5]),
        ("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", {"shift": 9, "steps": 2}, [999, 900]),
        ("Lightricks/LTX-2", {"shift": 3, "steps": 3}, [1000, 1000 - 900 * (1 / 7) / (2 / 5), 100]),
        ("Lightricks/LTX-2", {"timesteps": [1000, 400]}, [1000, 400]),
        ("FastVideo/FastWan2.1-T2V-1.3B-Diffusers", {"timesteps": [1000, 600]}, [1000, 600]),
        ("FastVideo/FastWan2.1-T2V-1.3B-Diffusers", {"solver": "euler"}, [1000, 757, 522]),
        ("FastVideo/FastWan2.1-T2V-1.3B-Diffusers", {"shift": 3}, None),
    ],
)
def test_a_solver_a_shift_or_timesteps_reach_the_schedule_or_are_refused(model, options, timesteps):
    family = outline_released(model)
    with pytest.raises(InputError, match="Give timesteps") if timesteps is None else contextlib.nullcontext():
        record = Prompt(caption="", **options).record(SamplingRecord.of(family), family.geometry)
        assert [step.timestep for step in record.schedule(tokens=6144)] == pytest.approx(timesteps)


@pytest.mark.parametrize("model", ["Wan-AI/Wan2.2-TI2V-5B-Diffusers", "wlsaidhi/SFWan2.1-T2V-1.3B-Diffusers"])
def test_each_size_that_a_refusal_advises_is_taken(model):
    family, random, followed = outline_released(model), np.random.default_rng(0), 0

    def record(name, value):
        return Prompt(caption="", **{name: value}).record(SamplingRecord.of(family), family.geometry)

    for name in random.choice(["num_frames", "height", "width"], 100).tolist():
        try:
            record(name, int(random.choice([random.integers(1, 200), 10**7])))
        except InputError as error:
            for advised in re.findall(r"\d+", str(error).rpartition("Use ")[2]):
                assert getattr(record(name, int(advised)), name) == int(advised)
                followed += 1
    assert followed > 50
