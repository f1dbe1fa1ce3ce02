"""How a run file names a method of the user's own, which only `fit(method=...)` can supply."""

from typing import Any

from pydantic import Field

from jaxvideo.errors import InputError
from jaxvideo.train.losses import Loss
from jaxvideo.train.methods.base import Method, Setup


class Custom(Method):
    target: str = Field("custom", alias="_target_")
    name: str
    """The class that was passed to `fit(method=...)`. A run writes this section itself, to know its method again."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """That method's fields."""

    @classmethod
    def describing(cls, method: Method) -> "Custom":
        def named(value: Any) -> str:  # the repr of a function holds its address, which differs with each start
            return getattr(value, "__qualname__", type(value).__qualname__)

        settings = method.model_dump(mode="json", exclude={"target"}, exclude_none=True, fallback=named)
        return cls(name=type(method).__name__, settings=settings)

    def refusal(self) -> InputError:
        return InputError(
            f"method: this run uses {self.name}, a method of your own. Train it from Python, with "
            f"jaxvideo.fit(config, method={self.name}(...))."
        )

    def losses(self, setup: Setup) -> list[Loss]:
        raise self.refusal()
