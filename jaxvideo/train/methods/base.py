"""What a training method is: settings, roles, losses, and how its student samples."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from pydantic import Field

from jaxvideo.attention import Visibility
from jaxvideo.diffusion.noise import LengthDensity
from jaxvideo.errors import InputError
from jaxvideo.runs.record import Causal
from jaxvideo.runs.settings import Settings
from jaxvideo.train.losses import Loss

if TYPE_CHECKING:
    from jaxvideo.data.source import IndexedSource
    from jaxvideo.train.cast import Cast
    from jaxvideo.train.config import RunConfig


@dataclass(frozen=True)
class Setup:
    """What a method may know about its run."""

    config: "RunConfig"
    """With its defaults filled in from the model."""
    boundaries: Mapping[str, float | None]
    """For each role, the noise level at which its two experts meet, if it has two."""
    density: LengthDensity | None = None
    """The student's own, if it has one."""

    @property
    def shift(self) -> float:
        assert self.config.pipeline.flow_shift is not None
        return self.config.pipeline.flow_shift

    @property
    def causal(self) -> Causal:
        """Of a causal method's student."""
        return Causal(**self.config.pipeline.dit_config.model_dump(exclude={"quant_config"}))

    @property
    def masked_visibility(self) -> Visibility:
        """For a causal method that takes whole clips in one pass, where each frame has one position."""
        rule = self.causal.visibility
        if rule.renumbered and rule.sinks and rule.window < self.config.training.data.num_latent_t:
            raise InputError(
                "pipeline.dit_config.rope_cache_policy relativistic needs a cache once frames drop out behind the "
                "sinks. Use absolute for this method; self-forcing can then change it."
            )
        return rule


class Prepared(NamedTuple):
    """What a method made from the data before training."""

    method: "Method"
    rows: "IndexedSource"
    latents_per_row: int
    """They are normalised, and stacked along the channels."""


class Guidance(NamedTuple):
    """How a distillation guides its teacher."""

    scale: float = 1.0
    negative_prompt: str | None = None
    """None stands for text of all zeros."""


class Method(Settings):
    """Subclass this and define `losses`. The rest suits a method that trains one model on stored latents."""

    target: str = Field("custom", alias="_target_")
    roles: ClassVar[tuple[str, ...]] = ("student",)
    frozen_roles: ClassVar[tuple[str, ...]] = ()
    preparing_roles: ClassVar[tuple[str, ...]] = ()
    """Those whose work is done once `prepare` returns."""
    reads_audio: ClassVar[bool] = False
    """Whether its losses use `Microbatch.audio`."""
    model_keys: ClassVar[tuple[str, ...]] = ()
    """Those of `training.model` that its losses read. A run that sets another is refused."""
    default_ema_decay: ClassVar[float | None] = None

    def losses(self, setup: Setup) -> list[Loss]:
        """One for each role that trains, the student's first."""
        raise NotImplementedError

    @property
    def latents_needed_by(self) -> str | None:
        """The setting for which the data must hold latents. None if text is enough."""
        return f"The method {self.target}"

    @property
    def causal_settings(self) -> dict[str, Any] | None:
        """None if the student is bidirectional. Otherwise what the method adds to `pipeline.dit_config`."""
        return None

    def idle_keys(self) -> dict[str, str]:
        """Its own keys that its other settings leave unused, each with what it needs. Setting one is refused."""
        return {}

    def prepare(self, setup: Setup, cast: "Cast", rows: "IndexedSource") -> Prepared | None:
        """Work to do once before training, if any."""
        return None

    def optimiser_changes(self, role: str) -> dict[str, Any]:
        """Where a role's optimiser differs from `training.optimizer`. None keeps a value."""
        return {}

    def teacher_guidance(self, negative_prompt: str) -> Guidance | None:
        """Given the teacher's own negative prompt. None if there is no teacher, and so no collapse watch."""
        return None

    def sampling(self, shift: float, step: int) -> dict[str, Any]:
        """The fields of the sampling record that training has changed by this step."""
        return {}
