"""What a rule saves, for the rules that run before Arm's backend has made a graph for Vela."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from arm_flip.lowering.cost import Judge
from arm_flip.lowering.layers import NARROW
from arm_flip.lowering.target import Target
from arm_flip.lowering.values import INPUT, Value


def cycles_of(
    move: Callable[[Value], Value], shape: Sequence[int], dtype: torch.dtype, compile_spec: Any
) -> int | None:
    """Vela's estimate for `move` alone. None unless the target is an Ethos-U that can run it."""
    target = Target.of(compile_spec)
    if not target.vela_flags or dtype not in NARROW or 0 in shape:
        return None
    x = Value(INPUT, (), tuple(shape), dtype)
    if (moved := move(x)) is x:
        return 0
    with Judge(target) as judge:
        cycles = judge.measure([moved]).cycles
    return None if math.isinf(cycles) else round(cycles)
