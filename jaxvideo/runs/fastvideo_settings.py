"""How FastVideo must be told to sample an export. It reads no sampling record, and would use a released model's."""

import shlex
from typing import Any

from jaxvideo.diffusion.noise import HORIZON
from jaxvideo.models.family import Family
from jaxvideo.runs.record import SamplingRecord
from jaxvideo.storage import AnyPath

FASTVIDEO_FILE = "fastvideo.json"

_ITS_TILE = (4, 4, 4)


def fastvideo_config(record: SamplingRecord) -> dict[str, Any]:
    """A file for `fastvideo generate --config`, without the model's path and the prompt."""
    experimental: dict[str, Any] = {"flow_shift": record.shift}
    pipeline: dict[str, Any] = {"experimental": experimental}
    if record.sparsity is not None:
        experimental["VSA_sparsity"] = record.sparsity
    if record.solver == "renoise" and record.timesteps:
        # Its causal pipeline applies the shift to the timesteps that it is given, and its other one does not.
        timesteps = [_unshifted(timestep, record.shift) if record.causal else timestep for timestep in record.timesteps]
        experimental["dmd_denoising_steps"] = list(map(round, timesteps))
        name = "WanCausalDMDPipeline" if record.causal else "WanDMDPipeline"
        pipeline["components"] = {"override_pipeline_cls_name": name}
    sampling = record.model_dump(include={"num_frames", "height", "width"})
    sampling |= {"fps": round(record.fps), "num_inference_steps": record.steps, "guidance_scale": record.guidance}
    if record.guidance_2 is not None:
        sampling["guidance_scale_2"] = record.guidance_2
    request = {"negative_prompt": record.negative_prompt, "sampling": sampling}
    return {"generator": {"pipeline": pipeline}, "request": request}


def fastvideo_advice(output: AnyPath, family: Family, record: SamplingRecord) -> str:
    """The command for a whole export, or why there is none."""
    if (record.timesteps or record.causal) and record.solver != "renoise":
        return "FastVideo has no pipeline that samples this model as it was trained."
    if record.sparsity is not None and record.tile != _ITS_TILE:
        return f"FastVideo cannot sample this model, whose tiles are {list(record.tile)} and not {list(_ITS_TILE)}."
    variables = "" if record.sparsity is None else "FASTVIDEO_ATTENTION_BACKEND=VIDEO_SPARSE_ATTN "
    options = ["--config", str(output / FASTVIDEO_FILE), "--generator.model_path", str(output), "--request.prompt"]
    advice = f"To sample it in FastVideo:\n  {variables}fastvideo generate {shlex.join([*options, 'A PROMPT'])}"
    if (name := _folder_name(family, record)) and output.name.lower() != name.lower():
        advice += f"\nFastVideo knows this kind of model by its folder's name, so first rename the folder to {name}."
    return advice


def _folder_name(family: Family, record: SamplingRecord) -> str | None:
    """A released model whose pipeline settings fit. Under any other name, a Wan model gets those of T2V-1.3B."""
    if family.audio is not None:
        return None
    if family.boundary is not None and family.image_input == "channels":
        return "SFWan2.2-I2V-A14B-Preview-Diffusers" if record.causal else "Wan2.2-I2V-A14B-Diffusers"
    if family.boundary is not None:
        return "SFWan2.2-T2V-A14B-Diffusers" if record.causal else "Wan2.2-T2V-A14B-Diffusers"
    if family.image_input == "frame":
        return "FastWan2.2-TI2V-5B-Diffusers" if record.timesteps else "Wan2.2-TI2V-5B-Diffusers"
    return "SFWan2.1-T2V-1.3B-Diffusers" if record.causal else None


def _unshifted(timestep: float, shift: float) -> float:
    sigma = timestep / HORIZON
    return HORIZON * sigma / (shift - (shift - 1) * sigma)
