"""Keep the report of a run, or of a check, saved as its results come."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from lowerbench.report import gates, markdown, page, storage
from lowerbench.report.format import Report, Result
from lowerbench.runs.events import Planned
from lowerbench.runs.folder import Folder
from lowerbench.runs.jobs import Check, Job
from lowerbench.runs.session import Session
from lowerbench.settings import Settings

# Saving after every result would take time quadratic in the size of a suite.
_SAVE_INTERVAL_SECONDS = 2.0


def record(
    session: Session,
    request: list[Job] | Check,
    settings: Settings,
    output: Path,
    typed: Sequence[str],
) -> Report:
    """`typed` are the command's arguments. Ctrl-C only ends the work early."""
    work = "checker:check" if isinstance(request, Check) else "scheduler:schedule"
    with Folder.open(output) as folder:
        recorder = _Recorder(session, folder, storage.new_report(typed), settings)
        arguments = request, settings, folder
        session.run(f"lowerbench.runs.{work}", arguments, folder.log("run"), recorder.take)
        try:
            recorder.finish()
        except KeyboardInterrupt:
            recorder.finish()  # The work is done, and only its report is left to save.
    return recorder.report


class _Recorder:
    def __init__(
        self, session: Session, folder: Folder, report: Report, settings: Settings
    ) -> None:
        self._session, self._folder, self.report = session, folder, report
        self._thresholds = settings.thresholds
        self._planned: Sequence[tuple[str, ...]] = ()
        self._results: dict[tuple[str, ...], Result] = {}
        self._saved = 0.0

    def take(self, event: Any) -> None:
        if isinstance(event, Planned):
            self._planned = [result.key for result in event.results]
        elif isinstance(event, Result):
            is_new = event.key not in self._results
            self._results[event.key] = storage.with_relative_files(event)
            if time.monotonic() - self._saved > _SAVE_INTERVAL_SECONDS:
                self._save(complete=False)
            if is_new:
                count = f"[{len(self._results)}/{len(self._planned)}]"
                self._session.say(f"{count} {event.title}: {event.status}")

    def _save(self, complete: bool) -> None:
        # In the order asked for, whichever worker ends first.
        results = tuple(self._results[key] for key in self._planned if key in self._results)
        report = replace(self.report, complete=complete, results=results)
        self.report = replace(report, misses=tuple(gates.misses([report], self._thresholds)))
        self._folder.write_report("report.json", storage.encode(self.report))
        self._saved = time.monotonic()

    def finish(self) -> None:
        session = self._session
        # A run that did nothing leaves the last one's report alone.
        has_earlier = (self._folder.path / "report.json").exists()
        if not self._results and (session.rejections or (has_earlier and not self._planned)):
            return
        try:
            self._save(complete=not (session.stopped or session.rejections))
            for name, renderer in (("report.md", markdown), ("report.html", page)):
                (self._folder.path / name).unlink(missing_ok=True)
                self._folder.write_report(name, renderer.render([self.report]).encode())
        except OSError as error:
            session.stopped = session.stopped or f"cannot write the report: {error.strerror}"
