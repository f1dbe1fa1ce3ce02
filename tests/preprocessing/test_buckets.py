import numpy as np
import pytest

from jaxvideo.models.geometry import LatentGeometry
from jaxvideo.preprocessing.buckets import Buckets

WAN = LatentGeometry(16, 4, 8, (1, 2, 2))


def test_wan_480p_buckets():
    buckets = Buckets.around(WAN, 81, 480, 832, one_size=False)
    shown = [(1080, 1920), (1920, 1080), (500, 500), (480, 640), (4032, 3024)]
    assert [buckets.nearest_size(*size) for size in shown] == [
        (480, 832),
        (832, 480),
        (624, 624),
        (544, 736),
        (736, 544),
    ]
    assert [buckets.longest_within(frames) for frames in (1, 4, 5, 10, 80, 480)] == [1, 1, 5, 9, 77, 81]
    assert Buckets.around(WAN, 81, 480, 832, one_size=False, legacy=True).lengths == (1, 5, 9, 21, 41, 61, 81)


@pytest.mark.parametrize("seed", range(10))
def test_every_bucket_fits_the_model(seed):
    random = np.random.default_rng(seed)
    num_frames, (height, width) = 1 + 4 * int(random.integers(40)), (16 * random.integers(8, 80, 2)).tolist()
    buckets = Buckets.around(WAN, num_frames, height, width, one_size=False)
    assert (min(buckets.lengths), max(buckets.lengths)) == (1, num_frames)
    assert all(length % 4 == 1 for length in buckets.lengths)
    assert all(h % 16 == w % 16 == 0 and 0.8 < h * w / (height * width) < 1.2 for h, w in buckets.sizes)
    assert Buckets.around(WAN, num_frames, height, width, one_size=True).sizes == ((height, width),)
