"""A batch norm that follows no convolution, as after a concat, becomes a depthwise convolution.

Arm's quantizer would make four elementwise operators of it, and round after each.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch.fx import Node

from core_dimorder import Context, Rewrite, rule
from core_dimorder.graph import dtype, is_static, rank, shape
from core_dimorder.rewrites import scale_and_shift


@rule("batch-norm", torch.ops.aten.batch_norm.default)
def norm_as_convolution(node: Node, context: Context, *, x: Node) -> Rewrite | None:
    is_image = rank(node) == 4 and is_static(node) and dtype(node) == torch.float32
    if not is_image or context.is_constant(node) or not (found := scale_and_shift(node, context)):
        return None
    scale, shift = (each.float() for each in found)
    call = partial(F.conv2d, x, scale.view(-1, 1, 1, 1), shift, groups=shape(node)[1])
    return Rewrite("rewritten as a depthwise convolution, which rounds only once", {node: call})
