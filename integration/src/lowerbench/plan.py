"""What a run is asked to do, and what it tells the command line while it works."""

from collections.abc import Sequence
from dataclasses import dataclass

from lowerbench import sources, targets
from lowerbench.sources import Source
from lowerbench.targets import Entry

# One whole model for each family of faults: the model, whether in channels_last, and its target.
_SHOWCASE = (
    ("timm:resnet18.a1_in1k", True, "xnnpack"),
    ("zoo:video_r3d", False, "coreml"),
    ("zoo:pose_flip", False, "ethos-u55"),
)


@dataclass(frozen=True)
class Job:
    source: Source
    targets: tuple[Entry, ...]
    channels_last: bool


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


def make_jobs(
    models: Sequence[str], target_options: Sequence[str], channels_last: bool
) -> tuple[list[Job], list[Entry]]:
    """The jobs, and the default targets that were left out because they are not installed."""
    chosen = targets.select(target_options)
    if models:
        usual = chosen or targets.DEFAULTS
        wanted = [Job(sources.parse(model), usual, channels_last) for model in models]
    else:
        wanted = [
            Job(sources.parse(model), chosen or (targets.BY_NAME[name],), last or channels_last)
            for model, last, name in _SHOWCASE
        ]
    jobs = [
        Job(job.source, installed, job.channels_last)
        for job in wanted
        if (installed := tuple(entry for entry in job.targets if entry.installed))
    ]
    missing = [entry for job in wanted for entry in job.targets if not entry.installed]
    return jobs, list(dict.fromkeys(missing))
