"""A training step's arguments as shapes, and what to look for in the compiled program."""

import functools
import math
import re
from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxvideo.models.blueprint import STACKED
from jaxvideo.sharding import BATCH_AXES
from jaxvideo.train.costs import shard_bytes
from jaxvideo.train.program import Program
from jaxvideo.train.step import Constants, Rows

_LARGE = 2**20  # elements


def abstract_arguments(program: Program, updated: Collection[str] = ()) -> tuple[Any, ...]:
    """Those of the last step, with the longest prompts. By default every role that trains is updated."""
    mesh, holdings, family, training = program.mesh, program.holdings, program.family, program.config.training

    def rows(*shape: int) -> jax.ShapeDtypeStruct:
        count = program.layout.microbatches
        sharding = NamedSharding(mesh, PartitionSpec(None, BATCH_AXES))
        return jax.ShapeDtypeStruct(
            (count, training.global_batch_size // count, *shape), jnp.float32, sharding=sharding
        )

    text, guided = (family.text_length, family.text_width), program.guidance and program.guidance.scale != 1
    negative = jax.ShapeDtypeStruct(text, jnp.float32, sharding=NamedSharding(mesh, PartitionSpec()))
    latents, audio, text_width = rows(*program.largest_shape), None, family.text_width
    if family.audio and program.config.models.student.train_audio:
        frames, fps = family.geometry.clip_size(program.largest_shape)[0], family.default_settings["fps"]
        audio, text_width = rows(*family.audio.latent_shape(frames, fps)), text_width + family.audio_text_width
    turns = {role: turn for role, turn in program.objective.turns(0, 0).items() if role in (updated or [role])}
    return (
        holdings.abstract_state(mesh),
        Constants(holdings.abstract_bases(mesh, program.dtype), negative if guided else None),
        Rows(
            latents if program.method.latents_needed_by else None,
            rows(family.text_length, text_width),
            latents if family.image_input == "channels" else None,
            audio,
            rows(),
        ),
        program.controls(training.loop.max_train_steps, program.largest_shape, turns),
    )


def replicated_weights(program: Program) -> list[str]:
    """The large weights, moments and averages that every device would hold whole."""
    held = program.holdings.abstract_state(program.mesh), program.holdings.abstract_bases(program.mesh, program.dtype)
    return [
        jax.tree_util.keystr(path)
        for path, leaf in jax.tree.leaves_with_path(held)
        if leaf.size > _LARGE and leaf.sharding.shard_shape(leaf.shape) == leaf.shape
    ]


def wasted_memory(program: Program, text: str, donated_bytes: int) -> Iterator[str]:
    """Faults in a compiled step, whose `text` has each device's own shapes."""
    network, layout = program.family.network, program.layout
    arrays = set(re.findall(r"\b(\w+)\[([\d,]+)\]", text))
    stacks = {
        ",".join(map(str, shape))
        for name, shape in network.weight_shapes(gated=False).items()
        if STACKED in name and name.endswith(".weight") and len(shape) == 3
    }
    tokens, width = program.work.patterns["student"].tokens, network.heads * network.head_dim
    whole_rows = f",{tokens},{width}", f",{tokens},{network.heads},{network.head_dim}"
    all_frozen = all(role.base for role in program.holdings.roles.values())

    if donated_bytes < shard_bytes(program.holdings.abstract_state(program.mesh)):
        yield "the state is not updated in place"
    if layout.weight_ways > 1:
        yield from (f"{name} is not sharded" for name in replicated_weights(program))
    for dtype, shape in sorted(arrays):
        if shape in stacks and layout.weight_ways > 1:
            yield f"{dtype}[{shape}] holds a matrix of every block whole"
        if shape in stacks and dtype == "f32" and all_frozen:
            yield f"{dtype}[{shape}] is a float32 copy of frozen weights"
        if layout.sequence > 1 and shape.endswith(whole_rows):  # with no batch axis, it may be two rows' halves
            yield f"{dtype}[{shape}] holds every token and head"
    if re.search(r"\.remat\d* = .*(custom-call|kind=kCustom)", text):
        yield "the compiler runs a kernel twice to save memory"
    for results in re.findall(r"= (.*?) all-gather(?:-start)?\(", text):
        for shape in re.findall(r"f32\[([\d,]+)\]", results):
            sides = list(map(int, shape.split(",")))
            if width in sides and math.prod(sides) >= width**2:
                yield f"f32[{shape}] is gathered in float32"


def count_calls(text: str, kernel: str) -> int:
    """How often a compiled program launches the custom calls that name `kernel`, counting each turn of a loop."""
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) .*?\{\n(.*?)^\}", text, re.M | re.S))

    @functools.cache
    def within(computation: str) -> int:
        total = 0
        for line in bodies[computation].splitlines():
            total += " custom-call(" in line and kernel in line
            turns = re.search(r'known_trip_count":\{"n":"(\d+)"', line)
            called = [name for name in re.findall(r"%[\w.-]+", line.partition(" = ")[2]) if name in bodies]
            total += sum(map(within, called)) * (int(turns[1]) if turns else 1)
        return total

    return within(re.findall(r"^ENTRY (%\S+)", text, re.M)[0])
