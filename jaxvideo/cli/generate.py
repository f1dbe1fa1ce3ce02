"""Turn prompts into mp4 files."""

import argparse
import contextlib
import logging
import os

import jaxvideo
from jaxvideo.cli.options import MODEL_HELP, add_size
from jaxvideo.errors import InputError

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help=MODEL_HELP)
    prompts = parser.add_mutually_exclusive_group(required=True)
    prompts.add_argument("--prompt", metavar="TEXT")
    prompts.add_argument("--prompts", metavar="FILE", help="txt, csv, json, jsonl or parquet")
    parser.add_argument("--output", required=True, metavar="X.mp4|DIR")
    parser.add_argument("--overwrite", action="store_true", help="replace X.mp4 even if jaxvideo did not generate it")
    parser.add_argument("--image", metavar="FILE", help="the first frame, for a model that takes one")
    for flag, purpose in (("--lora", "a LoRA file or an exported folder"), ("--lora-2", "one for a low-noise expert")):
        parser.add_argument(
            flag, type=_lora, action="append", default=[], metavar="FILE[:SCALE]", help=f"{purpose}; may be repeated"
        )
    parser.add_argument("--steps", type=int, metavar="N", help="default: the model's own")
    parser.add_argument("--solver", metavar="NAME", help="unipc, euler, stretched or renoise; default: the model's own")
    parser.add_argument("--shift", type=float, metavar="S", help="of the noise levels; default: the model's own")
    parser.add_argument("--timesteps", metavar="T,T,...", help="as the network sees them, in place of --steps")
    parser.add_argument("--guidance", type=float, metavar="W", help="default: the model's own; 1 is none")
    parser.add_argument("--guidance-2", type=float, metavar="W", help="for a low-noise expert; default: --guidance")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--negative-prompt", metavar="TEXT", help="default: the model's own")
    add_size(parser)
    parser.add_argument("--fps", type=float, metavar="R", help="default: the model's own")
    parser.add_argument("--local-attn-size", type=int, metavar="N", help="latent frames that a causal model sees")
    parser.add_argument("--sink-size", type=int, metavar="N", help="how many of those stay its first ones")
    parser.add_argument("--dtype", default="auto", help="auto (the default), bfloat16 or float32")
    parser.add_argument(
        "--quant", choices=("fp8", "int8", "none"), help="quantize the matmuls; default: as it was trained"
    )
    parser.add_argument("--attention-kernel", default="auto", metavar="NAME", help="default: the fastest that is right")


def run(arguments: argparse.Namespace) -> None:
    from jaxvideo import cluster
    from jaxvideo.inference.outputs import VideoFile, VideoFolder, names_a_folder
    from jaxvideo.inference.prompts import Prompt, read_prompts
    from jaxvideo.storage import local, locate, on_disk

    names = ("seed", "steps", "guidance", "guidance_2", "negative_prompt", "height", "width", "num_frames")
    names += ("fps", "local_attn_size", "sink_size", "solver", "shift", "timesteps")
    image = None if arguments.image is None else on_disk(arguments.image, "An image")
    options = {name: getattr(arguments, name) for name in names} | {
        "caption": arguments.prompt or "",
        "image_path": image,
    }
    flags = Prompt.parse(options, "The options")
    listed = (
        [Prompt(caption=flags.caption)] if arguments.prompts is None else read_prompts(local(locate(arguments.prompts)))
    )
    prompts = [flags.changed(prompt.source, **prompt.model_dump()) for prompt in listed]  # a row's own settings win
    if names_a_folder(arguments.output):
        output = VideoFolder(arguments.output)
    elif len(prompts) == 1:
        output = VideoFile(arguments.output, arguments.overwrite)
    else:
        raise InputError(f"{len(prompts)} prompts cannot go into one file. Give a folder as --output.")
    pipeline = jaxvideo.Pipeline.from_pretrained(
        arguments.model,
        arguments.dtype,
        loras=arguments.lora,
        loras_2=arguments.lora_2,
        quant=arguments.quant,
        attention_kernel=arguments.attention_kernel,
    )
    for video, prompt in zip(pipeline.streams(prompts), prompts, strict=True):
        if cluster.is_leader():
            logger.info("Wrote %s", output.save(video.write, prompt.caption))
    cluster.wait_for_all()


def _lora(text: str) -> tuple[str, float]:
    """A colon may also be part of the path."""
    path, _, scale = text.rpartition(":")
    if path and not os.path.lexists(text):
        with contextlib.suppress(ValueError):
            return path, float(scale)
    return text, 1.0
