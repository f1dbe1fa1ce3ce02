"""What a dataset records of the encoders that made it, and checking a model against that."""

import logging
from collections.abc import Mapping

from jaxvideo.errors import InputError
from jaxvideo.models.family import Family
from jaxvideo.models.signatures import Part, same_weights

_NAMES: dict[Part, str] = {"text_encoder": "text encoder", "vae": "VAE", "audio_vae": "audio VAE"}

logger = logging.getLogger(__name__)


def record_encoders(family: Family, *, text_only: bool) -> dict[str, str]:
    """Each encoder's signature, the model's name, and for a hub model its commit."""
    parts: list[Part] = ["text_encoder"] if text_only else list(_parts_of(family))
    origin = {"model": family.folder.name} | ({"revision": family.folder.revision} if family.folder.revision else {})
    return origin | {part: family.signature(part) for part in parts}


def check_encoders(recorded: Mapping[str, str], family: Family, dataset: str, *, fetch: bool = False) -> None:
    """Refuse a model whose encoders have other weights than the recorded ones.

    Without `fetch`, a text encoder that would have to be downloaded only for this is not compared.
    """
    folder, maker = family.folder, recorded.get("model")
    if folder.revision and (maker, recorded.get("revision")) == (folder.name, folder.revision):
        return
    for part in _parts_of(family):
        if part not in recorded:
            continue
        if not (folder.has_weights(part) or fetch or (part != "text_encoder" and _is_remote(family))):
            if maker != folder.name:
                logger.info("The %s of %s is not on this disk to compare with %s's.", _NAMES[part], folder.name, maker)
        elif not same_weights(recorded[part], family.signature(part)):
            raise InputError(
                f"{dataset} was encoded by {maker}, with a {_NAMES[part]} whose weights differ from those now in "
                f"{folder.name}. Preprocess the clips with this model, into a new folder."
            )


def _parts_of(family: Family) -> list[Part]:
    return [part for part in _NAMES if part != "audio_vae" or family.audio]


def _is_remote(family: Family) -> bool:
    return family.folder.revision is not None or family.folder.name.startswith("gs://")
