"""Whole training steps compiled for GPUs: each against its memory budget, and against the estimate of `plan`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

import jaxvideo
from jaxvideo.attention import kernel_policy
from jaxvideo.hardware import GIB, Machine
from jaxvideo.train.plan import plan
from jaxvideo.train.program import Program
from scripts.gpus import CUDNN, GPUS, HOPPER, TRITON, absent_devices, compile_and_check, peak_bytes
from scripts.steps import abstract_arguments, count_calls, wasted_memory

_ESTIMATE_TOLERANCE = 0.15
_SPARSE_OVER_DENSE = 1.15

_480P = {"training.data.num_height": 480, "training.data.num_width": 832}
_720P = {"training.data.num_height": 720, "training.data.num_width": 1280}
_REMAT, _MESH = "training.model.enable_gradient_checkpointing_type", "training.distributed.mesh"
_KERNEL = "training.attention_kernel"
_BENCHMARK = {
    f"training.data.{key}": n for key, n in {"num_frames": 77, "num_height": 448, "global_batch_size": 1}.items()
}
_DENSE, _SPARSE = "14B finetune, 720p, 64 GPUs", "14B sparse finetune, 720p, 64 GPUs"


class Case(NamedTuple):
    recipe: str
    overrides: Mapping[str, Any] = {}
    gpus: int = 1
    budget_gib: float | None = None
    """The layout is chosen for this much memory, and the step must stay within it. By default, the GPU's."""
    updated: tuple[str, ...] = ()
    """Where only some roles move. `plan` estimates the step that moves them all."""
    gpu: str = "h100"

    def program(self) -> Program:
        machine = Machine.named(f"{self.gpu}-{self.gpus}")
        memory = self.budget_gib * GIB if self.budget_gib else machine.memory_bytes
        machine = dataclasses.replace(machine, memory_bytes=int(memory), devices=absent_devices(self.gpu, self.gpus))
        return plan(jaxvideo.load_config(self.recipe, self.overrides), machine)


CASES = {
    "14B LoRA, 720p": Case("wan2.1-14b/lora", _720P),
    "14B LoRA, 480p": Case("wan2.1-14b/lora", _480P, budget_gib=50),
    _SPARSE: Case("wan2.1-14b/vsa", _720P | {_REMAT: "attention"}, 64),
    _DENSE: Case("wan2.1-14b/finetune", _720P | {_REMAT: "attention"}, 64),
    "14B DMD2, 720p, 64 GPUs": Case("wan2.1-14b/dmd2", _720P, 64),
    "1.3B LoRA DMD2, 480p, both roles": Case("wan2.1-1.3b/lora-dmd2", budget_gib=24),
    "1.3B LoRA DMD2, 480p, critic": Case("wan2.1-1.3b/lora-dmd2", budget_gib=24, updated=("critic",)),
    "1.3B LoRA, 480p": Case("wan2.1-1.3b/lora", budget_gib=14),
    "5B finetune with EMA, 704p, 8 GPUs": Case("wan2.2-5b/finetune", {"callbacks.ema": {}}, 8),
    "1.3B PCM, 480p, 4 GPUs": Case("wan2.1-1.3b/pcm", {_MESH: {"data": 2, "sequence": 2}}, 4),
    "A14B int8 LoRA from images, 480p, 2 GPUs": Case(
        "wan2.2-i2v-a14b/lora", {"models.student.frozen_dtype": "int8"}, 2
    ),
    "1.3B self-forcing, 14B teacher, 480p, 8 GPUs": Case(
        "wan2.1-1.3b/self-forcing", {"models.student.init_from": "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"}, 8, budget_gib=40
    ),
    "1.3B sparse finetune, 77 x 448 x 832": Case("wan2.1-1.3b/vsa", _BENCHMARK | {_REMAT: "projections"}),
    **{
        # The memory of an H100 everywhere, so that every generation compiles the same step.
        f"1.3B sparse finetune in Triton, 77 x 448 x 832, {gpu}": Case(
            "wan2.1-1.3b/vsa", _BENCHMARK | {_KERNEL: "triton", _REMAT: "projections"}, budget_gib=73, gpu=gpu
        )
        for gpu in GPUS
    },
    "LTX-2 LoRA with sound": Case("ltx2/lora"),
    "1.3B finetune, 9 frames": Case("wan2.1-1.3b/finetune", {"training.data.num_frames": 9, _REMAT: "none"}),
}


def check_steps(gpu: str, is_chosen: Callable[[str], bool]) -> list[str]:
    peaks, faults = {}, []
    for title in (title for title, case in CASES.items() if case.gpu == gpu and is_chosen(title)):
        peaks[title], found = _check_step(title, CASES[title])
        faults += found
    if {_DENSE, _SPARSE} <= peaks.keys() and peaks[_SPARSE] > _SPARSE_OVER_DENSE * peaks[_DENSE]:
        faults.append(f"{_SPARSE} takes {peaks[_SPARSE] / peaks[_DENSE]:.2f} times the memory of the dense step")
    return faults


def _check_step(title: str, case: Case) -> tuple[int, list[str]]:
    program = case.program()
    name, is_sparse = program.config.training.attention_kernel, program.work.patterns["student"].is_sparse
    kernel = (TRITON if name == "triton" else HOPPER) if is_sparse else CUDNN
    with jax.set_mesh(program.mesh), kernel_policy(name):
        compiled, faults = compile_and_check(
            title, program.step, *abstract_arguments(program, case.updated), expect=kernel
        )
    peak, estimate = peak_bytes(compiled), sum(program.work.memory(program.layout))
    print(f"  {program.layout}: {peak / GIB:.2f} GiB, estimated {estimate / GIB:.2f} ({estimate / peak - 1:+.0%})")

    found = list(wasted_memory(program, compiled.as_text(), compiled.memory_analysis().alias_size_in_bytes))
    if is_sparse:  # each such case saves attention's output, so one call a layer is all that it needs
        calls = count_calls(compiled.as_text(), "sparse_forward") // program.layout.microbatches
        print(f"  {calls} sparse forward calls for {program.family.network.layers} layers")
        if calls != program.family.network.layers:
            found.append(f"the sparse forward kernel runs {calls} times")
    if peak > program.machine.memory_bytes or not program.fits:
        found.append(f"it does not fit {program.machine.memory_bytes / GIB:.1f} GiB")
    if not case.updated and abs(estimate / peak - 1) > _ESTIMATE_TOLERANCE:
        found.append(f"the estimate is more than {_ESTIMATE_TOLERANCE:.0%} off")
    return peak, faults + [f"{title}: {fault}" for fault in found]
