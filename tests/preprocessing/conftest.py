from types import SimpleNamespace

import pytest

from jaxvideo.preprocessing import run
from tests.media.clips import numbered
from tests.preprocessing.helpers import CountingModel, add_clip


@pytest.fixture
def model(wan_folder, monkeypatch):
    counting = CountingModel(run.open_model(wan_folder)[0])
    defaults = SimpleNamespace(num_frames=17, height=48, width=80, fps=16)
    monkeypatch.setattr(run, "open_model", lambda _: (counting, defaults))
    return counting


@pytest.fixture
def clips(tmp_path):
    for number in range(4):
        add_clip(tmp_path / "clips" / f"{number}.mp4", numbered(5) + 40 * number, f"caption {number}")
    return tmp_path / "clips"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
