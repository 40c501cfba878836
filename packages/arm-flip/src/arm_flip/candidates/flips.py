"""Write a flip of any axes as REVERSE operators that the target accepts.

flip(H, W) of (N, H, W, C)   becomes   a REVERSE of axis 2 of a view (1, N, H * W, C)
"""

import itertools
import math
from collections.abc import Sequence

from arm_flip.target import Target
from arm_flip.tosa.ir import Value


def spell_out_flip(value: Value, target: Target) -> Value:
    x: Value = value.args[0]
    _, axes, merged = value.args
    if not value.is_fixed or (axes and not merged and target.accepts(len(x.shape), axes)):
        for axis in axes:
            x = value.but(op="REVERSE", args=(x,), kwargs={"axis": axis}, node=None)
        return x
    for start, stop in _runs(axes, value.shape):
        parts = (value.shape[:start], value.shape[start:stop], value.shape[stop:])
        x = x.reshape((1, *map(math.prod, parts)))
        x = x.then("REVERSE", x.shape).but(kwargs={"axis": 2})
    return x.reshape(value.shape)


def _runs(axes: Sequence[int], shape: Sequence[int]) -> list[tuple[int, int]]:
    """The spans of `axes` that only axes of size 1 interrupt: [1, 2, 4] -> (1, 3), (4, 5)."""
    real = [axis for axis, size in enumerate(shape) if size > 1]
    runs = [list(run) for flips, run in itertools.groupby(real, axes.__contains__) if flips]
    return [(run[0], run[-1] + 1) for run in runs]
