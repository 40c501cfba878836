"""The hardware that a model is lowered for: what it can move, and the limits that it must keep."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec
from executorch.backends.arm.tosa import TosaSpecification
from torch.fx import Node

from core_dimorder.graph import DEQUANTIZE, dtype, operand, operator_of

MAX_SRAM_GROWTH = 0.1
# Vela's limits for a 2-D convolution. It unrolls one with a longer stride.
MAX_KERNEL_HEIGHT, MAX_TAPS, MAX_STRIDE = 64, 4096, 3
MAX_LENGTH = 65536  # Of any axis on an Ethos-U55.

# Without the INT profile, Arm's backend moves an integer by casting it to a float and back.
_EXACT_AS_FLOAT = {torch.int16: 2**11, torch.int32: 2**24}
_EXTENSIONS = {
    torch.bfloat16: {"bf16"},
    torch.float8_e4m3fn: {"fp8e4m3", "mxfp"},
    torch.float8_e5m2: {"fp8e5m2", "mxfp"},
}
# A quantized value has a float type in the graph, so floats are not judged by profile here.
_CORE = {torch.bool, torch.int8, torch.int16, torch.int32, torch.float16, torch.float32}


@dataclass(frozen=True)
class Target:
    """The `Context.target` of every rule. `vela_flags` is empty unless it is an Ethos-U."""

    tosa_spec: TosaSpecification
    vela_flags: tuple[str, ...] = ()
    max_scratch: float = math.inf
    max_sram_growth: float = MAX_SRAM_GROWTH
    max_flash_growth: float = math.inf  # In bytes, for one delegate.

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
        return not self.tosa_spec.is_U55_subset or (rank == 4 and set(axes) <= {1, 2})

    def can_move(self, dtype: torch.dtype) -> bool:
        """Whether TOSA has every operator that moves data for `dtype`."""
        if dtype in (torch.float16, torch.float32):
            return bool(self.tosa_spec.support_float())
        if dtype in (torch.int8, torch.int32):
            return bool(self.tosa_spec.support_integer())
        extension = {torch.int16: "int16", torch.bfloat16: "bf16"}.get(dtype)
        return bool(extension and self.tosa_spec.support_extension(extension))

    def would_round(self, dtype: torch.dtype) -> bool:
        return dtype in _EXACT_AS_FLOAT and not self.tosa_spec.support_integer()

    def why_no_flip(self, dtype: torch.dtype) -> str | None:
        """What keeps this target from reversing elements of `dtype`, or None if nothing does."""
        # Vela compiles it all the same, but its SUPPORTED_OPS.md excludes it.
        if dtype == torch.int32 and self.tosa_spec.is_U55_subset:
            return "Ethos-U55 and U65 reverse only int8 and int16"
        return self.why_not_exact(dtype)

    def why_not_exact(self, dtype: torch.dtype) -> str | None:
        """What keeps this target from moving elements of `dtype` exactly, if anything does."""
        spec, name = self.tosa_spec, str(dtype).removeprefix("torch.")
        if self.would_round(dtype):
            return f"{spec} moves {name} as floats, which rounds beyond {_EXACT_AS_FLOAT[dtype]:,}"
        if dtype == torch.bool and spec.is_U55_subset:
            return "Ethos-U55 and U65 have no bool type"
        if dtype in _CORE or any(map(spec.support_extension, _EXTENSIONS.get(dtype, ()))):
            return None
        return f"{spec} has no {name} type"


def element_type(node: Node) -> torch.dtype:
    """The type in which a delegate would hold what `node` moves: integers, if it is quantized."""
    source = operand(node)
    is_quantized = operator_of(source) is DEQUANTIZE and dtype(operand(source)) != torch.uint8
    return dtype(operand(source) if is_quantized else node)
