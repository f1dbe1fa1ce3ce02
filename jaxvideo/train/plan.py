"""A run's `Program` from shapes alone: with no weights, no data and, for released models, no network."""

from jaxvideo.hardware import Machine
from jaxvideo.train.cast import outline_cast
from jaxvideo.train.config import RunConfig
from jaxvideo.train.program import Program
from jaxvideo.train.resolve import resolve, with_roles
from jaxvideo.train.suitability import check_suited


def plan(config: RunConfig, machine: Machine) -> Program:
    """The run on `machine`, for clips of the size that the file or else the model gives."""
    method = config.method
    config = with_roles(config, method)
    cast = outline_cast(config)
    check_suited(config, method, cast)
    config, record = resolve(config, method, cast, None)
    return Program(config, method, cast, record, (), machine)
