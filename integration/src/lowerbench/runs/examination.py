"""What is done to any program, in a worker of its own: inspect, load, run, compare."""

import contextlib
import errno
import tempfile
import traceback
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

import core_dimorder
from lowerbench import errors
from lowerbench.accuracy import verdict
from lowerbench.execution import runtime
from lowerbench.execution.profiler import Site
from lowerbench.execution.relay import Relay
from lowerbench.execution.timing import Workload
from lowerbench.inspection import signature
from lowerbench.inspection.pte import Pte
from lowerbench.models.model import Observed
from lowerbench.models.subject import Subject
from lowerbench.report.format import Failure, Finding, Result, Status, Variant
from lowerbench.runs.events import Entered, Progress, Stage
from lowerbench.runs.workers import Ended, Task, supervise
from lowerbench.targets.base import Execution, Target
from lowerbench.targets.int8_io import Boundary

_STATUS_IF_STOPPED: dict[str, Status] = {
    "inspect": "unverified",
    "load": "load_failed",
    "run": "run_failed",
    "compare": "unverified",
}


def blank_result(model: str, target: str, variant: Variant) -> Result:
    return Result(model=model, target=target, variant=variant, status="lower_failed", pte=None)


def stopped_at(result: Result, failure: Failure) -> Result:
    status = _STATUS_IF_STOPPED.get(failure.stage, "lower_failed")
    return replace(result, status=status, failure=failure)


def stop_if_disk_full(ended: Ended) -> None:
    if ended.disk_full:
        raise OSError(errno.ENOSPC, "the disk is full")


def examine(
    work: Iterable[tuple["Examination", Path]], *, jobs: int = 1, timeout: float | None = None
) -> Iterator[Result | Progress]:
    """Run each in a worker with that log, and yield its result however the worker ends."""
    latest: dict[Path, Entered | Result] = {}

    def start(examination: Examination, log: Path) -> Task[Path, Entered | Result]:
        latest[log] = Entered("lower", examination.result)
        return Task(log, examination.run, log)

    for log, message in supervise((start(*pair) for pair in work), jobs=jobs, timeout=timeout):
        if isinstance(message, Ended):
            last = latest.pop(log)
            yield Progress("", task=log.name)
            yield last if isinstance(last, Result) else _cut_short(last, message, log)
            stop_if_disk_full(message)
            continue
        latest[log] = message
        if isinstance(message, Entered) and message.so_far:
            yield Progress(f"{message.so_far.title}: at stage {message.stage}", task=log.name)


def _cut_short(last: Entered, ended: Ended, log: Path) -> Result:
    assert last.so_far is not None
    cause = ended.cause
    if ended.native is not None and (complaint := errors.native_complaint(log)):
        cause = f"{complaint} ({ended.native})" if ended.native else complaint
    return stopped_at(last.so_far, Failure(stage=last.stage, cause=cause))


@dataclass
class Examination:
    """A subclass has the `_stages`. `result` holds what is known so far."""

    subject: Subject | None
    target: Target
    result: Result
    pte: Path
    #: Where to save what timing needs, if the program can be timed here.
    workload: Path | None = None
    _stage: Stage = "lower"

    def run(self) -> Iterator[Entered | Result]:
        # Toolchains write into the working directory, and their files are as large as the model.
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            try:
                yield from self._stages()
            except errors.UnverifiableError as error:
                origin = "" if self.subject else "no model"
                failure = Failure(stage="compare", cause=str(error), origin=origin)
                yield stopped_at(self.result, failure)
            except Exception as error:
                if isinstance(error, errors.NativeError) or errors.is_disk_full(error):
                    raise
                traceback.print_exc()
                cause, origin = errors.root_cause(error), errors.origin(error)
                yield stopped_at(
                    self.result, Failure(stage=self._stage, cause=cause, origin=origin)
                )

    def _stages(self) -> Iterator[Entered | Result]:
        raise NotImplementedError

    def _inspect(self, pte: Pte, input_names: Sequence[str], boundary: Boundary) -> None:
        cost, estimate = self.target.cost(pte)
        memory, warnings = self.target.memory(pte)
        self._update(
            signature=signature.describe(pte, input_names, boundary.inputs, boundary.outputs),
            cost=replace(cost, lowering_seconds=self.result.cost.lowering_seconds),
            memory=memory,
            latency=estimate,
        )
        self._note(*warnings)
        if subject := self.subject:
            self._note(*runtime.layout_notes("input", pte.inputs, subject.example.leaves()))
            self._note(*runtime.layout_notes("output", pte.outputs, subject.eager[0].outputs))

    def _apply_load_rules(self, pte: Pte) -> Result | None:
        """The result, if the device would refuse the program."""
        self._record(breaches := self.target.check_load_rules(pte))
        if not (found := next((one for one in breaches if one.kind == "violation"), None)):
            return None
        cause = f"{found.operator}: {found.reason}"
        return stopped_at(self.result, Failure(stage="load", cause=cause, origin=found.rule))

    def _execute(
        self, pte: Pte, inputs: Sequence[Sequence[Any]], sites: Mapping[int, Site]
    ) -> Generator[Entered, None, Execution]:
        """Load the program, and call it on each of the `inputs` in turn."""
        target, calls = self.target, [runtime.bind(pte.inputs, leaves) for leaves in inputs]
        if (emulators := target.emulators(pte)) is not None:
            relay = Relay(pte, emulators)
            yield self._enter("run")
            outputs = [relay(arguments) for arguments in calls]
            return Execution(outputs, target.emulated_on) if emulators else Execution(outputs)
        target.execute(pte, [])
        yield self._enter("run")
        ran = target.execute(pte, calls)
        self._update(latency=ran.latency or self.result.latency)
        self._note(*ran.notes)
        if self.workload and target.settings.latency and target.latency_kind():
            torch.save(Workload(self.pte, pte.plan.name, calls[0], sites), self.workload)
        return ran

    def _judge(
        self, pte: Pte, ran: Execution, boundary: Boundary, quantized: verdict.Quantized | None
    ) -> Iterator[Entered | Result]:
        yield self._enter("compare")
        if self.subject is None:
            raise errors.UnverifiableError("it runs, on made-up inputs. Give its MODEL to compare")
        written = pte.written_inputs
        actual = [
            Observed(boundary.decode(flat[len(written) :]), dict(zip(written, flat, strict=False)))
            for flat in ran.outputs
        ]
        accuracy, failure = verdict.judge(
            self.subject,
            actual,
            self.target.precision,
            self.target.settings.tolerance,
            quantized,
            checked_on=ran.checked_on,
            is_emulated=ran.checked_on == self.target.emulated_on,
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
