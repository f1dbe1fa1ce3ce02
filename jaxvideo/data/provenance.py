"""Catching rows from another model, and latents that are scaled wrongly. Either would train without an error."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxvideo.data.schema import LATENT, TEXT
from jaxvideo.data.source import IndexedSource, Part
from jaxvideo.errors import InputError

OTHER_MODEL = "Preprocess the clips with this model, into a new folder."
_RAW_ONLY = "Training would normalise them twice. Store the VAE's own output, as `jaxvideo preprocess` does."
_SAMPLED_ROWS = 16
# Divergences in nats a channel. Normalised latents are about 0.4 from Wan's raw ones.
_SAME, _DISTINCT, _UNSCALED, _FAR = 0.05, 0.2, 1.0, 2.0
_ROUGHNESS_OF_NOISE = 1.7

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Moments:
    """The mean and deviation of each channel. Those of several rows add up."""

    count: int
    sums: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, latents: np.ndarray) -> "Moments":
        values = latents.reshape(len(latents), -1).astype(np.float64)
        return cls(values.shape[1], values.sum(1), np.einsum("cn,cn->c", values, values))

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(self.count + other.count, self.sums + other.sums, self.squares + other.squares)

    @property
    def mean(self) -> np.ndarray:
        return self.sums / self.count

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(np.maximum(self.squares / self.count - self.mean**2, 0))

    def divergence(self, mean: np.ndarray | float, std: np.ndarray | float) -> float:
        """Kullback-Leibler, from Gaussians of these moments to those given, averaged over channels."""
        ratio = np.maximum(self.std / std, 1e-6)
        return float(np.mean((ratio**2 + ((self.mean - mean) / std) ** 2 - 1) / 2 - np.log(ratio)))


def check_text(source: IndexedSource, part: Part, model: str, same_vae: bool) -> None:
    if part.provenance.model is None:
        text = source.read(part.rows[0], [TEXT])[TEXT]
        tails = text[:2, text.shape[1] // 2 :].any(1).tolist()
        if tails == [False, True]:
            raise InputError(
                f"{source.locate(part.rows[0])}: {TEXT} starts with a zero-extended pooled vector, as Hunyuan's and "
                f"Kandinsky's do, so it is not from {model}. {OTHER_MODEL}"
            )
    elif part.provenance.model != model and not same_vae and part.provenance.encoders is None:
        logger.warning(
            "%s was encoded by %s. Check that %s has the same encoders.", part.name, part.provenance.model, model
        )


def stores_normalised(mean: np.ndarray, std: np.ndarray) -> bool:
    """Whether a model that normalises stored latents by these, as LTX-2 does, takes them as they are."""
    return not np.any(mean) and bool(np.all(std == 1))


def check_latents(source: IndexedSource, part: Part, mean: np.ndarray, std: np.ndarray) -> None:
    """What the files say decides. Where they say nothing, a sample of the latents does."""
    as_they_are = stores_normalised(mean, std)
    if as_they_are and part.provenance.normalisation == "raw":
        raise InputError(f"{part.name} says that its latents are raw, but this model's are normalised. {OTHER_MODEL}")
    if not as_they_are and part.provenance.normalisation == "normalised":
        raise InputError(f"{part.name} says that its latents are normalised. {_RAW_ONLY}")
    if part.provenance.statistics is not None:
        recorded = np.array(json.loads(part.provenance.statistics))
        if recorded.shape != (2, len(mean)) or not np.allclose(recorded, [mean, std], atol=1e-3):
            raise InputError(
                f"{part.name} was encoded by {part.provenance.model}, which has another VAE. {OTHER_MODEL}"
            )
    if part.provenance.normalisation is not None:
        return

    sample = (source.read(row, [LATENT])[LATENT] for row in spread(part.rows, _SAMPLED_ROWS))
    finite = [(Moments.of(latents), _roughness(latents)) for latents in sample if np.isfinite(latents).all()]
    if not finite:
        return
    moments = sum((one for one, _ in finite[1:]), finite[0][0])
    is_noise = np.mean([roughness for _, roughness in finite]) > _ROUGHNESS_OF_NOISE  # as in a trial run
    from_raw, from_normalised = moments.divergence(mean, std), moments.divergence(0, 1)
    if from_normalised < _SAME and from_raw > 2 * _SAME and not is_noise:
        raise InputError(
            f"The latents of {part.name} are already normalised: each channel has a mean near 0 and a deviation near "
            f"1, unlike this VAE's. {_RAW_ONLY}"
        )
    if from_raw > (_UNSCALED if as_they_are else min(_FAR, max(_DISTINCT, 2 * from_normalised))):
        logger.warning(
            "The latents of %s are unlike this VAE's, so they may be %s or from another model. "
            "`jaxvideo data inspect --model` shows what they decode to.",
            part.name,
            "raw" if as_they_are else "normalised",
        )


def _roughness(latents: np.ndarray) -> float:
    """The mean square of the step between neighbours: 2 for standard normal noise, and far less in a picture."""
    steps = np.diff(latents.astype(np.float32))
    return float(np.mean(steps**2)) if steps.size else 0.0


def spread(rows: Sequence[int], count: int) -> list[int]:
    """Up to `count` rows, evenly spaced."""
    return [rows[place] for place in np.linspace(0, len(rows) - 1, min(count, len(rows)), dtype=int).tolist()]
