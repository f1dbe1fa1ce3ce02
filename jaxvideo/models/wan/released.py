"""How the released Wan models are meant to be sampled. Their own files do not say."""

from typing import Any

from jaxvideo.models.folder import INDEX, ModelFolder
from jaxvideo.models.json_files import read_object
from jaxvideo.models.wan.transformer import TransformerConfig

DEFECTS = (
    "blurry, smeared, overexposed, washed out, garish colours, compression blocks, noise, flicker, frozen frame, "
    "still picture, painting, captions, watermark, cluttered background, warped face, misshapen hands, extra or "
    "merged fingers, extra limbs, broken anatomy, backwards motion, very low quality"
)

_480P = {"height": 480, "width": 832, "num_frames": 81, "fps": 16}
_720P = _480P | {"height": 720, "width": 1280}
_GUIDED = {"solver": "unipc", "steps": 50, "negative_prompt": DEFECTS}
_FAST = _480P | {"height": 448, "num_frames": 61, "solver": "renoise", "shift": 8.0, "guidance": 1.0}
_FAST |= {"steps": 3, "timesteps": (1000, 757, 522)}
_5B = {"height": 704, "width": 1280, "num_frames": 121, "fps": 24}
_A14B = _480P | _GUIDED | {"steps": 40}


def _self_forcing(shift: float, *steps: int, **causal: int) -> dict[str, Any]:
    """Their steps are warped, and they see at most 21 latent frames."""
    timesteps = tuple(shift * step / (1 + (shift - 1) * step / 1000) for step in steps)
    sampler = {"solver": "renoise", "shift": shift, "steps": len(steps), "timesteps": timesteps, "guidance": 1.0}
    return _480P | sampler | {"causal": {"num_frames_per_block": 3, "local_attn_size": 21} | causal}


_SF = _self_forcing(5.0, 1000, 750, 500, 250)
_SF_A14B = _self_forcing(12.0, 1000, 850, 700, 550, 350, 275, 200, 125, first_block=1) | {
    "height": 448,
    "num_frames": 73,
}

_RELEASED: dict[str, dict[str, Any]] = {
    "wan2.1-t2v-1.3b-diffusers": _480P | _GUIDED | {"shift": 3.0, "guidance": 3.0},
    "wan2.1-t2v-14b-diffusers": _720P | _GUIDED | {"shift": 5.0, "guidance": 5.0},
    "wan2.1-vsa-t2v-14b-720p-diffusers": _720P | _GUIDED | {"shift": 5.0, "guidance": 5.0, "sparsity": 0.9},
    "fastwan2.1-t2v-1.3b-diffusers": _FAST | {"sparsity": 0.8},
    "fastwan2.1-t2v-14b-480p-diffusers": _FAST | {"sparsity": 0.9},
    "wan2.2-ti2v-5b-diffusers": _5B | _GUIDED | {"shift": 5.0, "guidance": 5.0},
    "wan2.2-t2v-a14b-diffusers": _A14B | {"shift": 12.0, "guidance": 4.0, "guidance_2": 3.0},
    "wan2.2-i2v-a14b-diffusers": _A14B | {"shift": 5.0, "guidance": 3.5},
    "fastwan2.2-ti2v-5b-fullattn-diffusers": _FAST | _5B | {"shift": 5.0},
    "fastwan2.2-ti2v-5b-diffusers": _FAST | _5B | {"shift": 5.0},
    "sfwan2.1-t2v-1.3b-diffusers": _SF,
    "sfwan2.2-t2v-a14b-diffusers": _SF_A14B,
}


# Wan 2.2's models, by their width, input channels, `expand_timesteps` and stored shift. A14B's is not the one it needs.
_BY_CONTENTS = {
    (3072, 48, True, 5): "wan2.2-ti2v-5b-diffusers",
    (5120, 16, False, 3): "wan2.2-t2v-a14b-diffusers",
    (5120, 36, False, 3): "wan2.2-i2v-a14b-diffusers",
}


def default_settings(folder: ModelFolder, config: TransformerConfig) -> dict[str, Any]:
    """A released model is known by its hub id wherever that shows, and else by its configs."""
    index = folder.config(INDEX)
    has_two_experts, is_ti2v = index.get("boundary_ratio") is not None, bool(index.get("expand_timesteps"))
    classes = f"{index.get('_class_name')} {folder.config('transformer/config.json').get('_class_name')}"
    is_distilled = "Causal" in classes or "DMD" in classes
    for settings in filter(None, map(_RELEASED.get, folder.titles)):
        if "timesteps" in settings or not is_distilled:  # a student may still carry the name of its base
            return settings
    if "Causal" in classes:
        return _SF_A14B if has_two_experts else _SF
    if is_distilled:
        return _RELEASED["fastwan2.2-ti2v-5b-diffusers"] if is_ti2v else _FAST
    if (is_ti2v or has_two_experts) and (scheduler := folder.path / "scheduler/scheduler_config.json").exists():
        contents = config.width, config.in_channels, is_ti2v, read_object(scheduler).get("flow_shift")
        for known, title in _BY_CONTENTS.items():
            if known == contents:
                return _RELEASED[title]
    return (_480P | {"fps": _5B["fps"]}) if is_ti2v else _480P


def usual_sparsity(folder: ModelFolder, config: TransformerConfig) -> float:
    """FastWan's, by the model's width."""
    return (
        {1536: 0.8, 5120: 0.9}.get(config.width, 0.0) if "DMD" in str(folder.config(INDEX).get("_class_name")) else 0.0
    )
