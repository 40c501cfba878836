"""The options of `lowerbench run` that change what is lowered, or how it is judged."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Tolerance:
    """The user's own limits. Giving any of them replaces all the default ones."""

    atol: float | None = None
    rtol: float | None = None
    min_sqnr: float | None = None


@dataclass(frozen=True, kw_only=True)
class Settings:
    channels_last: bool = False
    input_shapes: tuple[tuple[int, ...], ...] = ()
    images: tuple[Path, ...] = ()
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    bgr: bool = False
    pretrained: bool = True
    samples: int = 3
    tolerance: Tolerance = field(default_factory=Tolerance)

    system_config: str | None = None
    memory_mode: str | None = None
    vela_config: Path | None = None
    coreml_precision: str = "fp16"
    ios: int = 17

    jobs: int = 1
    timeout: float = 900.0
    threads: int = 1
    latency: bool = True
