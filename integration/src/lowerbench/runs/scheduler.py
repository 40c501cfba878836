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

import msgspec
import torch

from lowerbench.errors import BadInputError, cause_at_users_line, is_out_of_memory
from lowerbench.execution import timing
from lowerbench.execution.runtime import away_from_forks
from lowerbench.models import subject as subjects
from lowerbench.models.samples import require_readable_images
from lowerbench.models.sources import Source
from lowerbench.report.format import VARIANTS, Failure, Result
from lowerbench.runs.events import Entered, Event, Planned, Progress, Rejected, Stage
from lowerbench.runs.folder import Folder, file_stem
from lowerbench.runs.jobs import Job
from lowerbench.runs.trial import Trial, run_trials, stop_if_disk_full, stopped_at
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
        sum(len(job.targets) for job in jobs) * len(VARIANTS),
    )
    to_time = defaultdict(list)
    for event in scheduler.lower(jobs):
        yield event
        if isinstance(event, Result) and scheduler.can_time(event):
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
                found = subjects.members(source)
            elif len(jobs) == 1 and not source.name:
                found = [source]  # Loading it comes next anyway.
            else:
                found = self._members_in_worker(source)
            expanded += [replace(job, source=member) for member in found]
        return list(dict.fromkeys(expanded))

    def _members_in_worker(self, source: Source) -> list[Source]:
        def work() -> Iterator[list[Source] | Rejected]:
            try:
                yield subjects.members(source)
            except (Exception, SystemExit) as error:
                yield _rejection(source, error)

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
        owed = {job: {(r.target, r.variant): r for r in _blank_results(job)} for job in jobs}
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
                        blank = msgspec.structs.replace(blank, log=self.folder.relative(logs[job]))
                        yield stopped_at(blank, failure.stage, failure.cause)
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
            model = subjects.load(job.source, settings)
            samples, eager = subjects.run_eagerly(model, settings)
        except (Exception, SystemExit) as error:
            rejection = _rejection(job.source, error)
            # One bad member does not make a whole suite bad input.
            is_result = job.source.member is not None or is_out_of_memory(error)
            yield Failure(stage="model", cause=rejection.message) if is_result else rejection
            return
        yield Entered("export")
        try:
            program = subjects.export(model, samples[0], settings)
        except Exception as error:
            traceback.print_exc()
            yield Failure(stage="export", cause=cause_at_users_line(error))
            return
        yield Entered("lower")
        yield Clock.STOP
        yield from self._trials(job, subjects.Subject(program, samples, eager), model.notes, width)

    def _trials(
        self, job: Job, subject: subjects.Subject, notes: Sequence[str], width: int
    ) -> Iterator[Result]:
        def prepare(blank: Result) -> tuple[Trial, Path]:
            names = blank.target, blank.variant
            pte = self.folder.pte(blank.model, *names)
            log = self.folder.log(file_stem(blank.model), *names)
            result = msgspec.structs.replace(
                blank, log=self.folder.relative(log), notes=tuple(notes)
            )
            target = self.targets[blank.target]
            return Trial(subject, target, result, pte, self._arguments(blank)), log

        trials = map(prepare, _blank_results(job))
        return run_trials(trials, jobs=width, timeout=self.settings.timeout)

    def can_time(self, result: Result) -> bool:
        return result.accuracy is not None and self._arguments(result).exists()

    def _arguments(self, result: Result) -> Path:
        return self.scratch / f"{file_stem(result.model)}.{result.target}.{result.variant}.pt"

    def time(self, results: Sequence[Result]) -> Iterator[Event]:
        model, target = results[0].model, self.targets[results[0].target]
        yield Progress(f"timing {model} on {target.entry.name}")
        programs = [(self.folder.path / str(r.pte), self._arguments(r)) for r in results]

        def work() -> Iterator[Result]:
            kind = target.latency_kind()
            latencies = away_from_forks(timing.measure, programs, self.settings.threads, kind)
            for result, latency in zip(results, latencies, strict=True):
                yield msgspec.structs.replace(result, latency=latency)

        task = Task(model, work, self.folder.log(file_stem(model), target.entry.name, "timing"))
        for _, message in supervise([task], timeout=self.settings.timeout):
            if not isinstance(message, Ended):
                yield message
            elif message.cause:
                note = f"Timing failed: {message.cause}."
                yield from (msgspec.structs.replace(r, notes=(*r.notes, note)) for r in results)


def _blank_results(job: Job) -> list[Result]:
    return [
        Result(
            model=str(job.source),
            target=entry.name,
            variant=variant,
            status="lower_failed",
            pte=None,
            channels_last=job.channels_last,
        )
        for entry in job.targets
        for variant in VARIANTS
    ]


def _rejection(source: Source, error: BaseException) -> Rejected:
    traceback.print_exc()
    if isinstance(error, SystemExit):
        cause = f"the script exits ({error.code}) when it is imported"
    else:
        cause = str(error) if isinstance(error, BadInputError) else cause_at_users_line(error)
    return Rejected(f"{source}: {cause}")
