"""The process that imports the toolchains once, and forks all the work of a run.

scheduler ─┬─ model: load, run eagerly, export ─┬─ trial: one target, stock
           ├─ model ...                         └─ trial: one target, fixed ...
           └─ timing, one at a time, when all the rest has ended
"""

import contextlib
import gc
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from msgspec.structs import replace as updated

from lowerbench.accuracy import verdict
from lowerbench.errors import BadInputError, cause_at_users_line, is_out_of_memory
from lowerbench.execution import timing
from lowerbench.execution.runtime import away_from_forks
from lowerbench.models import loading
from lowerbench.models import subject as subjects
from lowerbench.models.samples import require_readable_images
from lowerbench.models.sources import Source
from lowerbench.report import gates
from lowerbench.report.format import VARIANTS, Failure, Result, Variant
from lowerbench.runs.events import Entered, Event, Planned, Progress, Rejected, Stage
from lowerbench.runs.folder import Folder, file_stem
from lowerbench.runs.jobs import Job
from lowerbench.runs.trial import (
    Trial,
    blank_result,
    has_same_bytes,
    run_trials,
    stop_if_disk_full,
    stopped_at,
)
from lowerbench.runs.workers import Clock, Ended, Task, supervise
from lowerbench.settings import Settings
from lowerbench.targets.base import Target


def schedule(
    jobs: Sequence[Job], settings: Settings, folder: Folder, scratch: Path
) -> Iterator[Event]:
    """A result may come twice: the second time with its latency."""
    torch.set_num_threads(1)
    try:
        require_readable_images(settings)
        entries = dict.fromkeys(entry for job in jobs for entry in job.targets)
        targets = {entry.name: entry.open(settings) for entry in entries}
        for target in targets.values():
            yield from map(Progress, target.set_up())
            target.warm_up()
        # Collections then skip the toolchains' objects, which is faster and keeps pages shared.
        gc.freeze()
        scheduler = _Scheduler(settings, folder, scratch, targets)
        jobs = scheduler.expand(jobs)
    except BadInputError as error:
        yield Rejected(str(error))
        return
    yield Planned(
        tuple(str(job.source) for job in jobs),
        sum(len(job.targets) for job in jobs) * len(_variants(settings)),
    )
    to_time = defaultdict(list)
    for event in scheduler.lower(jobs):
        yield event
        if isinstance(event, Result) and event.accuracy:
            to_time[event.model, event.target].append(event)
    for results in to_time.values():
        yield from scheduler.time(sorted(results, key=lambda r: VARIANTS.index(r.variant)))


@dataclass(frozen=True)
class _Scheduler:
    settings: Settings
    folder: Folder
    scratch: Path
    targets: dict[str, Target]

    def expand(self, jobs: Sequence[Job]) -> list[Job]:
        """One job for each model. A bad source is found now, before hours go into the others."""
        expanded = []
        for job in jobs:
            source = job.source
            if source.path is None:
                found = loading.members(source, self.settings)
            elif source.kind == "pickled" or (len(jobs) == 1 and not source.name):
                found = [source]  # Loading it comes next anyway.
            else:
                found = self._members_in_worker(source)
            expanded += [replace(job, source=member) for member in found]
        return list(dict.fromkeys(expanded))

    def _members_in_worker(self, source: Source) -> list[Source]:
        def work() -> Iterator[list[Source] | Rejected]:
            try:
                yield loading.members(source, self.settings)
            except (Exception, SystemExit) as error:
                yield rejection_of(source, error)

        task = Task(source, work, self.folder.log(file_stem(str(source))))
        events = supervise([task], timeout=self.settings.timeout)
        with contextlib.closing(events):
            _, message = next(events)
        if isinstance(message, Rejected):
            raise BadInputError(message.message)
        # If the script kills its process, it will again, and that is a result.
        return [source] if isinstance(message, Ended) else message

    def lower(self, jobs: Sequence[Job]) -> Iterator[Event]:
        lanes = min(self.settings.jobs, len(jobs))
        logs = {job: self.folder.log(file_stem(str(job.source))) for job in jobs}
        width = self.settings.jobs // lanes
        tasks = (Task(job, partial(self._model, job, width), logs[job]) for job in jobs)
        owed = {job: {(r.target, r.variant): r for r in self._blanks(job)} for job in jobs}
        stages: dict[Job, Stage] = dict.fromkeys(jobs, "model")
        failures: dict[Job, Failure] = {}
        for job, message in supervise(tasks, jobs=lanes, timeout=self.settings.timeout):
            match message:
                case Entered():
                    stages[job] = message.stage
                case Failure():
                    failures[job] = message
                case Ended():
                    stop_if_disk_full(message)
                    failure = failures.pop(job, Failure(stage=stages[job], cause=message.cause))
                    for blank in owed.pop(job).values():
                        self.folder.pte(blank.model, blank.target, blank.variant)  # A stale one.
                        blank = updated(blank, log=self.folder.relative(logs[job]))
                        yield stopped_at(blank, failure)
                case _:
                    if isinstance(message, Result):
                        del owed[job][message.target, message.variant]
                    elif isinstance(message, Rejected):
                        owed[job].clear()
                    yield message

    def _model(self, job: Job, width: int) -> Iterator[Event | Entered | Failure | Clock]:
        """Runs in a worker. A `Failure` is one that all the model's results share."""
        yield Progress(f"exporting {job.source}")
        settings = replace(self.settings, channels_last=job.channels_last)
        try:
            model = loading.load(job.source, settings)
            samples, eager = subjects.run_eagerly(model, settings)
        except (Exception, SystemExit) as error:
            rejection = rejection_of(job.source, error)
            # One bad member does not make a whole suite bad input.
            is_result = job.source.member is not None or is_out_of_memory(error)
            yield Failure(stage="model", cause=rejection.message) if is_result else rejection
            return
        yield Entered("export")
        try:
            subject = subjects.export(model, samples, eager, settings)
            verdict.check_export(subject, settings.tolerance)
        except Exception as error:
            traceback.print_exc()
            yield Failure(stage="export", cause=cause_at_users_line(error))
            return
        yield Entered("lower")
        yield Clock.STOP
        yield from self._trials(job, subject, model.notes, width)

    def _trials(
        self, job: Job, subject: subjects.Subject, notes: Sequence[str], width: int
    ) -> Iterator[Result]:
        stocks: dict[str, Result] = {}
        waiting: dict[str, Result] = {}

        def prepare(blank: Result) -> tuple[Trial, Path]:
            names = blank.target, blank.variant
            pte = self.folder.pte(blank.model, *names)
            log = self.folder.log(file_stem(blank.model), *names)
            result = updated(blank, log=self.folder.relative(log), notes=tuple(notes))
            target, stock = self.targets[blank.target], stocks.get(blank.target)
            return Trial(subject, target, result, pte, self._workload(blank), stock), log

        trials = map(prepare, self._blanks(job))
        for result in run_trials(trials, jobs=width, timeout=self.settings.timeout):
            target = result.target
            if result.variant == "stock":
                stocks[target] = result
                yield result
            elif self.settings.stock:
                waiting[target] = result
            else:
                yield result
            # With several jobs, the fixed variant may end first.
            if target in stocks and target in waiting:
                stock, fixed = stocks[target], waiting.pop(target)
                is_same = has_same_bytes(self.folder.path, stock, fixed)
                noted = (*fixed.notes, *gates.costs_beyond(stock, fixed))
                fixed = updated(fixed, same_as_stock=is_same, notes=noted)
                yield verdict.against_stock(stock, fixed)

    def _blanks(self, job: Job) -> list[Result]:
        return [
            updated(blank_result(job.source, entry.name, variant), channels_last=job.channels_last)
            for entry in job.targets
            for variant in _variants(self.settings)
        ]

    def _workload(self, result: Result) -> Path:
        return self.scratch / f"{file_stem(result.model)}.{result.target}.{result.variant}.pt"

    def time(self, results: Sequence[Result]) -> Iterator[Event]:
        """The variants of one model on one target, stock first. Equal programs share one timing."""
        workloads = [self._workload(result) for result in results if not result.same_as_stock]
        if not workloads or not all(map(Path.exists, workloads)):
            return
        model, target = results[0].model, self.targets[results[0].target]
        yield Progress(f"timing {model} on {target.entry.name}")

        def work() -> list[Result]:
            kind = str(target.latency_kind())
            return away_from_forks(timing.measure, results, workloads, self.settings.threads, kind)

        task = Task(model, work, self.folder.log(file_stem(model), target.entry.name, "timing"))
        for _, message in supervise([task], timeout=self.settings.timeout):
            if not isinstance(message, Ended):
                yield message
            elif message.cause:
                note = f"Timing failed: {message.cause}."
                yield from (updated(r, notes=(*r.notes, note)) for r in results)


def _variants(settings: Settings) -> tuple[Variant, ...]:
    return VARIANTS if settings.stock else ("fixed",)


def rejection_of(source: Source, error: BaseException) -> Rejected:
    traceback.print_exc()
    if isinstance(error, SystemExit):
        cause = f"the script exits ({error.code}) when it is imported"
    else:
        cause = str(error) if isinstance(error, BadInputError) else cause_at_users_line(error)
    return Rejected(f"{source}: {cause}")
