from fractions import Fraction

import numpy as np
import pytest
from PIL import Image, ImageOps

from jaxvideo.errors import InputError
from jaxvideo.media import ClipInfo, probe_clip, read_clip
from tests.media.clips import gradient, numbered, numbers, save_audio, save_clip


def read(path, height=16, width=16, fps=16, max_frames=1000):
    return read_clip(path, height=height, width=width, fps=fps, max_frames=max_frames)


def difference(a, b):
    assert a.shape == b.shape
    return np.abs(a.astype(int) - b).max()


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi", ".ts"])
@pytest.mark.parametrize("source_fps", [8, 16, 24, 60, Fraction(30000, 1001)])
def test_output_frame_k_is_the_one_on_screen_at_k_over_fps(tmp_path, suffix, source_fps):
    path = save_clip(tmp_path / f"a{suffix}", numbered(60), source_fps, qp="1", bf="3", b_strategy="0")
    # A frame that starts within a millisecond, the precision of Matroska's clock, counts as on screen.
    expected = [frame for k in range(999) if (frame := int((k / 16 + 0.001) * source_fps)) < 60]
    assert numbers(read(path).frames)[:16] == expected[:16]
    assert abs(len(read(path).frames) - len(expected)) <= (source_fps.denominator > 1)
    assert probe_clip(path).frames == 60


def test_variable_rate_with_a_late_start_is_sampled_by_timestamp(tmp_path):
    path = save_clip(tmp_path / "a.mkv", numbered(6), times=[5000, 5020, 5040, 5350, 5400, 5600])
    assert numbers(read(path, fps=10).frames) == [0, 2, 2, 2, 4, 4, 5]


def test_a_wrong_frame_count_in_the_header_is_ignored(tmp_path):
    path = save_clip(tmp_path / "a.avi", numbered(10))
    data = bytearray(path.read_bytes())
    for chunk, offset in (b"avih", 24), (b"strh", 40):
        start = data.index(chunk) + offset
        assert data[start] == 10
        data[start] = 200
    path.write_bytes(data)
    assert probe_clip(path).frames == 10
    assert numbers(read(path).frames) == list(range(10))


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_turned_video_is_read_upright(tmp_path, degrees, mirrored):
    upright = gradient(32, 48, 2)
    stored = np.rot90(upright[:, :, ::-1] if mirrored else upright, -degrees // 90, (1, 2))
    path = save_clip(tmp_path / "a.mov", stored, turn=(degrees, mirrored))
    assert probe_clip(path) == ClipInfo(32, 48, 2, 16)
    assert difference(read(path, 32, 32).frames, upright[:, :, 8:40]) <= 3


@pytest.mark.parametrize("orientation", range(1, 9))
def test_photos_follow_their_exif_orientation(tmp_path, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(gradient(32, 48)[0]).save(tmp_path / "a.jpg", exif=exif, quality=100, subsampling=0)
    with Image.open(tmp_path / "a.jpg") as photo:
        expected = np.asarray(ImageOps.exif_transpose(photo))
    assert difference(read(tmp_path / "a.jpg", *expected.shape[:2]).frames, expected[None]) <= 3


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize("bits", [8, 10])
@pytest.mark.parametrize("matrix", ["bt709", "smpte170m", "bt2020nc"])
def test_colours_follow_the_tags(tmp_path, matrix, bits, full_range):
    frames = gradient(33, 47, 2)
    path = save_clip(tmp_path / "a.mp4", frames, matrix=matrix, bits=bits, full_range=full_range)
    assert difference(read(path, 33, 47).frames, frames) <= 3


def test_wide_pixels_are_made_square_before_the_crop(tmp_path):
    path = save_clip(tmp_path / "a.mp4", gradient(32, 32, 2), pixel_aspect=Fraction(2))
    clip = read(path, 32, 32)
    assert (probe_clip(path).width, clip.crop) == (64, (16, 0, 32, 32))
    assert difference(clip.frames, gradient(32, 64, 2)[:, :, 16:48]) <= 3


def test_shrinking_is_antialiased(tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(128, 128), dtype=np.uint8)).convert("RGB")
    noise.save(tmp_path / "a.png")
    expected = np.asarray(noise.resize((16, 16), Image.Resampling.BICUBIC))
    assert difference(read(tmp_path / "a.png").frames[:, 1:-1, 1:-1], expected[None, 1:-1, 1:-1]) <= 3


@pytest.mark.parametrize("name", ["a.png", "100%d.jpg", "a:b.webp", "a.bmp", "a.tiff", "a.gif", "猫.PNG"])
def test_a_still_is_one_frame_at_any_rate(tmp_path, name):
    Image.new("RGB", (24, 16), (100, 100, 100)).save(tmp_path / name)
    assert probe_clip(tmp_path / name) == ClipInfo(16, 24, 1, None)
    assert numbers(read(tmp_path / name, fps=120).frames) == [25]


def test_decoding_stops_before_damage_that_is_not_needed(tmp_path):
    path = save_clip(tmp_path / "a.mp4", np.random.default_rng(0).integers(256, size=(40, 16, 16, 3)))
    path.write_bytes(path.read_bytes()[:-3000])
    assert len(read(path, max_frames=9).frames) == 9
    for whole_file in probe_clip, read:
        with pytest.raises(InputError, match=r"a\.mp4"):
            whole_file(path)


def test_unusable_files_are_named(tmp_path):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "text.png").write_text("not a picture")
    save_audio(tmp_path / "audio.mp4")
    Image.new("L", (16400, 600)).save(tmp_path / "huge.png")
    Image.new("L", (1000, 2)).save(tmp_path / "thin.png")
    causes = {"empty.mp4": "", "text.png": "", "absent.mp4": "", "audio.mp4": "no video", "huge.png": "16384"}
    for name, cause in (causes | {"thin.png": "32 times"}).items():
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            probe_clip(tmp_path / name)
