"""One lowering, from the exported program to its result: quantize, lower, inspect, run, compare."""

import contextlib
import errno
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from executorch.exir import ExecutorchProgramManager
from executorch.exir.schema import ExecutionPlan
from msgspec.structs import replace
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import core_dimorder
from lowerbench.checks import accuracy, delegation
from lowerbench.errors import UnverifiableError, native_complaint
from lowerbench.execution import runtime
from lowerbench.execution.relay import Relay
from lowerbench.models.model import call_each, evaluate, restoring_buffers
from lowerbench.models.subject import Subject, export_like
from lowerbench.report.format import Accuracy, Failure, Finding, Result, Status
from lowerbench.runs.events import Entered, Stage
from lowerbench.runs.folder import write_atomically
from lowerbench.runs.workers import Ended, Task, supervise
from lowerbench.targets.base import Target

_STATUS_IF_STOPPED: dict[str, Status] = {
    "inspect": "unverified",
    "load": "load_failed",
    "run": "run_failed",
    "compare": "unverified",
}


def stopped_at(result: Result, stage: str, cause: str) -> Result:
    status = _STATUS_IF_STOPPED.get(stage, "lower_failed")
    return replace(result, status=status, failure=Failure(stage=stage, cause=cause))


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
    return stopped_at(last.so_far, last.stage, cause)


def stop_if_disk_full(ended: Ended) -> None:
    if ended.disk_full:
        raise OSError(errno.ENOSPC, "the disk is full")


class Trial:
    """If the program can be timed here, the arguments to do so with go in `arguments_file`."""

    def __init__(
        self,
        subject: Subject,
        target: Target,
        result: Result,
        pte: Path,
        arguments_file: Path | None = None,
    ) -> None:
        self._subject = subject
        self._target = target
        self._result = result
        self._pte = pte
        self._fixed = result.variant == "fixed"
        self._arguments_file = arguments_file
        self._quantized: accuracy.Outputs | None = None

    @property
    def result(self) -> Result:
        """What is known so far."""
        return self._result

    def run(self) -> Iterator[Entered | Result]:
        # Toolchains write into the working directory, and their files are as large as the model.
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            try:
                yield from self._stages()
            except UnverifiableError as error:
                yield stopped_at(self._result, "compare", str(error))

    def _stages(self) -> Iterator[Entered | Result]:
        target, program = self._target, self._subject.program
        findings: list[core_dimorder.Finding] = []
        if target.entry.quantized and not self._subject.is_quantized:
            yield self._stage("quantize")
            program, findings = self._quantize()
            self._record(findings)

        yield self._stage("lower")
        lowered, later = target.lower(program, self._fixed)
        pte = lowered.buffer
        self._record(later)

        yield self._stage("write")
        write_atomically(self._pte, pte)
        self._update(pte=self._pte.name)

        yield self._stage("inspect")
        self._inspect(lowered, [*findings, *later])

        yield self._stage("load")
        breaches = target.check_load_rules(pte)
        self._record(breaches)
        if violation := next((found for found in breaches if found.kind == "violation"), None):
            yield stopped_at(self._result, "load", f"{violation.operator}: {violation.reason}")
            return
        plan = lowered.executorch_program.execution_plan[0]
        calls = [runtime.bind(plan, call.leaves()) for call in self._subject.compared]
        threads = target.settings.threads
        if (emulators := target.emulators(lowered)) is not None:
            relay = Relay(lowered, emulators)
            yield self._stage("run")
            outputs = [relay(arguments) for arguments in calls]
        else:
            runtime.away_from_forks(runtime.try_loading, pte, threads)
            yield self._stage("run")
            if self._arguments_file and target.settings.latency and target.latency_kind():
                torch.save(calls[0], self._arguments_file)
            outputs = runtime.away_from_forks(runtime.execute, pte, threads, calls)

        yield self._stage("compare")
        # Inputs that the model changes in place come first among the program's outputs.
        specs = lowered.exported_program().graph_signature.output_specs
        skip = len(plan.outputs) - sum(spec.kind == OutputKind.USER_OUTPUT for spec in specs)
        self._note_layouts(plan, skip)
        checked_on = target.emulated_on if emulators else "the ExecuTorch runtime"
        yield self._judge([flat[skip:] for flat in outputs], checked_on)

    def _quantize(self) -> tuple[ExportedProgram, list[core_dimorder.Finding]]:
        subject = self._subject
        quantizer = self._target.quantizer(self._fixed)
        # The guards are a submodule, which Arm's passes cannot trace.
        module = subject.program.module(check_guards=False)
        # Taken before there are observers, whose buffers must keep what they see.
        with restoring_buffers(module):
            observed = prepare_pt2e(module, quantizer)
            call_each(observed, subject.samples)
        quantized = convert_pt2e(observed)
        self._quantized = evaluate(quantized, subject.compared)
        program = export_like(subject.program, quantized, subject.samples[0])
        return program, list(getattr(quantizer, "findings", ()))

    def _inspect(
        self, lowered: ExecutorchProgramManager, findings: Sequence[core_dimorder.Finding]
    ) -> None:
        has_backend = type(self._target).partitioner is not Target.partitioner
        cost, estimate = self._target.cost(lowered)
        arenas = lowered.executorch_program.execution_plan[0].non_const_buffer_sizes
        self._update(
            delegation=delegation.describe(lowered.exported_program(), findings, has_backend),
            cost=replace(cost, pte_bytes=len(lowered.buffer), planned_bytes=sum(arenas)),
            latency=estimate,
        )

    def _note_layouts(self, plan: ExecutionPlan, skip: int) -> None:
        inputs = [plan.values[index].val for index in plan.inputs]
        outputs = [plan.values[index].val for index in plan.outputs[skip:]]
        self._update(
            notes=(
                *self._result.notes,
                *runtime.layout_notes("input", inputs, self._subject.samples[0].leaves()),
                *runtime.layout_notes("output", outputs, self._subject.eager[0]),
            )
        )

    def _judge(self, outputs: accuracy.Outputs, checked_on: str) -> Result:
        eager, tolerance = self._subject.eager, self._target.settings.tolerance
        precision = "int8" if self._subject.is_quantized else self._target.precision
        if self._quantized is None:
            verdict = accuracy.compare(outputs, eager, precision, tolerance)
            fault, against_quantized = verdict.fault, None
        else:
            # Eager counts too: a quantizer that broke the model would break both sides alike.
            near = accuracy.compare(outputs, self._quantized, precision, tolerance, eager)
            verdict = accuracy.compare(outputs, eager, "quantized")
            against_quantized = near.difference
            fault = near.fault and f"against the quantized module, {near.fault}"
            if verdict.fault and not fault:
                fault = f"quantization loses the result: against eager, {verdict.fault}"
        return replace(
            self._result,
            status="mismatch" if fault else "ok",
            failure=Failure(stage="compare", cause=fault) if fault else None,
            accuracy=Accuracy(
                checked_on=checked_on,
                samples=len(outputs),
                eager=verdict.difference,
                quantized=against_quantized,
            ),
        )

    def _stage(self, stage: Stage) -> Entered:
        print(f"== lowerbench: {stage}")
        return Entered(stage, self._result)

    def _record(self, findings: Sequence[core_dimorder.Finding]) -> None:
        fields = Finding.__struct_fields__
        stored = (Finding(**{name: getattr(found, name) for name in fields}) for found in findings)
        self._update(findings=(*self._result.findings, *stored))

    def _update(self, **changes: Any) -> None:
        self._result = replace(self._result, **changes)
