"""A reduction from its start: judge the whole model, and decide what there is to look for."""

import gc
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lowerbench.reduction.case import Author
from lowerbench.reduction.oracle import Oracle
from lowerbench.reduction.outcome import Outcome, Request, verdict_of
from lowerbench.reduction.pieces import Cut, Cutter
from lowerbench.reduction.shrinker import Shrinker
from lowerbench.report.format import Failure
from lowerbench.report.units import plural
from lowerbench.runs.events import Progress
from lowerbench.runs.scheduler import only_member, prepare


def reduce(request: Request, log: Path, scratch: Path) -> Iterator[Any]:
    """`log` gets the toolchain's output for the smallest case that has failed."""
    oracle = Oracle(request, scratch)
    gc.freeze()
    ready = yield from prepare(only_member(request.source, request.settings), request.settings)
    if isinstance(ready, Failure):
        summary = "torch.export cannot trace the model, so there is no graph to cut."
        yield Outcome(f"lower_failed at export: {ready.cause}", summary)
        return
    _, subject = ready
    cutter = Cutter(subject.program)
    author = Author(cutter, request, oracle.case_settings)
    count = plural(len(cutter.operators), "operator")

    def uncut(verdict: str, advice: str = "") -> Outcome:
        case = author.write(Cut(cutter.operators, subject.example), verdict)
        summary = f"Nothing has been cut yet, so the case is the whole model of {count}.{advice}"
        return Outcome(verdict, summary, case=case, is_answer=False)

    yield uncut("not judged yet", " If it hangs, --lowering-timeout lets the search go on.")
    yield Progress(f"lowering all {count}")
    whole = yield from oracle.model(subject)
    shutil.copyfile(oracle.log, log)
    verdict = verdict_of(whole)
    if whole.failure is None:
        yield Outcome(verdict, "The model has no fault here, so there is nothing to reduce.")
    elif whole.status == "unverified":
        summary = "This machine cannot check the model, so it cannot look for a fault."
        yield Outcome(verdict, summary, is_answer=False)
    elif whole.failure.origin == "export":
        summary = (
            "The exported program already differs from eager, before any lowering. A case is cut "
            "from that program, so none can show the difference."
        )
        yield Outcome(verdict, summary)
    else:
        yield uncut(verdict)
        yield Progress(verdict)
        yield from Shrinker(subject, whole, oracle, author, log).run()
