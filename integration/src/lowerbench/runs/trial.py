"""One lowering, from the exported program to its result: quantize, lower, inspect, run, compare."""

import filecmp
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from lowerbench.execution import profiler
from lowerbench.inspection import costs, delegation
from lowerbench.inspection.pte import Pte
from lowerbench.models.subject import Subject
from lowerbench.report.format import Cost, Result
from lowerbench.runs.events import Entered
from lowerbench.runs.examination import Examination
from lowerbench.runs.folder import write_atomically
from lowerbench.targets import int8_io, quantizing
from lowerbench.targets.base import Target


def has_same_bytes(folder: Path, one: Result, other: Result) -> bool:
    return bool(one.pte and other.pte and filecmp.cmp(folder / one.pte, folder / other.pte, False))


def _cpu_seconds() -> float:
    """Of this process, and of the compilers that it has run."""
    return sum(os.times()[:4])


@dataclass
class Trial(Examination):
    """One variant of one model on one target."""

    subject: Subject
    #: A program with the same bytes as this result's takes its verdict, and is not run again.
    stock: Result | None = None

    def _stages(self) -> Iterator[Entered | Result]:
        subject, target, fixed = self.subject, self.target, self.result.variant == "fixed"
        if target.entry.quantized or subject.recipe.quantizer:
            yield self._enter("quantize")
        started = _cpu_seconds()
        prepared = quantizing.prepare(subject, target, fixed)
        if target.settings.int8_io and not prepared.quantized:
            self._note(f"--int8-io has no effect on {target.entry.name}, which computes in floats.")
        elif target.settings.int8_io:
            self._note(*int8_io.shared_scale_notes(subject.program))
        self._record(prepared.findings)

        yield self._enter("lower")
        lowered, later = target.lower(prepared.program, fixed, subject.recipe)
        self._record(later)
        if target.settings.latency:
            self._update(cost=Cost(lowering_seconds=round(_cpu_seconds() - started, 1)))

        yield self._enter("write")
        write_atomically(self.pte, lowered.buffer)
        self._update(pte=self.pte.name)

        yield self._enter("inspect")
        program, pte = lowered.exported_program(), Pte.methods(lowered.buffer)[0]
        has_backend = type(target).partitioner is not Target.partitioner
        findings = [*prepared.findings, *later]
        self._update(delegation=delegation.describe(program, findings, has_backend))
        self._inspect(pte, list(map(str, program.graph_signature.user_inputs)), prepared.boundary)
        if steps := target.estimated_steps(pte):
            self.result = costs.with_profile(self.result, "estimated", steps)
        self._note(*costs.boundary_advice(self.result))

        yield self._enter("load")
        stock = self.stock
        if refusal := self._apply_load_rules(pte):
            yield refusal
        elif stock and has_same_bytes(self.pte.parent, stock, self.result):
            shared = ("status", "failure", "accuracy", "log", "latency")
            yield replace(self.result, **{name: getattr(stock, name) for name in shared})
        else:
            calls = [prepared.boundary.encode(call).leaves() for call in subject.compared]
            ran = yield from self._execute(pte, calls, profiler.sites(program))
            yield from self._judge(pte, ran, prepared.boundary, prepared.quantized)
