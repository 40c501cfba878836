"""A 3-D convolution, which XNNPACK lacks, and the batch norm after it.

batch_norm(conv3d(x))  ->  one conv2d of a batch of frames, between two permutes
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from core_dimorder.graph import arguments, dtype, name_of, rank, shape
from core_dimorder.movement import volumes
from core_dimorder.rewrites.batch_norms import scale_and_shift
from core_dimorder.rewrites.convolutions import even_padding, may_be_replaced
from core_dimorder.rules.checks import require, rule
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Rewrite
from core_dimorder.xnnpack.rules.forecasts import can_slice, require_finite, require_support


def along_time(x: Tensor, kernel: Tensor, bias: Tensor, *settings: Any) -> Tensor:
    """`F.conv3d` of a kernel along time alone. `settings` are its arguments from the stride on."""
    _, channels, depth, height, width = x.shape
    image = x.contiguous().reshape(-1, channels, depth, height * width)
    stride, padding, dilation, groups = settings
    result = F.conv2d(image, kernel, bias, stride[:2], padding[:2], dilation[:2], groups)
    return result.reshape(-1, *result.shape[1:3], height, width)


@rule("conv3d", torch.ops.aten.conv3d)
def conv3d(node: Node, context: Context) -> Rewrite:
    x, weight, bias, stride, _, dilation, groups = arguments(node).values()
    padding: Any = even_padding(node)
    is_plain = padding and all(may_be_replaced(each, context) for each in (weight, bias) if each)
    require(is_plain and rank(x) == 5, "it needs a batch, constant weights and even padding")
    require_support(node, dynamic=True)
    require(all(can_slice(x, axis) for axis in range(1, 5)), "XNNPACK needs static sizes here")
    if shape(weight)[1] == 1 < groups or dtype(x) == torch.float16:
        require_finite(x, context)
    kernel: Any = context.constant(weight)
    offset: Any = context.constant(bias) if bias else torch.zeros(len(kernel))
    result, *others = node.users
    if (
        name_of(result) == "batch_norm"
        and not others
        and (norm := scale_and_shift(result, context))
    ):
        kernel, offset = kernel * norm[0].view(-1, 1, 1, 1, 1), offset * norm[0] + norm[1]
    else:
        result = node
    kernel, offset = (each.detach().to(dtype(x)) for each in (kernel, offset))
    settings: Any = [*((list(each) * 3)[:3] for each in (stride, padding, dilation)), groups]
    if volumes.lies_along_time(shape(weight)[2:], *settings[:2]):
        replacement = partial(along_time, x, kernel[..., 0], offset, *settings)
    else:
        stacked = volumes.stacked_kernel(kernel)
        replacement = partial(volumes.conv3d_in_2d, x, stacked, offset, *settings)
    return Rewrite("rewritten as a 2-D convolution", {result: replacement}, origin=node)
