"""VGF. It runs on the runtime where Vulkan has the ML extensions, else on the reference model."""

from collections.abc import Mapping
from typing import ClassVar

from executorch.backends.arm.quantizer import VgfQuantizer
from executorch.backends.arm.vgf import VgfCompileSpec, VgfPartitioner
from executorch.runtime import Runtime

import arm_flip
from lowerbench.execution.relay import Emulator
from lowerbench.inspection.pte import Pte
from lowerbench.targets.tosa import Tosa
from lowerbench.targets.vulkan import ml_driver


class Vgf(Tosa):
    emulated_on = "the TOSA reference model, since no Vulkan driver here has the ML extensions"
    quantizers: ClassVar = (VgfQuantizer, arm_flip.VgfQuantizer)
    partitioners: ClassVar = (VgfPartitioner, arm_flip.VgfPartitioner)

    def compile_spec(self) -> VgfCompileSpec:
        return VgfCompileSpec(self.profile)

    def emulators(self, pte: Pte) -> Mapping[int, Emulator] | None:
        return None if self.latency_kind() else super().emulators(pte)

    def latency_kind(self) -> str | None:
        if "VgfBackend" not in Runtime.get().backend_registry.registered_backend_names:
            return None
        return {"hardware": "measured", "software": "emulated", None: None}[ml_driver()]
