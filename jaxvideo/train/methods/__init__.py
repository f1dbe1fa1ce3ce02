"""Training methods, one to a file, and the table of their names."""

from jaxvideo.train.methods.base import Method
from jaxvideo.train.methods.custom import Custom
from jaxvideo.train.methods.dmd2 import Dmd2
from jaxvideo.train.methods.finetune import Finetune
from jaxvideo.train.methods.forcing import Forcing
from jaxvideo.train.methods.kd import Kd
from jaxvideo.train.methods.pcm import Pcm
from jaxvideo.train.methods.self_forcing import SelfForcing

METHODS: dict[str, type[Method]] = {
    "finetune": Finetune,
    "pcm": Pcm,
    "dmd2": Dmd2,
    "kd": Kd,
    "diffusion_forcing": Forcing,
    "teacher_forcing": Forcing,
    "self_forcing": SelfForcing,
    "custom": Custom,
}

__all__ = ["METHODS", "Method"]
