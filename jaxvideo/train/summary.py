"""A run's layout and estimated costs, as `plan` prints them and `train` does at its start."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax

from jaxvideo.attention import describe_backend, kernel_policy
from jaxvideo.hardware import GIB
from jaxvideo.models.tensors import count_parameters
from jaxvideo.train import advice
from jaxvideo.train.costs import SHARE_OF_PEAK
from jaxvideo.train.layout import usable_bytes

if TYPE_CHECKING:
    from jaxvideo.train.program import Program


class Summary:
    def __init__(self, program: "Program") -> None:
        self._program = program
        work, layout, machine = program.work, program.layout, program.machine
        pattern, per_chip = work.patterns["student"], machine.chip.devices if machine.chip else 1
        network, training = program.family.network, program.config.training
        rows = training.global_batch_size // (layout.data * layout.fsdp * layout.microbatches)
        with jax.sharding.use_abstract_mesh(program.mesh.abstract_mesh), kernel_policy(training.attention_kernel):
            backend = describe_backend(pattern, network.head_dim, program.dtype, rows=rows, heads=network.heads)

        def in_gib(parts: Any) -> dict[str, float]:
            return {name: round(per_chip * size / GIB, 2) for name, size in parts._asdict().items()}

        memory = work.memory(layout)
        self.facts: dict[str, Any] = {
            "fits": program.fits,
            "device_kind": machine.kind,
            "devices": layout.devices,
            "chips": -(-layout.devices // per_chip),
            "mesh": {"data": layout.data, "fsdp": layout.fsdp, "sequence": layout.sequence},
            "microbatches": layout.microbatches,
            "remat": layout.remat,
            "tokens_per_row": pattern.tokens,
            "attention": f"{'sparse' if pattern.is_sparse else 'dense'}, {backend}",
            "memory_gib_per_chip": round(per_chip * sum(memory) / GIB, 2),
            "memory_gib_by_part": in_gib(memory),
            "usable_gib_per_chip": round(per_chip * usable_bytes(machine) / GIB, 2),
            "flops_per_step": work.flops,
            "traffic_gib_by_axis": in_gib(work.traffic(layout)),
            "estimated_step_seconds": round(work.seconds(layout, machine), 3) if machine.chip else None,
            "notes": list(advice.waste(program)),
            "mends": [] if program.fits else advice.mends(program),
        }
        """What `plan --json` prints."""

    def __str__(self) -> str:
        return "\n".join(f"{label:11}{text}" for label, text in [*self._roles(), *self._costs()])

    def _roles(self) -> Iterator[tuple[str, str]]:
        holdings = self._program.holdings
        for name in holdings.roles:
            model = self._program.config.models.by_role[name]
            trained = count_parameters(holdings.trained_shapes.get(name, {})) * len(holdings.roles[name].experts)
            yield name.capitalize(), f"{model.init_from}, {f'training {trained:,} parameters' if trained else 'frozen'}"

    def _costs(self) -> Iterator[tuple[str, str]]:
        facts, program = self.facts, self._program
        size = " x ".join(map(str, program.family.geometry.clip_size(program.largest_shape)))
        yield (
            "Devices",
            f"{facts['devices']} x {facts['device_kind']}, {program.dtype}; "
            f"mesh {_listed(facts['mesh'])}; remat {facts['remat']}",
        )
        yield (
            "Batch",
            f"{program.config.training.global_batch_size} rows in {facts['microbatches']} microbatch(es), "
            f"up to {facts['tokens_per_row']:,} tokens a row ({size})",
        )
        yield "Attention", facts["attention"]
        yield (
            "Memory",
            f"about {facts['memory_gib_per_chip']:.1f} of {facts['usable_gib_per_chip']:.1f} usable GiB a chip: "
            f"{_listed(facts['memory_gib_by_part'], '.1f')}",
        )
        if facts["devices"] > 1:
            yield "Traffic", f"GiB a chip and step: {_listed(facts['traffic_gib_by_axis'], '.1f')}"
        seconds = facts["estimated_step_seconds"]
        timing = f"; an estimated {seconds:,.1f} s, at {SHARE_OF_PEAK:.0%} of the peak rates" if seconds else ""
        yield "Step", f"{facts['flops_per_step'] / 1e12:,.2f} TFLOP{timing}"
        yield from (("Note", note) for note in facts["notes"])
        if not facts["fits"] and not facts["mends"]:
            yield "Warning", "By this estimate the run does not fit. Try a smaller model, or devices with more memory."
        if facts["mends"]:
            yield "Warning", "By this estimate the run does not fit. It would with any one of:"
            yield from (("", mend) for mend in facts["mends"])


def _listed(values: dict[str, float], style: str = "") -> str:
    return ", ".join(f"{name} {value:{style}}" for name, value in values.items())
