"""Validated, frozen settings whose errors name the key."""

import difflib
from typing import Any, Self

import pydantic
from pydantic_core import PydanticCustomError

from jaxvideo.errors import InputError


class Settings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        """Refuse unknown keys with a suggestion, and let a null stand for the default."""
        if not isinstance(given, dict):
            return given
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in (key for key in given if key not in known):
            close = difflib.get_close_matches(str(key), known, n=1)
            mend = f"Did you mean '{close[0]}'?" if close else f"The keys here are: {', '.join(known)}."
            raise PydanticCustomError("unknown_key", "unknown key. {mend}", {"key": key, "mend": mend})
        return {key: value for key, value in given.items() if value is not None}

    @pydantic.model_validator(mode="after")
    def _integers_fit(self) -> Self:
        for key in (key for key, value in self if _is_huge(value)):
            raise PydanticCustomError("huge", "the number is too large", {"key": key})
        return self

    @classmethod
    def parse(cls, given: Any, source: object) -> Self:
        """Validate `given`. `source`, such as a file, starts the message if it is wrong."""
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as error:
            raise InputError(f"{source}: " + "; ".join(map(_describe, error.errors()))) from None

    def changed(self, source: object, /, **changes: Any) -> Self:
        """A validated copy. A change of None keeps the present value."""
        present = self.model_dump(by_alias=True)
        return self.parse(present | {key: value for key, value in changes.items() if value is not None}, source)


def _shown(value: Any) -> str:
    return "so large a number" if _is_huge(value) else f"{value!r:.80}"


def _is_huge(value: Any) -> bool:
    return any(
        isinstance(one, int) and abs(one) >= 2**63 for one in (value if isinstance(value, list | tuple) else [value])
    )


def _describe(error: Any) -> str:
    path, message = list(error["loc"]), error["msg"].removeprefix("Value error, ")
    if error["type"] in ("unknown_key", "huge"):
        path.append(error["ctx"]["key"])
    elif error["type"] == "model_type":
        message = f"must be a section of keys, not {_shown(error['input'])}"
    elif error["type"] not in ("missing", "value_error"):
        message += f", not {_shown(error['input'])}"
    return f"{'.'.join(map(str, path))}: {message}" if path else message
