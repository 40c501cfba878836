"""How a command ends."""

import sys

from lowerbench.errors import printable
from lowerbench.runs.session import Session

OK, FAILED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130


def complain(message: str) -> None:
    print(f"lowerbench: {printable(message)}", file=sys.stderr)


def exit_status(session: Session, is_good: bool) -> int:
    """Say why the session ended early, if it did."""
    for rejection in dict.fromkeys(session.rejections):
        complain(f"error: {rejection}")
    if session.stopped:
        complain(f"stopped: {session.stopped}")
    if session.interrupted:
        return INTERRUPTED
    return BAD_INPUT if session.rejections else OK if is_good and not session.stopped else FAILED
