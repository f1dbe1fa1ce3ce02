import json

import av
import numpy as np
import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, LTX2Pipeline
from diffusers.pipelines.ltx2.pipeline_ltx2 import calculate_shift
from diffusers.pipelines.ltx2.utils import DISTILLED_SIGMA_VALUES
from safetensors.numpy import save_file

from jaxvideo import Pipeline
from jaxvideo.errors import InputError
from jaxvideo.models.families import outline_released
from jaxvideo.runs import open_model
from jaxvideo.runs.record import SamplingRecord
from tests.models.ltx2.folders import SCHEDULER, diffusers_clip, fastvideo_copy
from tests.oracles import pixel_gap, relative_error

rng = np.random.default_rng(0)
NOISE = {
    "latents": rng.standard_normal((8, 2, 2, 3), np.float32),
    "audio_latents": rng.standard_normal((2, 9, 4), np.float32),
}
SETTINGS = {"steps": 3, "fps": 25, "negative_prompt": "dog"}
THEIRS = {"num_inference_steps": 3, "frame_rate": 25, "negative_prompt": "dog", "spatio_temporal_guidance_blocks": [1]}


def skipping_block_1(pipeline):
    """The released models skip block 28 or 29, and these have two."""
    joint = vars(pipeline.record.joint_guidance) | {"skipped_blocks": [1]}
    pipeline.record = pipeline.record.changed("test", joint_guidance=joint)
    return pipeline


@pytest.fixture(scope="module")
def video(ltx_folders):
    return skipping_block_1(Pipeline.from_pretrained(ltx_folders("2.3")))("a cat", **NOISE, **SETTINGS)


def test_a_guided_clip_and_its_sound_match_diffusers(ltx_folders, video):
    frames, sound = diffusers_clip(ltx_folders("2.3"), "a cat", **NOISE, **THEIRS)
    assert pixel_gap(video.frames, frames) <= 2
    assert relative_error(video.sound.samples, sound) < 2 / 255
    assert frames.std() > 10


def test_a_clip_from_an_image_matches_diffusers(ltx_folders):
    image = rng.integers(256, size=(64, 96, 3), dtype=np.uint8)
    ours = Pipeline.from_pretrained(ltx_folders("2.0"))("a cat", image=image, **NOISE, **SETTINGS)
    frames, sound = diffusers_clip(ltx_folders("2.0"), "a cat", image=image, **NOISE, **THEIRS)
    assert pixel_gap(ours.frames, frames) <= 2
    assert relative_error(ours.sound.samples, sound) < 2 / 255


def test_the_file_has_the_sound(video, tmp_path):
    with av.open(video.save(tmp_path / "clip.mp4")) as file:
        [sound], [pictures] = file.streams.audio, file.streams.video
        assert (sound.codec_context.rate, sound.codec_context.channels) == (video.sound.rate, 2)
        assert (pictures.frames, pictures.average_rate) == (9, 25)


def test_fastvideos_layout_gives_the_same_clip(ltx_folders, video, tmp_path):
    spellings = outline_released("diffusers/LTX-2.3-Diffusers").network.spellings
    folder = fastvideo_copy(ltx_folders("2.3"), tmp_path / "model", lambda name: spellings(name).fastvideo)
    theirs = skipping_block_1(Pipeline.from_pretrained(folder))("a cat", **NOISE, **SETTINGS)
    assert pixel_gap(theirs.frames, video.frames) == 0
    for part in ("vae", "text_encoder", "audio_vae"):
        assert open_model(folder)[0].signature(part) == open_model(ltx_folders("2.3"))[0].signature(part)
    assert relative_error(theirs.sound.samples, video.sound.samples) < 1e-5


@pytest.mark.parametrize(("steps", "tokens"), [(40, 6144), (7, 100), (30, 32640)])
def test_the_released_grid_is_diffusers(steps, tokens):
    record = SamplingRecord.of(outline_released("Lightricks/LTX-2")).changed("test", steps=steps)
    for scheduler in map(FlowMatchEulerDiscreteScheduler.from_config, (SCHEDULER, record.scheduler_config())):
        mu = calculate_shift(tokens, 1024, 4096, 0.95, 2.05)
        scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=mu)
        levels = [step.level for step in record.schedule(tokens=tokens)]
        np.testing.assert_allclose(levels, scheduler.sigmas[:-1], atol=1e-5 if tokens < 10**4 else 0.01)


def test_a_distilled_release_has_its_own_steps():
    record = SamplingRecord.of(outline_released("FastVideo/LTX2-Distilled-Diffusers"))
    assert ([step.level for step in record.schedule()], record.guidance) == (DISTILLED_SIGMA_VALUES, 1)


def test_what_does_not_fit_is_refused(ltx_folders, tmp_path):
    pipeline = Pipeline.from_pretrained(ltx_folders("2.0"))
    with pytest.raises(InputError, match=r"audio_latents have shape \[2, 9, 4\], and this video needs \[2, 19, 4\]"):
        pipeline("a cat", **NOISE, fps=12)
    with pytest.raises(InputError, match="num_frames 13 does not fit this model. Use 9 or 17"):
        pipeline("a cat", num_frames=13)
    (tmp_path / "transformer").mkdir()
    (tmp_path / "model_index.json").write_text("{}")
    (tmp_path / "transformer" / "config.json").write_text(json.dumps({"_class_name": "LTX2VideoTransformer3DModel"}))
    with pytest.raises(InputError, match="rope_type: Input should be 'split'"):
        Pipeline.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("key", "layer"),
    [
        ("text_embedding_projection.aggregate_embed", "text_proj_in"),
        (
            "connectors.audio_connector.transformer_blocks.1.attn1.to_v",
            "audio_connector.transformer_blocks.1.attn1.to_v",
        ),
        (
            "diffusion_model.video_embeddings_connector.transformer_1d_blocks.0.ff.net.2",
            "video_connector.transformer_blocks.0.ff.net.2",
        ),
    ],
)
def test_a_lora_on_the_texts_layers_changes_the_text_as_in_diffusers(ltx_folders, tmp_path, key, layer):
    theirs, random = LTX2Pipeline.from_pretrained(ltx_folders("2.0")), np.random.default_rng(1)
    weight = theirs.connectors.get_submodule(layer).weight.data
    down, up = (random.standard_normal(shape, np.float32) for shape in ((2, weight.shape[1]), (len(weight), 2)))
    save_file({f"{key}.lora_A.weight": down, f"{key}.lora_B.weight": up}, file := tmp_path / "lora.safetensors")

    def their_text():
        with torch.no_grad():
            states, mask, *_ = theirs.encode_prompt("a cat", do_classifier_free_guidance=False)
            return torch.cat(theirs.connectors(states, mask)[:2], dim=-1)[0].numpy()

    before = their_text()
    weight += torch.tensor(0.5 * up @ down)
    [ours] = Pipeline.from_pretrained(ltx_folders("2.0"), loras=[(file, 0.5)]).family.load_text_encoder(np.float32)(
        ["a cat"]
    )
    assert relative_error(ours, their_text()) < 1e-4 < 1e-2 < relative_error(ours, before)
