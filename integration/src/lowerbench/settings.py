"""What a run is told: what to lower, how to judge it, and what to hold it to."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from lowerbench.errors import BadInputError, unknown
from lowerbench.image_files import find_images

MOST_SAMPLES, MOST_THREADS, MOST_JOBS = 1000, 1024, 256
# ExecuTorch's own limit on the rank, and 1 GiB of floats.
MOST_AXES, MOST_ELEMENTS = 16, 2**28

COREML_PRECISIONS = ("fp16", "fp32")
ARM_CPUS = ("cortex-a53", "cortex-a76", "cortex-a710")
IOS_VERSIONS = (15, 16, 17, 18)
_SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?)\s*(?:([kmg])(i?))?(b?)", re.I)
_READERS: dict[str, Callable[[Any], Any]] = {
    "input_shapes": lambda shapes: tuple(map(tuple, shapes)),
    "arm_cpu": lambda name: str(name).lower().replace("_", "-"),
    "mean": tuple,
    "std": tuple,
    "images": lambda folder: find_images(Path(folder)),
    "vela_config": lambda path: Path(path).absolute(),
    "min_coverage": lambda share: share / 100 if share > 1 else share,
    **dict.fromkeys(("max_sram", "max_flash"), lambda size: parse_size(str(size))),
}


@dataclass(frozen=True)
class Tolerance:
    """The user's own limits. Giving any of them replaces all the default ones."""

    atol: float | None = None
    rtol: float | None = None
    min_sqnr: float | None = None

    @property
    def is_given(self) -> bool:
        return self != Tolerance()


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """What a fixed variant must meet besides being ok. Sizes are in bytes."""

    min_coverage: float | None = None
    max_delegates: int | None = None
    min_eager_sqnr: float | None = None
    max_sram: int | None = None
    max_flash: int | None = None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of a run. `images` are the files that were found in `image_folder`."""

    channels_last: bool = False
    int8_io: bool = False
    input_shapes: tuple[tuple[int, ...], ...] = ()
    image_folder: Path | None = None
    images: tuple[Path, ...] = ()
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    bgr: bool = False
    pretrained: bool = True
    samples: int = 3
    #: Set for a program that others calibrated, whose ranges may hold only inputs like the example.
    keeps_distribution: bool = False
    tolerance: Tolerance = field(default_factory=Tolerance)
    thresholds: Thresholds = field(default_factory=Thresholds)

    system_config: str | None = None
    memory_mode: str | None = None
    vela_config: Path | None = None
    coreml_precision: str = "fp16"
    ios: int = 17
    arm_cpu: str = "cortex-a76"

    stock: bool = True
    jobs: int = 1
    timeout: float = 900.0
    threads: int = 1
    latency: bool = True

    def __post_init__(self) -> None:
        for flag, count, most in (
            ("--samples", self.samples, MOST_SAMPLES),
            ("--threads", self.threads, MOST_THREADS),
            ("--jobs", self.jobs, MOST_JOBS),
        ):
            if not 1 <= count <= most:
                raise BadInputError(f"{flag} must be from 1 to {most}.")
        for shape in self.input_shapes:
            if len(shape) > MOST_AXES or math.prod(shape) > MOST_ELEMENTS:
                raise BadInputError(
                    f"--input-shape takes at most {MOST_AXES} axes and {MOST_ELEMENTS:,} elements."
                )
        if self.arm_cpu not in ARM_CPUS:
            raise unknown("Arm CPU", self.arm_cpu, ARM_CPUS, f"Choose from {', '.join(ARM_CPUS)}.")
        if self.coreml_precision not in COREML_PRECISIONS or self.ios not in IOS_VERSIONS:
            raise BadInputError(f"Core ML takes {COREML_PRECISIONS}, and iOS {IOS_VERSIONS}.")

    @classmethod
    def options(cls) -> set[str]:
        names = {one.name for group in (cls, Tolerance, Thresholds) for one in fields(group)}
        return names - {"image_folder", "tolerance", "thresholds", "keeps_distribution"}

    @classmethod
    def named(cls, options: Mapping[str, Any]) -> Self:
        """From the command's options, or the keywords of `lowerbench.run`. None is the default."""

        def given(group: Any) -> dict[str, Any]:
            names = (f.name for f in fields(group) if options.get(f.name) is not None)
            return {name: _READERS.get(name, lambda x: x)(options[name]) for name in names}

        groups = Tolerance(**given(Tolerance)), Thresholds(**given(Thresholds))
        folder = Path(options["images"]) if options.get("images") else None
        return cls(**given(cls), tolerance=groups[0], thresholds=groups[1], image_folder=folder)


def parse_size(text: str) -> int:
    """Bytes, from `2MiB`, `512 KiB`, `2MB` (decimal), `2M` (binary, as for a linker) or `4096`."""
    if not (match := _SIZE.fullmatch(text.strip())):
        raise BadInputError(f"{text!r} is not a size such as 2MiB or 512KiB")
    number, prefix, binary, byte = match.groups()
    base = 1000 if byte and not binary else 1024
    return int(float(number) * base ** " kmg".index((prefix or " ").lower()))
