"""The shapes of the released Wan models, so that a run can be planned with no network."""

from typing import Any

from jaxvideo.models.folder import INDEX

# Each config holds what differs from diffusers' defaults, which are those of Wan 2.1 14B.
_1_3B = {"transformer": {"num_attention_heads": 12, "num_layers": 30, "ffn_dim": 8960}}
_5B = {
    "transformer": {
        "num_attention_heads": 24,
        "num_layers": 30,
        "ffn_dim": 14336,
        "in_channels": 48,
        "out_channels": 48,
    },
    "vae": {"z_dim": 48, "patch_size": 2, "latents_mean": [0.0] * 48, "latents_std": [1.0] * 48},  # no cost reads these
    INDEX: {"expand_timesteps": True},
}

CONFIGS: dict[str, dict[str, Any]] = {
    "wan-ai/wan2.1-t2v-1.3b-diffusers": _1_3B,
    "wan-ai/wan2.1-t2v-14b-diffusers": {},
    "wan-ai/wan2.2-ti2v-5b-diffusers": _5B,
    "wan-ai/wan2.2-t2v-a14b-diffusers": {INDEX: {"boundary_ratio": 0.875}},
    "wan-ai/wan2.2-i2v-a14b-diffusers": {INDEX: {"boundary_ratio": 0.9}, "transformer": {"in_channels": 36}},
    "fastvideo/wan2.1-vsa-t2v-14b-720p-diffusers": {},
    "fastvideo/fastwan2.1-t2v-1.3b-diffusers": _1_3B,
    "fastvideo/fastwan2.1-t2v-14b-480p-diffusers": {},
    "fastvideo/fastwan2.2-ti2v-5b-fullattn-diffusers": _5B,
    "fastvideo/fastwan2.2-ti2v-5b-diffusers": _5B,
    "wlsaidhi/sfwan2.1-t2v-1.3b-diffusers": _1_3B,
}
