"""Each way in which a stored picture differs from the one that a player or viewer shows."""

import io
import struct

import av
import numpy as np
import pytest
from PIL import Image, ImageCms

from jaxvideo.errors import InputError
from jaxvideo.media import is_our_image, probe_clip, read_image, read_windows, video_comment, write_image, write_video
from tests.media.clips import gradient, numbered, numbers, save_clip

NOISE = np.random.default_rng(0).integers(256, size=(24, 32, 32, 3), dtype=np.uint8)


def shown(path, legacy=False, fps=16):
    info = probe_clip(path, legacy=legacy)
    return next(read_windows(path, height=info.height, width=info.width, fps=fps, max_frames=99, legacy=legacy)).frames


def test_hdr_highlights_are_compressed_and_not_clipped(tmp_path):
    signal = np.repeat([0, 25, 50, 75, 85, 100], 4)[None, None, :, None] * np.full((2, 8, 1, 3), 2.55)
    tags = {"matrix": "bt2020nc", "color_trc": "arib-std-b67", "color_primaries": "bt2020"}
    path = save_clip(tmp_path / "a.mov", signal, bits=10, **tags)
    greys = shown(path)[1, 4, 2::4, 1].astype(int)
    assert (greys[0], greys[-1]) == (0, 255) and np.diff(greys).min() > 20
    np.testing.assert_array_equal(shown(path)[1, 4, 2::4, 1], greys)  # the filter is used again


def test_a_wide_gamut_is_converted(tmp_path):
    wanted = np.array([0.8, 0.4, 0.2])
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])  # BT.2087
    stored = np.full((1, 16, 16, 3), 255) * (to_bt2020 @ wanted**2.4) ** (1 / 2.4)
    path = save_clip(
        tmp_path / "a.mov", stored, bits=10, matrix="bt2020nc", color_primaries="bt2020", color_trc="bt709"
    )
    np.testing.assert_allclose(shown(path)[0, 8, 8], 255 * wanted, atol=6)


@pytest.mark.parametrize(
    ("height", "width", "matrix"), [(720, 64, "bt709"), (48, 1280, "bt709"), (576, 64, "smpte170m")]
)
def test_untagged_video_has_the_matrix_that_its_size_implies(tmp_path, height, width, matrix):
    frames = np.full((1, height, width, 3), (200, 40, 60))
    path = save_clip(tmp_path / "a.mkv", frames, matrix=matrix, colorspace="unknown")
    np.testing.assert_allclose(shown(path), frames, atol=2)
    assert np.allclose(shown(path, legacy=True), frames, atol=2) == (matrix == "smpte170m")


def test_interlaced_clips_lose_their_comb_and_keep_their_timing(tmp_path):
    frames = numbered(6, 32, 64).copy()
    for field in range(12):  # a bar that moves between the two fields of each frame
        frames[field // 2, field % 2 :: 2, 4 * field : 4 * field + 4] = 255
    path = save_clip(tmp_path / "a.mkv", frames, qp="1", flags="+ildct")
    combed, whole = (np.abs(np.diff(shown(path, old).astype(int), axis=1)).mean() for old in (True, False))
    assert whole < combed / 5
    assert numbers(shown(path)[:, :, 56:]) == list(range(6))


def test_a_movies_clean_aperture_hides_its_margins(tmp_path):
    frames = gradient(32, 48, 2)
    data = bytearray(save_clip(tmp_path / "a.mov", frames).read_bytes())
    aperture = struct.pack(">I4s8i", 40, b"clap", 40, 1, 16, 1, 0, 1, 0, 1)
    for box in b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1":
        start = data.rindex(box) - 4
        struct.pack_into(">I", data, start, struct.unpack_from(">I", data, start)[0] + len(aperture))
    data[data.rindex(b"avcC") - 4 : data.rindex(b"avcC") - 4] = aperture
    (tmp_path / "a.mov").write_bytes(data)
    np.testing.assert_allclose(shown(tmp_path / "a.mov"), frames[:, 8:24, 4:44], atol=3)


def test_a_clip_that_changes_size_is_not_stretched(tmp_path):
    square = np.pad(np.full((2, 32, 32, 3), 200), ((0, 0), (0, 0), (16, 16), (0, 0)))
    parts = save_clip(tmp_path / "a.h264", square[:, :, 16:48]), save_clip(tmp_path / "b.h264", square)
    (path := tmp_path / "c.h264").write_bytes(b"".join(part.read_bytes() for part in parts))
    np.testing.assert_allclose(shown(path)[-1], 200, atol=3)


@pytest.mark.parametrize("suffix", [".mkv", ".avi", ".mp4"])
def test_a_clip_that_is_cut_between_two_frames_is_damaged(tmp_path, suffix):
    path = save_clip(tmp_path / f"a{suffix}", NOISE)
    assert probe_clip(path).frames == len(NOISE)
    with av.open(str(path)) as file:
        cut = [packet.pos for packet in file.demux()][12]
    path.write_bytes(path.read_bytes()[:cut])
    with pytest.raises(InputError, match="cut short"):
        probe_clip(path)


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tiff", ".bmp"])
def test_half_a_still_is_damaged(tmp_path, suffix, legacy):
    Image.fromarray(NOISE.reshape(128, -1, 3)).save(path := tmp_path / f"a{suffix}")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=f"a{suffix}"):
        probe_clip(path, legacy=legacy)


@pytest.mark.parametrize(
    ("name", "image", "options", "expected"),
    [
        ("a.tiff", Image.new("RGB", (16, 16), (200, 40, 60)), {"compression": "jpeg"}, (200, 40, 60)),
        ("a.jpg", Image.new("CMYK", (16, 16), (0, 255, 255, 0)), {}, (255, 0, 0)),
        ("a.png", Image.new("I;16", (16, 16), 100 * 257), {}, 100),
        ("a.tiff", Image.new("F", (16, 16), 0.4), {}, 102),
        ("a.png", Image.new("RGBA", (16, 16), (0, 100, 255, 51)), {}, (204, 224, 255)),
        ("a.png", Image.new("LA", (16, 16), (0, 0)), {}, 255),
        ("a.gif", Image.new("P", (16, 16), 0), {"transparency": 0}, 255),
        ("a.png", Image.new("L", (16, 16), 9), {"icc_profile": b"damaged"}, 9),
        ("a.tiff", Image.new("L", (16, 16), 9), {"save_all": True, "append_images": [Image.new("L", (8, 8))]}, 9),
    ],
)
def test_stills_of_every_kind(tmp_path, name, image, options, expected):
    image.save(tmp_path / name, **options)
    np.testing.assert_allclose(shown(tmp_path / name), np.full((1, 16, 16, 3), expected), atol=2)


def test_a_colour_profile_is_applied():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    Image.new("RGB", (16, 16), (200, 40, 60)).save(file := io.BytesIO(), "png", icc_profile=swapped)
    np.testing.assert_allclose(read_image(Image.open(file))[0, 0], (60, 40, 200), atol=2)


@pytest.mark.parametrize("suffix", [".gif", ".png", ".webp"])
def test_an_animated_image_is_a_clip_on_white(tmp_path, suffix):
    frames = [Image.new("RGBA", (16, 16), (40 * number,) * 3 + (255,)) for number in range(4)]
    for frame in frames:
        frame.paste((0, 0, 0, 0), (0, 0, 16, 4))
    frames[0].save(
        path := tmp_path / f"a{suffix}", save_all=True, append_images=frames[1:], duration=100, lossless=True
    )
    clip = shown(path, fps=10)
    assert numbers(clip[:, 8:]) == [0, 10, 20, 30] and clip[0, :2].min() == 255


def test_a_pil_image_follows_its_exif_turn():
    (exif := Image.Exif())[274] = 6  # to be turned clockwise
    Image.fromarray(stored := gradient(16, 24)[0]).save(file := io.BytesIO(), "png", exif=exif)
    np.testing.assert_array_equal(read_image(Image.open(file)), np.rot90(stored, -1))


def test_our_files_can_be_told_from_a_strangers(tmp_path):
    write_video(tmp_path / "ours.mp4", [NOISE[:2]], 16, comment="a b")
    write_image(tmp_path / "ours.png", NOISE[0])
    save_clip(tmp_path / "theirs.mp4", NOISE[:2])
    Image.fromarray(NOISE[0]).save(tmp_path / "theirs.png")
    names = "ours.mp4", "theirs.mp4", "ours.png", "theirs.png"
    assert [video_comment(tmp_path / name) for name in names] == ["a b", None, None, None]
    assert [is_our_image(tmp_path / name) for name in names] == [False, False, True, False]
