"""What a reduction is asked, and what it has found so far. It imports no torch."""

from dataclasses import dataclass

from lowerbench.models.sources import Source
from lowerbench.report.format import Result, Variant
from lowerbench.settings import Settings
from lowerbench.targets import Entry

# How every case starts, to tell it from a user's file of the same name.
FIRST_LINE = "# Written by `lowerbench reduce`."


@dataclass(frozen=True)
class Request:
    source: Source
    target: Entry
    variant: Variant
    settings: Settings


@dataclass(frozen=True)
class Outcome:
    """Each outcome replaces the one before, so the latest stands whenever the work is stopped.

    `verdict` is the whole model's status and cause, and `summary` what the reduction makes of it.
    `culprit` and `neighbours` are places in the user's model. `case` is the text of `case.py`.
    `is_answer` is false if the fault could not be found, or is still being looked for.
    """

    verdict: str
    summary: str
    culprit: str = ""
    neighbours: tuple[str, ...] = ()
    case: str = ""
    is_answer: bool = True


def verdict_of(result: Result) -> str:
    if result.failure is None:
        return result.status
    # What `run` calls --timeout has another name here.
    cause = result.failure.cause.replace("--timeout", "--lowering-timeout")
    return f"{result.status} at {result.failure.stage}: {cause}"
