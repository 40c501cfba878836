"""The catalogue of targets. It imports no toolchain until a target is opened."""

import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from lowerbench.errors import BadInputError, unknown
from lowerbench.settings import Settings
from lowerbench.targets import toolchains
from lowerbench.targets.toolchains import Obstacle

if TYPE_CHECKING:
    from lowerbench.targets.base import Target

_USUAL = Settings()


@dataclass(frozen=True)
class Entry:
    """A target's name, its class as `module.Class` in this package, and the add-on it needs.

    `macs` are an NPU's sizes, the default one first. Each is a target too, as in `ethos-u55-256`.
    """

    name: str
    implementation: str
    summary: str
    add_on: str = ""
    toolchain: Callable[[Settings], Obstacle | None] | None = None
    quantized: bool = False
    macs: tuple[int, ...] = ()

    def obstacle(self, settings: Settings = _USUAL) -> Obstacle | None:
        """What keeps this target from working here."""
        missing = toolchains.add_on(self.add_on) if self.add_on else None
        return missing or (self.toolchain(settings) if self.toolchain else None)

    def why_not(self, settings: Settings = _USUAL) -> str:
        obstacle = self.obstacle(settings)
        return f"{self.name}: {obstacle.brief}. {obstacle.advice}" if obstacle else ""

    def open(self, settings: Settings) -> "Target":
        module, _, name = self.implementation.partition(".")
        target: Target = getattr(importlib.import_module(f"{__name__}.{module}"), name)(
            self, settings
        )
        return target


def _ethos(name: str, *macs: int) -> Entry:
    summary = f"int8, compiled by Vela; MACs: {', '.join(map(str, macs))}"
    return Entry(
        name, "ethos_u.EthosU", summary, "arm-flip", toolchains.vela, quantized=True, macs=macs
    )


_TOSA, _VGF = ("arm-flip", toolchains.tosa), ("arm-flip", toolchains.vgf)
_ARM64 = ("", toolchains.arm64)

CATALOGUE = (
    Entry("portable", "base.Target", "fp32 on the CPU kernels, with no delegate"),
    Entry("xnnpack", "xnnpack.Xnnpack", "fp32 on XNNPACK"),
    Entry("xnnpack-int8", "xnnpack.Xnnpack", "int8 on XNNPACK", quantized=True),
    Entry("xnnpack-arm64", "arm64.Arm64", "fp32 on XNNPACK's Arm kernels", *_ARM64),
    Entry("xnnpack-arm64-int8", "arm64.Arm64", "int8 on them", *_ARM64, quantized=True),
    Entry("coreml", "coreml.CoreML", "fp16 on Core ML", "coreml-padfix", toolchains.coremltools),
    Entry("tosa-fp", "tosa.Tosa", "TOSA 1.0, floating-point profile", *_TOSA),
    Entry("tosa-int", "tosa.Tosa", "TOSA 1.0, integer profile", *_TOSA, quantized=True),
    _ethos("ethos-u55", 128, 32, 64, 256),
    _ethos("ethos-u65", 256, 512),
    _ethos("ethos-u85", 256, 128, 512, 1024, 2048),
    Entry("vgf", "vgf.Vgf", "fp32 on Vulkan's ML extensions", *_VGF),
    Entry("vgf-int8", "vgf.Vgf", "int8 on Vulkan's ML extensions", *_VGF, quantized=True),
)

BY_NAME = {entry.name: entry for entry in CATALOGUE} | {
    f"{entry.name}-{macs}": replace(entry, name=f"{entry.name}-{macs}", macs=(macs,))
    for entry in CATALOGUE
    for macs in entry.macs
}


def select(options: Iterable[str], settings: Settings = _USUAL) -> tuple[Entry, ...]:
    """The targets that `--target` options name, each once. Raises unless all are installed."""
    chosen = []
    for typed in (part.strip() for option in options for part in option.split(",")):
        name = typed.lower().replace("_", "-")
        if name == "all":
            chosen += [entry for entry in CATALOGUE if not entry.obstacle(settings)]
        elif name in BY_NAME:
            chosen.append(BY_NAME[name])
        else:
            raise unknown("target", typed, BY_NAME, "`lowerbench targets` lists them.")
    for entry in chosen:
        if reason := entry.why_not(settings):
            raise BadInputError(reason)
    return tuple(dict.fromkeys(chosen))
