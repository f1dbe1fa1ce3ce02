"""Write a run's weights as a diffusers folder, or its LoRA."""

import argparse

import jaxvideo


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--run", required=True, metavar="RUN", help="a run folder, or its checkpoints/N")
    parser.add_argument("--output", required=True, metavar="DIR")
    parser.add_argument("--step", type=int, metavar="N", help="default: the newest checkpoint")
    parser.add_argument("--weights", choices=("ema", "live"), help="default: the EMA once it exists")
    parser.add_argument("--dtype", default="float32", help="float32 (the default), bfloat16 or float16")
    parser.add_argument("--merge-lora", action="store_true", help="write a LoRA run as a whole model")


def run(arguments: argparse.Namespace) -> None:
    jaxvideo.export(
        arguments.run,
        arguments.output,
        step=arguments.step,
        weights=arguments.weights,
        dtype=arguments.dtype,
        merge_lora=arguments.merge_lora,
    )
