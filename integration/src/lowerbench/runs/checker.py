"""`lowerbench check`: each method of a `.pte` that anything made, alone or beside its model."""

import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from msgspec.structs import replace as updated

from lowerbench._upstream import ARM_FLAGS_KEY
from lowerbench.errors import BadInputError, UnverifiableError
from lowerbench.execution import arguments, profiler, runtime
from lowerbench.inspection import delegation, stock_faults
from lowerbench.inspection.pte import XNNPACK, Pte, read_file
from lowerbench.models.model import Call, observe
from lowerbench.models.sources import Source
from lowerbench.report.format import Failure, Result
from lowerbench.runs.events import Entered, Planned
from lowerbench.runs.examination import Examination, blank_result, examine, stopped_at
from lowerbench.runs.folder import Folder, file_stem
from lowerbench.runs.jobs import Check
from lowerbench.runs.scheduler import only_member, prepare, time_programs
from lowerbench.settings import Settings
from lowerbench.targets import BY_NAME
from lowerbench.targets.base import Target
from lowerbench.targets.int8_io import Boundary

_DEFAULT_LIMIT = (
    "It is quantized, so it is held to eager alone: each output's RMS error may be a third of its "
    "standard deviation (9.5 dB). --min-eager-sqnr replaces that."
)


def check(request: Check, settings: Settings, folder: Folder, scratch: Path) -> Iterator[Any]:
    path, methods = request.path, read_file(request.path)
    main = request.method or ("forward" if len(methods) > 1 else next(iter(methods)))
    if main not in methods and (request.method or request.source):
        raise BadInputError(f"{path} has no {main}. Give --method, one of {', '.join(methods)}.")
    checks = {}
    for name in sorted(methods, key=lambda name: name != main):
        pte, title = methods[name], str(path) if name == "forward" else f"{path}:{name}"
        target, obstacle = _target(pte, settings)
        log, workload = folder.log(file_stem(title), "check"), scratch / file_stem(title)
        result = blank_result(title, target.entry.name, "fixed")
        result = updated(result, method=name, log=folder.relative(log))
        one = _FileCheck(None, target, result, path.absolute(), workload, method=pte, why=obstacle)
        checks[name] = one, log, workload
    yield Planned([one.result for one, *_ in checks.values()])
    if request.source and (failure := (yield from checks[main][0].take_model(request.source))):
        yield stopped_at(checks.pop(main)[0].result, failure)
    for one, log, workload in checks.values():
        for event in examine([(one, log)], timeout=settings.timeout):
            yield event
            if isinstance(event, Result):
                yield from time_programs([event], [workload], one.target, folder)


def _target(pte: Pte, settings: Settings) -> tuple[Target, str]:
    """The target that the method was lowered for, and why that cannot work here, if it cannot."""
    name = "portable"
    # XNNPACK is the usual fallback, so another backend names the target.
    for call in sorted(pte.delegate_calls.values(), key=lambda call: call.backend != XNNPACK):
        npu = re.search(rb"ethos-u\d+-\d+", call.compile_specs.get(ARM_FLAGS_KEY, b""))
        name = npu[0].decode() if npu else call.backend.lower().removesuffix("backend")
        if call.compile_specs.get("model_compute_precision") == b"float32":
            settings = replace(settings, coreml_precision="fp32")
    if pte.is_quantized:
        settings = replace(settings, keeps_distribution=True)
        name = f"{name}-int8" if f"{name}-int8" in BY_NAME else name
        if (least := settings.thresholds.min_eager_sqnr) is not None:
            settings = replace(settings, tolerance=replace(settings.tolerance, min_sqnr=least))
    entry = BY_NAME.get(name, BY_NAME["portable"])
    if (obstacle := entry.why_not()) or not entry.add_on:
        entry = BY_NAME["portable"]
    return replace(entry, name=name, quantized=pte.is_quantized).open(settings), obstacle


@dataclass(kw_only=True)
class _FileCheck(Examination):
    method: Pte
    #: Why its target cannot work here.
    why: str

    def take_model(self, source: Source) -> Generator[Any, None, Failure | None]:
        """Raises BadInputError if the method takes other inputs."""
        settings = self.target.settings
        ready = yield from prepare(only_member(source, settings), settings)
        if isinstance(ready, Failure):
            return Failure(stage="compare", cause=f"the model cannot be exported: {ready.cause}")
        model, subject = ready
        if misfit := self._misfit(subject.example):
            raise BadInputError(f"{source} is not the model of {self.result.model}: {misfit}.")
        # The file may have been exported for fewer sizes than the model allows.
        calls = [call for call in subject.compared if not self._misfit(call)]
        resized, eager = (
            subject.resized - len(subject.compared) + len(calls),
            observe(model.module, calls),
        )
        self.subject = replace(subject, compared=calls, eager=eager, resized=resized)
        self._note(*model.notes)
        if self.method.is_quantized and not (subject.is_quantized or settings.tolerance.is_given):
            self._note(_DEFAULT_LIMIT)
        return None

    def _misfit(self, call: Call) -> str:
        return arguments.misfit(call.leaves(), self.method.inputs)

    def _stages(self) -> Iterator[Entered | Result]:
        pte, subject = self.method, self.subject
        yield self._enter("inspect")
        boundary = Boundary(pte.qparams("input"), pte.qparams("output"))
        constants = {name: str(value) for name, value in pte.constants.items()}
        self._update(delegation=delegation.describe_file(pte), constants=constants)
        self._inspect(pte, [f"input {n}" for n in range(len(pte.inputs))], boundary)
        self._record(stock_faults.find(pte))

        yield self._enter("load")
        if refusal := self._apply_load_rules(pte):
            yield refusal
            return
        if self.why:
            raise UnverifiableError(self.why)
        runtime.require_parts(pte, emulated=self.target.emulators(pte) or {})
        calls = [list(map(arguments.made_up, pte.inputs))]
        if subject:
            calls = [boundary.encode(call).leaves() for call in subject.compared]
            outputs = boundary.decode(list(map(arguments.made_up, pte.outputs)))
            given = [*calls[0], *subject.eager[0].outputs]
            if any(
                map(arguments.is_unscaled, given, [*map(arguments.made_up, pte.inputs), *outputs])
            ):
                raise UnverifiableError("it takes or gives int8, and the file has no scales for it")
        # The model need not say how the file's maker laid the inputs out.
        calls = [list(map(arguments.as_declared, call, pte.inputs)) for call in calls]
        ran = yield from self._execute(pte, calls, profiler.file_sites(pte))
        yield from self._judge(pte, ran, boundary, None)
