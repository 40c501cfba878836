"""What a run is asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass

from lowerbench import targets
from lowerbench.models import sources
from lowerbench.models.sources import Source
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
