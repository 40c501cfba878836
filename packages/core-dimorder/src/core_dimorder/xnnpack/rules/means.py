"""A mean over height and width that drops its axes, which XNNPACK takes only if they stay.

x.mean((2, 3))  ->  x.mean((2, 3), keepdim=True).reshape(n, c)
"""

from functools import partial

import torch
from torch import Tensor
from torch.fx import Node

from core_dimorder.graph import arguments, dtype, rank
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Refusal, Rewrite, Rule
from core_dimorder.xnnpack.rules.support import arrives_in_nhwc, at_run_time, obstacle, reshape


def global_mean(x: Tensor) -> Tensor:
    return reshape(x.mean((2, 3), keepdim=True), x.shape[:2])


@at_run_time
def _check(node: Node, context: Context) -> Rewrite | Refusal | None:
    x, axes, keepdim, _ = arguments(node).values()
    if rank(x) != 4 or keepdim or sorted(axis % 4 for axis in axes or ()) != [2, 3]:
        return None
    if dtype(x) != dtype(node) or not arrives_in_nhwc(x):
        return None
    return obstacle(node, dynamic=True) or Rewrite(
        "rewritten as a mean that keeps its axes, and a reshape", {node: partial(global_mean, x)}
    )


MEAN = Rule("global-mean", {torch.ops.aten.mean.dim}, _check)
