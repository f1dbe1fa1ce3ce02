"""A component's config.json as a frozen dataclass."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from jaxvideo.errors import InputError

Config = TypeVar("Config")


class _Positive:
    """pydantic's `gt=0` without importing it: the benchmarks build models where it is not installed."""

    def __get_pydantic_core_schema__(self, source: type, handler: Any) -> Any:
        return handler(source) | {"gt": 0, "lt": 2**63}


PositiveInt = Annotated[int, _Positive()]
PositiveFloat = Annotated[float, _Positive()]


def parse_config(kind: type[Config], stored: Mapping[str, Any], file: str) -> Config:
    """Keys that `kind` has no field for are ignored, and a bad or missing value is refused by key."""
    import pydantic

    try:
        return pydantic.TypeAdapter(kind).validate_python(stored)
    except pydantic.ValidationError as error:
        faults = "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
        raise InputError(f"{file} is not a configuration that jaxvideo can run. {faults}.") from error
