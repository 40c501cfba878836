"""What a run's processes tell those above them. A finished `Result` is an event too."""

from dataclasses import dataclass
from typing import Literal

from lowerbench.report.format import Result

Stage = Literal[
    "model", "export", "quantize", "lower", "write", "inspect", "load", "run", "compare"
]


@dataclass(frozen=True)
class Planned:
    """The sources are good. They hold these models, and lead to this many results."""

    models: tuple[str, ...]
    results: int


@dataclass(frozen=True)
class Progress:
    text: str


@dataclass(frozen=True)
class Rejected:
    """Bad input that only a worker could find."""

    message: str


@dataclass(frozen=True)
class Entered:
    """A worker starts a stage. A trial adds what it has learned, in case it dies there."""

    stage: Stage
    so_far: Result | None = None


# What the scheduler tells the recorder.
Event = Planned | Progress | Rejected | Result
