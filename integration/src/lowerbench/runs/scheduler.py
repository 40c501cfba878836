"""The process that imports the toolchains once, and forks all the work of a run.

scheduler ─┬─ model: load, run eagerly, export ─┬─ trial: one target, stock
           ├─ model ...                         └─ trial: one target, fixed ...
           └─ timing, one at a time, when all the rest has ended
"""

import contextlib
import gc
import traceback
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace as updated

from lowerbench.accuracy import verdict
from lowerbench.errors import BadInputError, cause_at_users_line, is_out_of_memory
from lowerbench.execution import timing
from lowerbench.execution.runtime import away_from_forks
from lowerbench.models import loading
from lowerbench.models import subject as subjects
from lowerbench.models.model import Model
from lowerbench.models.samples import require_readable_images
from lowerbench.models.sources import Source
from lowerbench.report import gates
from lowerbench.report.format import VARIANTS, Failure, Result
from lowerbench.runs.events import Entered, Planned, Progress, Rejected, Stage
from lowerbench.runs.examination import blank_result, examine, stop_if_disk_full, stopped_at
from lowerbench.runs.folder import Folder, file_stem
from lowerbench.runs.jobs import Job, reduce_command
from lowerbench.runs.trial import Trial, has_same_bytes
from lowerbench.runs.workers import Clock, Ended, Task, supervise
from lowerbench.settings import Settings
from lowerbench.targets.base import Target


def schedule(
    jobs: Sequence[Job], settings: Settings, folder: Folder, scratch: Path
) -> Iterator[Any]:
    """A result may come twice: the second time with its latency."""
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
    yield Planned([blank for job in jobs for blank in scheduler.blanks(job)])
    to_time = defaultdict(list)
    for job, event in scheduler.lower(jobs):
        if isinstance(event, Result) and job.source.kind != "pickled":
            event = updated(event, reduce_command=reduce_command(event, settings))
        yield event
        if isinstance(event, Result) and event.accuracy:
            to_time[event.model, event.target].append(event)
    for (_, name), results in to_time.items():
        workloads = [scheduler.workload(result) for result in results if not result.same_as_stock]
        yield from time_programs(results, workloads, targets[name], folder)


def prepare(
    source: Source, settings: Settings
) -> Generator[Progress | Entered, None, tuple[Model, subjects.Subject] | Failure]:
    """Load and export a model. Raises BadInputError if it does not work in PyTorch."""
    yield Progress(f"exporting {source}")
    with _blaming(source):
        model = loading.load(source, settings)
        samples, eager = subjects.run_eagerly(model, settings)
    yield Entered("export")
    try:
        subject = subjects.export(model, samples, eager, settings)
        verdict.check_export(subject, settings.tolerance)
    except Exception as error:
        traceback.print_exc()
        return Failure(stage="export", cause=cause_at_users_line(error))
    return model, subject


def only_member(source: Source, settings: Settings) -> Source:
    """The one model that `source` stands for."""
    require_readable_images(settings)
    with _blaming(source):
        members = [source] if source.path and not source.name else loading.members(source, settings)
    if len(members) > 1:
        raise BadInputError(f"give one model: {source} is {len(members)}. Try {members[0]}.")
    return members[0]


def time_programs(
    results: Sequence[Result], workloads: Sequence[Path], target: Target, folder: Folder
) -> Iterator[Progress | Result]:
    """The variants of one model on one target, stock first. Equal programs share one workload."""
    if not workloads or not all(map(Path.exists, workloads)):
        return
    model, settings = results[0].model, target.settings
    yield Progress(f"timing {model} on {target.entry.name}")

    def work() -> list[Result]:
        kind = str(target.latency_kind())
        return away_from_forks(timing.measure, results, workloads, settings.threads, kind)

    task = Task(model, work, folder.log(file_stem(model), target.entry.name, "timing"))
    for _, message in supervise([task], timeout=settings.timeout):
        if not isinstance(message, Ended):
            yield message
        elif message.cause:
            note = f"Timing failed: {message.cause}."
            yield from (updated(r, notes=(*r.notes, note)) for r in results)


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
                with _blaming(source):
                    yield loading.members(source, self.settings)
            except BadInputError as error:
                yield Rejected(str(error))

        task = Task(source, work, self.folder.log(file_stem(str(source))))
        events = supervise([task], timeout=self.settings.timeout)
        with contextlib.closing(events):
            _, message = next(events)
        if isinstance(message, Rejected):
            raise BadInputError(message.message)
        # If the script kills its process, it will again, and that is a result.
        return [source] if isinstance(message, Ended) else message

    def lower(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Any]]:
        lanes = min(self.settings.jobs, len(jobs))
        logs = {job: self.folder.log(file_stem(str(job.source))) for job in jobs}
        width = self.settings.jobs // lanes
        tasks = (Task(job, partial(self._model, job, width), logs[job]) for job in jobs)
        owed = {job: {(r.target, r.variant): r for r in self.blanks(job)} for job in jobs}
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
                        yield job, stopped_at(blank, failure)
                case _:
                    if isinstance(message, Result):
                        del owed[job][message.target, message.variant]
                    elif isinstance(message, Rejected):
                        owed[job].clear()
                    yield job, message

    def _model(self, job: Job, width: int) -> Iterator[Any]:
        """Runs in a worker. A `Failure` is one that all the model's results share."""
        try:
            ready = yield from prepare(
                job.source, replace(self.settings, channels_last=job.channels_last)
            )
        except BadInputError as error:
            # One bad member does not make a whole suite bad input.
            is_result = job.source.member is not None or is_out_of_memory(error)
            yield Failure(stage="model", cause=str(error)) if is_result else Rejected(str(error))
            return
        if isinstance(ready, Failure):
            yield ready
            return
        yield Entered("lower")
        yield Clock.STOP
        yield from self._trials(job, ready[1], ready[0].notes, width)

    def _trials(
        self, job: Job, subject: subjects.Subject, notes: Sequence[str], width: int
    ) -> Iterator[Result | Progress]:
        stocks: dict[str, Result] = {}
        waiting: dict[str, Result] = {}

        def trial_of(blank: Result) -> tuple[Trial, Path]:
            names = blank.target, blank.variant
            pte = self.folder.pte(blank.model, *names)
            log = self.folder.log(file_stem(blank.model), *names)
            result = updated(blank, log=self.folder.relative(log), notes=tuple(notes))
            target, stock = self.targets[blank.target], stocks.get(blank.target)
            return Trial(subject, target, result, pte, self.workload(blank), stock=stock), log

        trials = map(trial_of, self.blanks(job))
        for result in examine(trials, jobs=width, timeout=self.settings.timeout):
            if isinstance(result, Progress) or not self.settings.stock:
                yield result
                continue
            target = result.target
            if result.variant == "stock":
                stocks[target] = result
                yield result
            else:
                waiting[target] = result
            # With several jobs, the fixed variant may end first.
            if target in stocks and target in waiting:
                stock, fixed = stocks[target], waiting.pop(target)
                is_same = has_same_bytes(self.folder.path, stock, fixed)
                noted = (*fixed.notes, *gates.costs_beyond(stock, fixed))
                fixed = updated(fixed, same_as_stock=is_same, notes=noted)
                yield verdict.against_stock(stock, fixed)

    def blanks(self, job: Job) -> list[Result]:
        model, last = str(job.source), job.channels_last
        return [
            updated(blank_result(model, entry.name, variant), channels_last=last)
            for entry in job.targets
            for variant in VARIANTS[0 if self.settings.stock else 1 :]
        ]

    def workload(self, result: Result) -> Path:
        return self.scratch / f"{file_stem(result.model)}.{result.target}.{result.variant}.pt"


@contextlib.contextmanager
def _blaming(source: Source) -> Iterator[None]:
    """Whatever the user's own code raises is bad input."""
    try:
        yield
    except SystemExit as error:
        raise BadInputError(
            f"{source}: the script exits ({error.code}) when it is imported"
        ) from None
    except Exception as error:
        traceback.print_exc()
        cause = str(error) if isinstance(error, BadInputError) else cause_at_users_line(error)
        raise BadInputError(f"{source}: {cause}") from error
