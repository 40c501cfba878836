"""What a run's processes tell those above them. A finished `Result` is an event too."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from lowerbench.report.format import Result

Stage = Literal[
    "model", "export", "quantize", "lower", "write", "inspect", "load", "run", "compare"
]


@dataclass(frozen=True)
class Planned:
    """The sources are good, and lead to these results, which are still blank."""

    results: Sequence[Result]


@dataclass(frozen=True)
class Progress:
    """That of a `task` is shown only if the task takes long. An empty text ends the task."""

    text: str
    task: str = ""


@dataclass(frozen=True)
class Rejected:
    """Bad input that only a worker could find."""

    message: str


@dataclass(frozen=True)
class Entered:
    """A worker starts a stage. A trial adds what it has learned, in case it dies there."""

    stage: Stage
    so_far: Result | None = None
