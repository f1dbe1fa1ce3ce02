"""The released LTX-2 models: their shapes, and how they are meant to be sampled."""

from collections.abc import Sequence
from typing import Any

from jaxvideo.models.ltx2.config import TransformerConfig

_2_0 = {"transformer": {"rope_type": "split"}}
_2_3 = {
    "transformer": {"rope_type": "split", "gated_attn": True, "cross_attn_mod": True, "use_prompt_embeddings": False}
}
CONFIGS: dict[str, dict[str, Any]] = {
    "lightricks/ltx-2": _2_0,
    "fastvideo/ltx2-diffusers": _2_0,
    "fastvideo/ltx2-distilled-diffusers": _2_0,
    "diffusers/ltx-2.3-diffusers": _2_3,
    "diffusers/ltx-2.3-distilled-diffusers": _2_3,
    "fastvideo/ltx-2.3-distilled-diffusers": _2_3,
}

DEFECTS = (
    "blurry, smeared, overexposed, underexposed, washed out, grainy, flicker, camera shake, jerky motion, warped face, "
    "misshapen hands, extra limbs, garbled text, computer graphics, silence, muffled or robotic voice, echo, hiss, "
    "sound out of step with the picture"
)
_CLIP = {"height": 512, "width": 768, "num_frames": 121, "fps": 24}
_DISTILLED = {"solver": "euler", "shift": 1.0, "steps": 8, "guidance": 1.0, "negative_prompt": ""}
_DISTILLED |= {"timesteps": (1000, 993.75, 987.5, 981.25, 975, 909.375, 725, 421.875)}
_SCHEDULER = {
    "shift": 1.0,
    "stretch": {
        "use_dynamic_shifting": True,
        "base_image_seq_len": 1024,
        "base_shift": 0.95,
        "max_image_seq_len": 4096,
        "max_shift": 2.05,
        "shift_terminal": 0.1,
    },
}


def default_settings(titles: Sequence[str], config: TransformerConfig, has_scheduler: bool) -> dict[str, Any]:
    """Only its name tells a distilled model from the others. FastVideo's folders have no scheduler file."""
    steps, block = (30, 28) if config.cross_attn_mod else (40, 29)
    joint = {"audio_scale": 7.0, "isolation_scale": 3.0, "skipping_scale": 2.0, "rescale": 0.7}
    settings = _CLIP | {"joint_guidance": joint | {"skipped_blocks": [block] if block < config.num_layers else []}}
    if any("distilled" in title for title in titles):
        return settings | _DISTILLED
    settings |= {"solver": "stretched", "steps": steps, "guidance": 3.0, "negative_prompt": DEFECTS}
    return settings if has_scheduler else settings | _SCHEDULER
