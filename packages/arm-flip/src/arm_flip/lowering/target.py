"""What a delegate is lowered for, and the limits that it must keep."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec
from executorch.backends.arm.tosa import TosaSpecification

from arm_flip.lowering.vela import Cost

MAX_SRAM_GROWTH = 0.1


@dataclass(frozen=True)
class Target:
    """`vela_flags` is empty unless the target is an Ethos-U."""

    spec: TosaSpecification
    vela_flags: tuple[str, ...] = ()
    max_scratch: float = math.inf
    max_sram_growth: float = MAX_SRAM_GROWTH

    @classmethod
    def of(cls, compile_spec: Any, max_sram_growth: float = MAX_SRAM_GROWTH) -> Self:
        if not isinstance(compile_spec, EthosUCompileSpec):
            return cls(compile_spec.tosa_spec)
        # ExecuTorch 1.5.1 has no limit on the scratch.
        scratch = getattr(compile_spec, "max_scratch_size", None) or math.inf
        flags = tuple(compile_spec.compiler_flags)
        return cls(compile_spec.tosa_spec, flags, scratch, max_sram_growth)

    def accepts(self, rank: int, axes: Sequence[int]) -> bool:
        """Ethos-U55 and U65 reverse only the height and the width of an NHWC tensor."""
        return not self.spec.is_U55_subset or (rank == 4 and set(axes) <= {1, 2})

    def can_move(self, dtype: torch.dtype) -> bool:
        """Whether TOSA has every operator that moves data for `dtype`."""
        if dtype in (torch.float16, torch.float32):
            return bool(self.spec.support_float())
        if dtype in (torch.int8, torch.int32):
            return bool(self.spec.support_integer())
        extension = {torch.int16: "int16", torch.bfloat16: "bf16"}.get(dtype)
        return bool(extension and self.spec.support_extension(extension))

    def allows(self, ours: Cost, stock: Cost) -> bool:
        grows_too_much = ours.sram - stock.sram > self.max_sram_growth * stock.sram
        return ours.scratch <= self.max_scratch and not grows_too_much
