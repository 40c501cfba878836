"""What a run is asked to do."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lowerbench import targets
from lowerbench.models import sources
from lowerbench.models.sources import Source
from lowerbench.report.format import Result
from lowerbench.settings import Settings
from lowerbench.targets import Entry

# One target for each of lowerkit's packages.
_DEFAULTS = ("xnnpack", "coreml", "ethos-u55")
# Each model, whether it is in channels_last, and its targets.
_SHOWCASE = (
    ("timm:resnet18.a1_in1k", True, ("xnnpack",)),
    ("zoo:unet_panorama", False, _DEFAULTS),
    ("zoo:camera", False, ("xnnpack", "ethos-u55")),
)
# The settings that change a program or its verdict.
_LOWERING = """channels_last int8_io bgr pretrained image_folder mean std samples system_config
    memory_mode vela_config coreml_precision ios arm_cpu timeout"""


@dataclass(frozen=True)
class Job:
    source: Source
    targets: tuple[Entry, ...]
    channels_last: bool


@dataclass(frozen=True)
class Check:
    """A `.pte`, and the model that its `method` is compared with, if there is one."""

    path: Path
    source: Source | None
    method: str | None


def make_jobs(
    models: Sequence[str | Source], target_options: Sequence[str], settings: Settings
) -> tuple[list[Job], list[str]]:
    """The jobs, and a line for each default target that is left out because it is not installed."""
    chosen = targets.select(target_options, settings)
    jobs = []
    skipped: dict[Entry, str] = {}
    for model, last, names in [(model, False, _DEFAULTS) for model in models] or _SHOWCASE:
        usual = [] if chosen else [targets.BY_NAME[name] for name in names]
        skipped |= {entry: reason for entry in usual if (reason := entry.why_not())}
        source = sources.parse(model) if isinstance(model, str) else model
        if entries := chosen or tuple(entry for entry in usual if entry not in skipped):
            jobs.append(Job(source, entries, last or settings.channels_last))
    return jobs, [f"skipping a default target: {reason}" for reason in skipped.values()]


def reduce_command(result: Result, settings: Settings) -> str | None:
    """The command that finds the operator at fault, if the model got far enough to have one."""
    if result.failure is None or result.status == "unverified" or result.failure.stage == "model":
        return None
    model = f"./{result.model}" if result.model.startswith("-") else result.model
    flags = lowering_flags(
        replace(settings, channels_last=result.channels_last), "--lowering-timeout"
    )
    return shlex.join(
        ["lowerbench", "reduce", model, "-t", result.target, "--variant", result.variant, *flags]
    )


def lowering_flags(settings: Settings, timeout: str) -> list[str]:
    """The flags that give these settings again. `timeout` is the name of the flag for that."""
    usual, words = Settings(), []
    given = {name: getattr(settings, name) for name in _LOWERING.split()} | vars(settings.tolerance)
    changed = [(name, x) for name, x in given.items() if x != getattr(usual, name, None)]
    flags = {"pretrained": "--no-pretrained", "image_folder": "--images", "timeout": timeout}
    for name, value in (*(("input_shape", shape) for shape in settings.input_shapes), *changed):
        flag = flags.get(name, f"--{name.replace('_', '-')}")
        text = ",".join(map(str, value)) if isinstance(value, tuple) else value
        words.append(flag if isinstance(value, bool) else f"{flag}={text}")
    return words
