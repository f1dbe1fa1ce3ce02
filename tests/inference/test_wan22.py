import json
import shutil

import jax
import numpy as np
import pytest
from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline
from PIL import Image
from safetensors.numpy import save_file

from jaxvideo import InputError, Pipeline
from jaxvideo.cli import execute
from jaxvideo.inference import residence
from jaxvideo.inference.prompts import read_prompts
from jaxvideo.models.experts import Expert
from tests import oracles
from tests.oracles import CHANNELS, diffusers_video, pixel_gap

rng = np.random.default_rng(0)
NOISE = rng.standard_normal((CHANNELS, 3, 4, 6), np.float32)
IMAGE = rng.integers(0, 256, (64, 96, 3), np.uint8)
SMALL_IMAGE = IMAGE[:32, :48]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    kinds = ("ti2v", "t2v_a14b", "i2v_a14b")
    return {kind: getattr(oracles, f"write_random_{kind}")(tmp_path_factory.mktemp(kind)) for kind in kinds}


@pytest.mark.parametrize(
    ("kind", "image", "guidance_2"),
    [("ti2v", None, None), ("ti2v", IMAGE, None), ("t2v_a14b", None, 2.0), ("i2v_a14b", SMALL_IMAGE, 1.0)],
)
def test_matches_diffusers(models, kind, image, guidance_2):
    settings = {"steps": 6, "guidance": 4.0, "negative_prompt": "the dog", "image": image}
    expected = diffusers_video(models[kind], "a cat", NOISE, guidance_scale_2=guidance_2, **settings)
    assert expected.std() > 20
    video = Pipeline.from_pretrained(models[kind])("a cat", latents=NOISE, guidance_2=guidance_2, **settings)
    assert pixel_gap(video.frames, expected) <= 2


def test_experts_that_do_not_fit_together_take_turns(models, monkeypatch):
    expected = Pipeline.from_pretrained(models["t2v_a14b"])("a cat", latents=NOISE, steps=4).frames
    load, held = Expert.load_for_sampling, []

    def count():
        return sum(array.shape == (2, 96, 64) for array in jax.live_arrays())

    monkeypatch.setattr(residence, "device_memory_bytes", lambda: 2**20)
    monkeypatch.setattr(Expert, "load_for_sampling", lambda *a, **k: held.append(count()) or load(*a, **k))
    pipeline = Pipeline.from_pretrained(models["t2v_a14b"])
    for _ in range(2):
        np.testing.assert_array_equal(pipeline("a cat", latents=NOISE, steps=4).frames, expected)
    assert len(held) == 4 and max(held) == held[0]


def test_an_image_may_be_a_file_beside_the_prompts_pixels_or_a_pil_image(models, tmp_path):
    pipeline, large = Pipeline.from_pretrained(models["i2v_a14b"]), Image.fromarray(IMAGE[:, :70])
    large.save(tmp_path / "start.png")
    settings = {"num_frames": 9, "height": 32, "width": 48, "steps": 2}
    (tmp_path / "p.json").write_text(json.dumps([settings | {"caption": "a cat", "image_path": "start.png"}]))
    [video] = pipeline.generate(read_prompts(tmp_path / "p.json"))
    for image in (large, IMAGE[:, :70], str(tmp_path / "start.png")):
        np.testing.assert_array_equal(pipeline("a cat", image=image, **settings).frames, video.frames)


def test_the_command_takes_an_image_and_loras_for_each_expert(models, tmp_path):
    first, second, image = tmp_path / "high:1", tmp_path / "low.safetensors", tmp_path / "start.png"
    for file in (first, second):
        save_file({"head.head.diff": 0.1 * rng.standard_normal((16, 64), np.float32)}, file)
    Image.fromarray(SMALL_IMAGE).save(image)
    settings = {"num_frames": 9, "height": 32, "width": 48, "steps": 4, "guidance_2": 2, "image": image}
    options = settings | {"model": models["i2v_a14b"], "prompt": "a cat", "output": tmp_path / "command.mp4"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    execute(["generate", *flags, f"--lora={first}", f"--lora={first}:0.5", f"--lora-2={second}:-1"])
    pipeline = Pipeline.from_pretrained(models["i2v_a14b"], loras=[first, (first, 0.5)], loras_2=[(second, -1)])
    expected = pipeline("a cat", **settings).save(tmp_path / "python.mp4")
    assert (tmp_path / "command.mp4").read_bytes() == expected.read_bytes()


def test_an_upright_image_turns_the_default_size(models, tmp_path):
    pipeline = Pipeline.from_pretrained(models["ti2v"])
    Image.fromarray(IMAGE[:, :40]).save(tmp_path / "tall.jpg")
    (tmp_path / "p.csv").write_text("caption,image_path,height\na,tall.jpg,\nb,tall.jpg,64\n")
    records = [prompt.record(pipeline.record, pipeline.family.geometry) for prompt in read_prompts(tmp_path / "p.csv")]
    assert [(record.height, record.width) for record in records] == [(832, 480), (64, 832)]


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("i2v_a14b", {}, "needs an image"),
        ("t2v_a14b", {"image": IMAGE}, "from text alone"),
        ("ti2v", {"image": "absent.png"}, "absent.png"),
        ("ti2v", {"image": "~draft.png"}, "~draft.png"),
        ("ti2v", {"image": IMAGE / 255}, "uint8 .* not float64"),
        ("ti2v", {"guidance_2": 2}, "no second expert"),
        ("ti2v", {"height": 720}, "Use 704 or 736"),
    ],
)
def test_what_a_model_cannot_take_is_refused_before_weights_load(models, kind, settings, message):
    pipeline = Pipeline.from_pretrained(models[kind])
    with pytest.raises(InputError, match=message):
        pipeline("a cat", **settings)
    assert "experts" not in vars(pipeline)


def test_released_settings_and_one_guidance_for_both_experts(models, tmp_path):
    pipeline = Pipeline.from_pretrained(shutil.copytree(models["t2v_a14b"], tmp_path / "Wan2.2-T2V-A14B-Diffusers"))
    (tmp_path / "p.csv").write_text("caption,guidance,guidance_scale_2\na,,\nb,1,\nc,,2\n")
    records = [prompt.record(pipeline.record, pipeline.family.geometry) for prompt in read_prompts(tmp_path / "p.csv")]
    assert [(record.guidance_of(0), record.guidance_of(1)) for record in records] == [(4, 3), (1, 1), (4, 2)]
    assert (pipeline.record.shift, pipeline.record.steps, pipeline.family.boundary) == (12, 40, 0.875)


def test_lightnings_schedule_matches_diffusers(models):
    theirs, euler = WanPipeline.from_pretrained(models["t2v_a14b"]), FlowMatchEulerDiscreteScheduler(shift=5.0)
    theirs.scheduler, set_timesteps = euler, euler.set_timesteps
    euler.set_timesteps = lambda *_, **__: set_timesteps(sigmas=[1, 0.75, 0.5, 0.25])
    expected = diffusers_video(theirs, "a cat", NOISE, steps=4, guidance=1.0)
    pipeline = Pipeline.from_pretrained(models["t2v_a14b"])
    for options in (
        {"solver": "euler", "timesteps": [1000, 937.5, 2500 / 3, 625]},
        {"solver": "stretched", "steps": 4},
    ):
        assert pixel_gap(pipeline("a cat", latents=NOISE, guidance=1, shift=5, **options).frames, expected) <= 2
