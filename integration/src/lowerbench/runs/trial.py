"""One lowering, from the exported program to its result: quantize, lower, inspect, run, compare."""

import contextlib
import errno
import filecmp
import os
import tempfile
import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from executorch.exir import ExecutorchProgramManager
from msgspec.structs import replace

import core_dimorder
from lowerbench.accuracy import verdict
from lowerbench.errors import (
    NativeError,
    UnverifiableError,
    is_disk_full,
    native_complaint,
    origin,
    root_cause,
)
from lowerbench.execution import profiler, runtime
from lowerbench.execution.relay import Relay
from lowerbench.execution.timing import Workload
from lowerbench.inspection import costs, delegation, signature
from lowerbench.models.model import Observed
from lowerbench.models.sources import Source
from lowerbench.models.subject import Subject
from lowerbench.report.format import Cost, Failure, Finding, Result, Status, Variant
from lowerbench.runs.events import Entered, Stage
from lowerbench.runs.folder import write_atomically
from lowerbench.runs.workers import Ended, Task, supervise
from lowerbench.targets import int8_io, quantizing
from lowerbench.targets.base import Execution, Target
from lowerbench.targets.int8_io import Boundary
from lowerbench.targets.quantizing import Prepared

_STATUS_IF_STOPPED: dict[str, Status] = {
    "inspect": "unverified",
    "load": "load_failed",
    "run": "run_failed",
    "compare": "unverified",
}


def blank_result(source: Source, target: str, variant: Variant) -> Result:
    return Result(
        model=str(source), target=target, variant=variant, status="lower_failed", pte=None
    )


def stopped_at(result: Result, failure: Failure) -> Result:
    status = _STATUS_IF_STOPPED.get(failure.stage, "lower_failed")
    return replace(result, status=status, failure=failure)


def run_trials(
    trials: Iterable[tuple["Trial", Path]], *, jobs: int = 1, timeout: float | None = None
) -> Iterator[Result]:
    """Run each trial in a worker with that log, and yield its result however the worker ends."""
    latest: dict[Path, Entered | Result] = {}

    def start(trial: Trial, log: Path) -> Task[Path, Entered | Result]:
        latest[log] = Entered("lower", trial.result)
        return Task(log, trial.run, log)

    for log, message in supervise((start(*pair) for pair in trials), jobs=jobs, timeout=timeout):
        if not isinstance(message, Ended):
            latest[log] = message
            continue
        last = latest.pop(log)
        yield last if isinstance(last, Result) else _cut_short(last, message, log)
        stop_if_disk_full(message)


def _cut_short(last: Entered, ended: Ended, log: Path) -> Result:
    assert last.so_far is not None
    cause = ended.cause
    if ended.native is not None and (complaint := native_complaint(log)):
        cause = f"{complaint} ({ended.native})" if ended.native else complaint
    return stopped_at(last.so_far, Failure(stage=last.stage, cause=cause))


def stop_if_disk_full(ended: Ended) -> None:
    if ended.disk_full:
        raise OSError(errno.ENOSPC, "the disk is full")


def has_same_bytes(folder: Path, one: Result, other: Result) -> bool:
    return bool(one.pte and other.pte and filecmp.cmp(folder / one.pte, folder / other.pte, False))


def _cpu_seconds() -> float:
    """Of this process, and of the compilers that it has run."""
    return sum(os.times()[:4])


@dataclass
class Trial:
    """One variant of one model on one target. `result` holds what is known so far."""

    subject: Subject
    target: Target
    result: Result
    pte: Path
    #: Where to save what timing needs, if the program can be timed here.
    workload: Path | None = None
    #: A program with the same bytes as this result's takes its verdict, and is not run again.
    stock: Result | None = None
    _stage: Stage = "lower"

    def run(self) -> Iterator[Entered | Result]:
        # Toolchains write into the working directory, and their files are as large as the model.
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            try:
                yield from self._stages()
            except UnverifiableError as error:
                yield stopped_at(self.result, Failure(stage="compare", cause=str(error)))
            except Exception as error:
                if isinstance(error, NativeError) or is_disk_full(error):
                    raise
                traceback.print_exc()
                failure = Failure(stage=self._stage, cause=root_cause(error), origin=origin(error))
                yield stopped_at(self.result, failure)

    def _stages(self) -> Iterator[Entered | Result]:
        subject, target, fixed = self.subject, self.target, self.result.variant == "fixed"
        # A stock partitioner may change the program in place.
        self._layers = costs.layer_modules(subject.program)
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
        self._inspect(lowered, prepared.boundary, [*prepared.findings, *later])

        yield self._enter("load")
        breaches = target.check_load_rules(lowered.buffer)
        self._record(breaches)
        stock = self.stock
        if found := next((found for found in breaches if found.kind == "violation"), None):
            cause = f"{found.operator}: {found.reason}"
            yield stopped_at(self.result, Failure(stage="load", cause=cause, origin=found.rule))
        elif stock and has_same_bytes(self.pte.parent, stock, self.result):
            shared = ("status", "failure", "accuracy", "log", "latency")
            yield replace(self.result, **{name: getattr(stock, name) for name in shared})
        else:
            yield from self._check(lowered, prepared)

    def _inspect(
        self,
        lowered: ExecutorchProgramManager,
        boundary: Boundary,
        findings: Sequence[core_dimorder.Finding],
    ) -> None:
        target, plan = self.target, lowered.executorch_program.execution_plan[0]
        has_backend = type(target).partitioner is not Target.partitioner
        cost, estimate = target.cost(lowered)
        cost = replace(
            cost,
            pte_bytes=len(lowered.buffer),
            planned_bytes=sum(plan.non_const_buffer_sizes),
            lowering_seconds=self.result.cost.lowering_seconds,
        )
        memory, warnings = target.memory(lowered, cost)
        self._update(
            delegation=delegation.describe(lowered.exported_program(), findings, has_backend),
            signature=signature.describe(lowered, boundary.inputs, boundary.outputs),
            cost=cost,
            memory=memory,
            latency=estimate,
        )
        if steps := target.estimated_steps(lowered):
            self.result = costs.with_profile(self.result, "estimated", steps, self._layers)
        inputs = [plan.values[index].val for index in plan.inputs]
        outputs = [plan.values[index].val for index in plan.outputs]
        del outputs[: len(signature.written_inputs(lowered))]
        self._note(
            *warnings,
            *costs.boundary_advice(self.result),
            *runtime.layout_notes("input", inputs, self.subject.example.leaves()),
            *runtime.layout_notes("output", outputs, self.subject.eager[0].outputs),
        )

    def _check(
        self, lowered: ExecutorchProgramManager, prepared: Prepared
    ) -> Iterator[Entered | Result]:
        target, boundary, settings = self.target, prepared.boundary, self.target.settings
        plan = lowered.executorch_program.execution_plan[0]
        calls = [runtime.bind(plan, boundary.encode(c).leaves()) for c in self.subject.compared]
        if (emulators := target.emulators(lowered)) is not None:
            relay = Relay(lowered, emulators)
            yield self._enter("run")
            ran = Execution([relay(arguments) for arguments in calls], target.emulated_on)
        else:
            target.execute(lowered.buffer, [])
            yield self._enter("run")
            if self.workload and settings.latency and target.latency_kind():
                sites = profiler.sites(lowered.exported_program())
                torch.save(Workload(self.pte, calls[0], sites, self._layers), self.workload)
            ran = target.execute(lowered.buffer, calls)
            self._update(latency=ran.latency or self.result.latency)

        yield self._enter("compare")
        written = signature.written_inputs(lowered)
        actual = [
            Observed(boundary.decode(flat[len(written) :]), dict(zip(written, flat, strict=False)))
            for flat in ran.outputs
        ]
        accuracy, failure = verdict.judge(
            self.subject,
            actual,
            target.precision,
            settings.tolerance,
            prepared.quantized,
            checked_on="the ExecuTorch runtime" if emulators == [] else ran.checked_on,
            is_emulated=bool(emulators),
        )
        status = "mismatch" if failure else "ok"
        yield replace(self.result, status=status, failure=failure, accuracy=accuracy)

    def _enter(self, stage: Stage) -> Entered:
        print(f"== lowerbench: {stage}")
        self._stage = stage
        return Entered(stage, self.result)

    def _note(self, *notes: str) -> None:
        self._update(notes=(*self.result.notes, *notes))

    def _record(self, findings: Sequence[core_dimorder.Finding]) -> None:
        fields = Finding.__struct_fields__
        stored = (Finding(**{name: getattr(found, name) for name in fields}) for found in findings)
        self._update(findings=(*self.result.findings, *stored))

    def _update(self, **changes: Any) -> None:
        self.result = replace(self.result, **changes)
