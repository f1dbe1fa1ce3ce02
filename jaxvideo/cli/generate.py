"""Turn prompts into mp4 files."""

import argparse
import contextlib
import itertools
import logging
import os
import re
from pathlib import Path

import jaxvideo
from jaxvideo.cli.options import MODEL_HELP, add_size
from jaxvideo.errors import InputError

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help=MODEL_HELP)
    prompts = parser.add_mutually_exclusive_group(required=True)
    prompts.add_argument("--prompt", metavar="TEXT")
    prompts.add_argument("--prompts", type=Path, metavar="FILE", help="txt, csv, json, jsonl or parquet")
    parser.add_argument("--output", required=True, type=Path, metavar="X.mp4|DIR")
    parser.add_argument("--image", type=Path, metavar="FILE", help="the first frame, for a model that takes one")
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
    parser.add_argument("--quant", choices=("fp8", "int8", "none"), help="8-bit products; default: as it was trained")
    parser.add_argument("--attention-kernel", default="auto", metavar="NAME", help="default: the fastest that is right")


def run(arguments: argparse.Namespace) -> None:
    from jaxvideo import cluster
    from jaxvideo.inference.prompts import Prompt, read_prompts
    from jaxvideo.media import check_video_path

    names = ("seed", "steps", "guidance", "guidance_2", "negative_prompt", "height", "width", "num_frames")
    names += ("fps", "local_attn_size", "sink_size", "solver", "shift", "timesteps")
    options = {name: getattr(arguments, name) for name in names} | {"caption": "", "image_path": arguments.image}
    flags = Prompt.parse(options, "The options")
    listed = read_prompts(arguments.prompts) if arguments.prompts else [Prompt(caption=arguments.prompt)]
    prompts = [flags.changed(prompt.source, **prompt.model_dump()) for prompt in listed]  # a row's own settings win
    paths = _paths(arguments.output, [prompt.caption for prompt in prompts])
    for path in paths:
        check_video_path(path)
    pipeline = jaxvideo.Pipeline.from_pretrained(
        arguments.model,
        arguments.dtype,
        loras=arguments.lora,
        loras_2=arguments.lora_2,
        quant=arguments.quant,
        attention_kernel=arguments.attention_kernel,
    )
    for video, path in zip(pipeline.streams(prompts), paths, strict=True):
        if cluster.is_leader():
            logger.info("Wrote %s", video.save(path))
    cluster.wait_for_all()


def _lora(text: str) -> tuple[str, float]:
    """A colon may also be part of the path."""
    path, _, scale = text.rpartition(":")
    if path and not os.path.lexists(text):
        with contextlib.suppress(ValueError):
            return path, float(scale)
    return text, 1.0


def _paths(output: Path, captions: list[str]) -> list[Path]:
    """In a folder, numbering goes on from the files that are there, so that none is replaced."""
    if output.suffix and not output.is_dir():
        if len(captions) > 1:
            raise InputError(
                f"{len(captions)} prompts cannot go into the one file {output}. Give a folder as --output."
            )
        return [output]
    taken = [int(found[1]) for path in output.glob("*.mp4") if (found := re.match(r"(\d+)-", path.name))]
    numbers = itertools.count(max(taken, default=-1) + 1)
    labels = ["-".join(re.findall(r"[^\W_]+", caption))[:48] for caption in captions]
    return [output / f"{next(numbers):04}-{label}.mp4" for label in labels]
