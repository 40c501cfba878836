"""The process that imports the toolchains once, and forks all the work of a run.

session ─┬─ model: load, run eagerly, export ─┬─ trial: one target, stock
         ├─ model ...                         └─ trial: one target, fixed ...
         └─ timing, one at a time, when all the rest has ended
"""

import contextlib
import errno
import gc
import re
import tempfile
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import msgspec
import torch

from lowerbench.checks import timing
from lowerbench.checks.runtime import away_from_forks
from lowerbench.errors import BadInputError, cause_at_users_line, native_complaint
from lowerbench.folder import Folder, file_stem
from lowerbench.models import subject as subjects
from lowerbench.models.samples import require_readable_images
from lowerbench.plan import Job, Planned, Progress, Rejected
from lowerbench.report.format import VARIANTS, Failure, Result
from lowerbench.settings import Settings
from lowerbench.sources import Source
from lowerbench.targets.base import Target
from lowerbench.trial import Trial, stopped_at
from lowerbench.workers import Clock, Ended, Task, supervise

Event = Planned | Progress | Rejected | Result


def run(jobs: Sequence[Job], settings: Settings, folder: Folder, scratch: Path) -> Iterator[Event]:
    """A result may come twice: the second time with its latency."""
    tempfile.tempdir = str(scratch)
    torch.set_num_threads(1)
    try:
        require_readable_images(settings)
        entries = dict.fromkeys(entry for job in jobs for entry in job.targets)
        targets = {entry.name: entry.open(settings) for entry in entries}
        # Collections then skip the toolchains' objects, which is faster and keeps pages shared.
        gc.freeze()
        session = _Session(settings, folder, scratch, targets)
        jobs = session.expand(jobs)
    except BadInputError as error:
        yield Rejected(str(error))
        return
    yield Planned(
        tuple(str(job.source) for job in jobs),
        sum(len(job.targets) for job in jobs) * len(VARIANTS),
    )
    to_time = defaultdict(list)
    for event in session.lower(jobs):
        yield event
        if isinstance(event, Result) and session.can_time(event):
            to_time[event.model, event.target].append(event)
    for results in to_time.values():
        yield from session.time(sorted(results, key=lambda r: VARIANTS.index(r.variant)))


@dataclass(frozen=True)
class _Session:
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
        stages: dict[Job, Failure] = {}
        for job, message in supervise(tasks, jobs=lanes, timeout=self.settings.timeout):
            match message:
                case Failure():
                    stages[job] = message
                case Ended():
                    _stop_if_disk_full(message)
                    failure = stages.pop(job, Failure(stage="model", cause=""))
                    for blank in owed.pop(job).values():
                        self.folder.pte(blank.model, blank.target, blank.variant)  # A stale one.
                        blank = msgspec.structs.replace(blank, log=self.folder.relative(logs[job]))
                        yield stopped_at(blank, failure.stage, failure.cause or message.cause)
                case _:
                    if isinstance(message, Result):
                        del owed[job][message.target, message.variant]
                    elif isinstance(message, Rejected):
                        owed[job].clear()
                    yield message

    def _model(self, job: Job, width: int) -> Iterator[Event | Failure | Clock]:
        """Runs in a worker. A `Failure` is what its results get, should it end without them."""
        yield Progress(f"exporting {job.source}")
        settings = replace(self.settings, channels_last=job.channels_last)
        try:
            model = subjects.load(job.source, settings)
            samples, eager = subjects.run_eagerly(model, settings)
        except (Exception, SystemExit) as error:
            rejection = _rejection(job.source, error)
            # One bad member does not make a whole suite bad input.
            is_result = job.source.member is not None or rejection.message.endswith("out of memory")
            yield Failure(stage="model", cause=rejection.message) if is_result else rejection
            return
        yield Failure(stage="export", cause="")
        try:
            program = subjects.export(model, samples[0], settings)
        except Exception as error:
            traceback.print_exc()
            yield Failure(stage="export", cause=cause_at_users_line(error))
            return
        yield Failure(stage="lower", cause="")
        yield Clock.STOP
        yield from self._trials(job, subjects.Subject(program, samples, eager), model.notes, width)

    def _trials(
        self, job: Job, subject: subjects.Subject, notes: Sequence[str], width: int
    ) -> Iterator[Result]:
        latest: dict[Path, Result] = {}

        def start(blank: Result) -> Task[Path, Result]:
            names = blank.target, blank.variant
            pte = self.folder.pte(blank.model, *names)
            log = self.folder.log(file_stem(blank.model), *names)
            result = msgspec.structs.replace(
                blank, log=self.folder.relative(log), notes=tuple(notes)
            )
            latest[log] = result
            trial = Trial(subject, self.targets[blank.target], result, pte)
            return Task(log, partial(trial.run, self._arguments(blank)), log)

        tasks = map(start, _blank_results(job))
        for log, message in supervise(tasks, jobs=width, timeout=self.settings.timeout):
            if isinstance(message, Ended):
                yield _conclude(latest.pop(log), message, log)
                _stop_if_disk_full(message)
            else:
                latest[log] = message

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
    return Rejected(cause if cause.startswith(str(source.path)) else f"{source}: {cause}")


def _conclude(result: Result, ended: Ended, log: Path) -> Result:
    """The result of a trial, given the last one that it yielded and how its process ended."""
    if not ended.cause or result.accuracy:
        return result
    stage = result.failure.stage if result.failure else "lower"
    cause = ended.cause
    # Vela prints its error and returns, so what is raised is only that its output is missing.
    is_native = stage in ("load", "run") or ended.crashed or "_vela.npz" in cause
    if is_native and (complaint := native_complaint(log)):
        code = re.search(r"0x[0-9a-f]+", cause)
        outcome = cause if ended.crashed else code and f"error {code[0]}"
        cause = f"{complaint} ({outcome})" if outcome else complaint
    return stopped_at(result, stage, cause)


def _stop_if_disk_full(ended: Ended) -> None:
    if ended.disk_full:
        raise OSError(errno.ENOSPC, "the disk is full")
