"""The demo: train tiny-wan with the commands that train a real model, and judge the result."""

import contextlib
import json
import logging
import shlex
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxvideo.demo import world
from jaxvideo.demo.clips import write_clips
from jaxvideo.demo.evaluation import Sampler, Scores, contact_sheet, judge_new_colour, judge_students, sample
from jaxvideo.errors import InputError
from jaxvideo.inference.pipeline import Pipeline
from jaxvideo.media import write_image
from jaxvideo.storage import check_writable
from jaxvideo.train.config_file import load_config, recipes

logger = logging.getLogger(__name__)

Execute = Callable[[Sequence[str]], object]

_MODEL = "tiny-wan"
_SHOWN = [
    world.Scene("red", "circle", "left"),
    world.Scene("blue", "square", "down"),
    world.Scene("green", "square", "right"),
    world.Scene("yellow", "circle", "up"),
]
_SHOWN_WITH_NEW_COLOUR = [*(scene._replace(colour=world.NEW_COLOUR) for scene in _SHOWN[:2]), *_SHOWN[2:]]


def run_demo(method: str, output: Path, execute: Execute) -> None:
    """`execute` runs the words of one jaxvideo command, so that what is printed is exactly what runs."""
    if output.is_file() or any(output.glob("*")):
        raise InputError(f"{output} is not empty, and is never overwritten. Give another --output.")
    check_writable(output / "run.yaml")
    output.mkdir(parents=True, exist_ok=True)

    def command(words: Sequence[str]) -> None:
        logger.info("\n$ jaxvideo %s", shlex.join(words))
        execute(words)

    logger.info("$ cd %s", shlex.quote(str(output)))
    with contextlib.chdir(output):
        shutil.copyfile(recipes()[f"{_MODEL}/{method}"], "run.yaml")
        config = load_config("run.yaml")
        if config.method.causal_settings is not None:
            scores = _make_causal(command)
        elif config.method.frozen_roles:
            scores = _distill(command, from_clips=bool(config.method.latents_needed_by))
        else:
            scores = _teach(command, is_lora=config.models.student.lora.enable)
        Path("scores.json").write_text(json.dumps(scores, indent=2) + "\n")
    logger.info("\nSee before.mp4, after.mp4 and contact-sheet.png in %s. Copy run.yaml to start your own run.", output)


def _teach(command: Execute, is_lora: bool) -> Mapping[str, Any]:
    """Teach a colour that the model has never seen."""
    logger.info(
        "Rendered %d captioned clips of %s and the known colours.", write_clips(Path("clips")), world.NEW_COLOUR
    )
    prompt = _SHOWN_WITH_NEW_COLOUR[0].prompt
    command(["generate", "--model", _MODEL, "--prompt", prompt, "--output", "before.mp4"])
    _train(command, "clips")
    model, loras = (_MODEL, ["model"]) if is_lora else ("model", [])
    command(
        [
            "generate",
            "--model",
            model,
            *(f"--lora={lora}" for lora in loras),
            "--prompt",
            prompt,
            "--output",
            "after.mp4",
        ]
    )

    before, after = Pipeline.from_pretrained(_MODEL), Pipeline.from_pretrained(model, loras=loras)
    samplers = {"before": Sampler(before), "after": Sampler(after)}
    _draw(samplers, _SHOWN_WITH_NEW_COLOUR)
    scores = {name: judge_new_colour(sampler) for name, sampler in samplers.items()}
    right = {
        name: {group: judged["colour_and_direction"] for group, judged in groups.items()}
        for name, groups in scores.items()
    }
    _print_table("Right colour and direction", right)
    return scores


def _distill(command: Execute, from_clips: bool) -> Mapping[str, Any]:
    """Teach the model to do without most of its steps, and without guidance."""
    if from_clips:
        logger.info("Rendered %d captioned clips.", write_clips(Path("clips"), new_takes=0, known_takes=12))
    else:
        _write_prompts()
    _train(command, "clips" if from_clips else "prompts.txt")
    steps = Pipeline.from_pretrained("model").record.steps
    return _compare_with_teacher(command, _MODEL, steps=steps, guidance=1)


def _make_causal(command: Execute) -> Mapping[str, Any]:
    """Teach the model to stream: first on the teacher's trajectories, and then on its own rollouts."""
    _write_prompts()
    shutil.copyfile(recipes()[f"{_MODEL}/ode-init"], "ode-init.yaml")
    _train(command, "prompts.txt", "ode-init.yaml")
    return _compare_with_teacher(command, "ode-init")


def _write_prompts() -> None:
    Path("prompts.txt").write_text("".join(f"{scene.prompt}\n" for scene in world.scenes()))


def _train(command: Execute, source: str, *earlier_runs: str) -> None:
    command(["preprocess", "--model", _MODEL, "--input", source, "--output", "data"])
    for file in (*earlier_runs, "run.yaml"):
        command(["train", "--config", file])
    command(["export", "--run", "run", "--output", "model"])


def _compare_with_teacher(command: Execute, before: str, **hurried: int) -> Mapping[str, Any]:
    samplers = {}
    for name, model, settings in (("teacher", _MODEL, {}), ("before", before, hurried), ("after", "model", {})):
        flags = [f"--{key}={value}" for key, value in settings.items()]
        command(["generate", "--model", model, *flags, "--prompt", _SHOWN[0].prompt, "--output", f"{name}.mp4"])
        samplers[name] = Sampler(Pipeline.from_pretrained(model), **settings)
    _draw(samplers, _SHOWN)
    scores = judge_students(samplers)
    _print_table("", scores)
    return scores


def _draw(samplers: Mapping[str, Sampler], scenes: Sequence[world.Scene]) -> None:
    logger.info("\nJudging the samples from their pixels...")
    write_image("contact-sheet.png", contact_sheet([sample(sampler, scenes) for sampler in samplers.values()]))


def _print_table(title: str, columns: Mapping[str, Scores]) -> None:
    logger.info("%-28s%s", title, "".join(f"{name:>9}" for name in columns))
    for row in next(iter(columns.values())):
        style = {"steps": "9.0f", "diversity": "9.1f", "distance_to_teacher": "9.2f"}.get(row, "9.0%")
        logger.info(
            "  %-26s%s", row.replace("_", " "), "".join(f"{column[row]:{style}}" for column in columns.values())
        )
