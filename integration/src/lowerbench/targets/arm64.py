"""XNNPACK's Arm kernels: under QEMU, or natively on an aarch64 machine."""

from collections.abc import Iterable, Sequence
from typing import Any

from lowerbench.execution.arm64 import build, emulation
from lowerbench.execution.arm64.host import IS_NATIVE
from lowerbench.inspection.pte import Pte
from lowerbench.report.format import Latency
from lowerbench.targets.base import Execution
from lowerbench.targets.xnnpack import Xnnpack

_NOT_COUNTED = "This QEMU cannot count instructions. That takes one up to version 8, with plugins."


class Arm64(Xnnpack):
    def set_up(self) -> Iterable[str]:
        return () if IS_NATIVE else build.steps()

    def latency_kind(self) -> str | None:
        return "measured" if IS_NATIVE else None

    def execute(self, pte: Pte, calls: Sequence[Sequence[Any]]) -> Execution:
        if IS_NATIVE:
            return super().execute(pte, calls)
        cpu = self.settings.arm_cpu
        outputs, count = emulation.run(pte.buffer, calls, cpu)
        where = f"the aarch64 ExecuTorch runtime, on an emulated {cpu}"
        if count is None:
            return Execution(outputs, where, notes=[_NOT_COUNTED])
        latency = Latency(kind="counted", ms=0.0, instructions=count, cpu=cpu)
        return Execution(outputs, where, latency if self.settings.latency else None)
