"""A component's config.json as a frozen dataclass."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from jaxvideo.errors import InputError

Config = TypeVar("Config")


@dataclass(frozen=True)
class _Positive:
    """pydantic's `gt=0, le=most` without importing it: the benchmarks build models where it is not installed."""

    most: int

    def __get_pydantic_core_schema__(self, source: type, handler: Any) -> Any:
        return handler(source) | {"gt": 0, "le": self.most}


PositiveInt = Annotated[int, _Positive(2**24)]
LayerCount = Annotated[int, _Positive(2**10)]
PositiveFloat = Annotated[float, _Positive(2**62)]


def parse_config(kind: type[Config], stored: Mapping[str, Any], file: str) -> Config:
    """Keys that `kind` has no field for are ignored, and a bad or missing value is refused by key."""
    import pydantic

    try:
        return pydantic.TypeAdapter(kind).validate_python(stored)
    except pydantic.ValidationError as error:
        faults = "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
        raise InputError(f"{file} is not a configuration that jaxvideo can run. {faults}.") from error
