"""Which files of a component's folder hold its weights. Repositories often carry other sets beside them."""

from pathlib import Path

from jaxvideo.errors import InputError
from jaxvideo.models.json_files import read_object

DIFFUSERS_STEM, TRANSFORMERS_STEM = "diffusion_pytorch_model", "model"
_INDEX = ".safetensors.index.json"
_OTHER_FORMATS = (".bin", ".bin.index.json", ".pth", ".pt", ".ckpt", ".msgpack", ".h5", ".onnx", ".gguf")


def weight_files(directory: Path) -> list[Path]:
    """The safetensors files to read. A shard that the index lists may be missing."""
    for stem in _stems(directory):
        if (index := directory / f"{stem}{_INDEX}").exists():
            return [directory / name for name in _shards(index)]
        if (single := directory / f"{stem}.safetensors").exists():
            return [single]
    return sorted(directory.glob("[!.]*.safetensors"))


def is_needed(file: Path) -> bool:
    """Whether a file is worth fetching or copying. It need not be there yet, but its folder's JSON files must."""
    if not file.name.endswith((".safetensors", _INDEX)):
        return not file.name.endswith(_OTHER_FORMATS)
    for stem in _stems(file.parent):
        if (index := file.with_name(f"{stem}{_INDEX}")).exists():
            return file == index or file.name in _shards(index)
        if (single := file.with_name(f"{stem}.safetensors")) == file or single.exists():
            return file == single
    return True


def _stems(directory: Path) -> tuple[str, str]:
    """The library that owns the config reads its own stem, so that one comes first."""
    config = directory / "config.json"
    if config.exists() and "model_type" in read_object(config):
        return TRANSFORMERS_STEM, DIFFUSERS_STEM
    return DIFFUSERS_STEM, TRANSFORMERS_STEM


def _shards(index: Path) -> list[str]:
    places = read_object(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) and "/" not in name for name in places.values()):
        raise InputError(f"{index} has no weight_map that names files beside it. Download or copy it again.")
    return sorted(set(places.values()))
