"""Repeat a dynamic tensor a fixed number of times, where the model asks for no more than that.

mask.expand(batch, length, 768)  ->  mask.repeat(1, 1, 768)

coremltools works out the repetitions at run time if any size is dynamic. The result's shape then
depends on data, which is reported to crash Core ML on the GPU and the Neural Engine.
"""

from functools import partial

import torch
from torch.fx import Node

from core_dimorder import Context, Rewrite, rule
from core_dimorder.graph import is_static, rank, shape

aten = torch.ops.aten

_REASON = "rewritten with fixed repetitions: Core ML can crash on those that it gets at run time"


@rule("fix-repetitions", aten.expand, aten.expand_copy, aten.expand_as, aten.broadcast_to)
def fix_repetitions(node: Node, context: Context, *, x: Node) -> Rewrite | None:
    if is_static(node):
        return None
    sizes = (1,) * (rank(node) - rank(x)) + shape(x)
    repeats = [
        new if isinstance(old, int) and old == 1 else 1
        for old, new in zip(sizes, shape(node), strict=True)
    ]
    if not all(isinstance(count, int) for count in repeats):
        return None
    is_idle = repeats == [1] * rank(x)
    return Rewrite(_REASON, {node: x if is_idle else partial(aten.repeat.default, x, repeats)})
