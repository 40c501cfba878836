"""What removing a flip saves, by Vela's estimate for the flip alone."""

import functools
import math

import torch
from torch.fx import Node

from arm_flip.dtypes import element_type
from arm_flip.lowering.cost import Judge
from arm_flip.lowering.layers import NARROW
from arm_flip.lowering.target import Target
from arm_flip.lowering.values import INPUT, Value
from core_dimorder.graph import is_static, shape


def flip_cycles(flip: Node, axes: list[int], target: object) -> int | None:
    """The cycles that `flip` takes for `axes`. None unless an Ethos-U would have run it."""
    if not (isinstance(target, Target) and target.vela_flags and is_static(flip)):
        return None
    if element_type(flip) not in NARROW or 0 in shape(flip):
        return None
    return _measure(shape(flip), tuple(axes), element_type(flip), target)


@functools.lru_cache(maxsize=256)
def _measure(
    sizes: tuple[int, ...], axes: tuple[int, ...], dtype: torch.dtype, target: Target
) -> int | None:
    with Judge(target) as judge:
        cycles = judge.measure([Value(INPUT, (), sizes, dtype).flip(axes)]).cycles
    return round(cycles) if math.isfinite(cycles) else None
