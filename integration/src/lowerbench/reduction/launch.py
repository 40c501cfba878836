"""The caller's side of a reduction, which keeps the smallest case saved. It imports no torch."""

import contextlib
import os
from pathlib import Path

from lowerbench.errors import BadInputError
from lowerbench.reduction.outcome import FIRST_LINE, Outcome, Request
from lowerbench.runs.folder import Folder, write_atomically
from lowerbench.runs.session import Session


def run(session: Session, request: Request, output: Path, timeout: float | None) -> Outcome | None:
    """The last outcome, if the search got as far as one."""
    case, last = output / "case.py", None
    _refuse_to_replace(case, request)

    def take(event: object) -> None:
        nonlocal last
        if isinstance(event, Outcome):
            _save(case, event.case)
            last = event

    with Folder.open(output) as folder:
        work, arguments = "lowerbench.reduction.reducer:reduce", (request, folder.log("case"))
        session.run(work, arguments, folder.log("reduce"), take, timeout)
    return last


def _save(case: Path, text: str) -> None:
    """Without a new case an old one goes, so that it is not taken for this model's."""
    if text:
        write_atomically(case, text.encode())
    else:
        case.unlink(missing_ok=True)


def _refuse_to_replace(case: Path, request: Request) -> None:
    if not os.path.lexists(case):
        return
    start = b""
    with contextlib.suppress(OSError), case.open("rb") as file:
        start = file.read(len(FIRST_LINE))
    if start != FIRST_LINE.encode():
        raise BadInputError(f"{case} exists, and lowerbench did not write it. Change -o.")
    if request.source.path and case.samefile(request.source.path):
        raise BadInputError(f"the new case would replace {case}, which is the model. Change -o.")
