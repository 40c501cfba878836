"""Rules that give a convolution new weights, which suits only a model whose training has ended.

The core folds the steps on a camera's frame into the first convolution. Here a grouped transposed
convolution becomes a dense one, since Arm's backend takes no groups with per-channel weights.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from arm_flip.rules.boundaries import MAX_UNREAD_BYTES
from arm_flip.target import Target
from core_dimorder import Context, Rewrite, Rule, rule
from core_dimorder.camera import Abilities, carry_turn, fold_front_end
from core_dimorder.graph import DEQUANTIZE, arguments, is_static, operator_of, rank, shape
from core_dimorder.rewrites import Convolution, norm_as_convolution


def _takes(conv: Convolution) -> bool:
    """Arm's backend gives Ethos-U55 a stride above 3 only without padding and dilation."""
    return max(conv.stride) <= 3 or (conv.padding, conv.dilation) == ((0, 0), (1, 1))


def _widen(pixels: Tensor, scale: float) -> Any:
    return DEQUANTIZE(pixels, scale, 0, 0, 255, torch.uint8)


def _mix(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Arm's backend would make a batch of each pixel of a linear layer."""
    return torch.conv2d(x.permute(0, 3, 1, 2), weight[..., None, None], bias).permute(0, 2, 3, 1)


FRONT_END = (
    fold_front_end(Abilities("int8", _widen, _mix, _takes, MAX_UNREAD_BYTES)),
    Rule("carry-turn", None, partial(carry_turn, _takes)),
)


@rule("grouped-deconv", torch.ops.aten.conv_transpose2d.input)
def without_groups(node: Node, context: Context[Target]) -> Rewrite | None:
    given = arguments(node)
    weight, groups = context.stored(given["weight"]), given["groups"]
    if weight is None or groups == 1:
        return None
    # Stock gives the bias one scale for each input channel, and so fails to quantize it.
    stock_fails = given["bias"] is not None and shape(node)[-3] != len(weight)
    is_u55 = context.target and context.target.tosa_spec.is_U55_subset
    is_on_cpu = max(given["dilation"]) > 1 or (is_u55 and set(given["stride"]) not in ({1}, {2}))
    if is_on_cpu and not stock_fails:
        return None
    own = torch.eye(groups).repeat_interleave(len(weight) // groups, 0)
    dense = torch.einsum("ioyx,ig->igoyx", weight.detach(), own).flatten(1, 2).contiguous()
    call = partial(operator_of(node), *(given | {"weight": dense, "groups": 1}).values())
    reason = "its groups are joined in one weight, which Arm's backend takes"
    return Rewrite(reason, {node: call}, is_needed=stock_fails)


@rule("batch-norm", torch.ops.aten.batch_norm.default)
def lone_norm(node: Node, context: Context[Target]) -> Rewrite | None:
    """Arm's quantizer would make four elementwise operators of it, and round after each."""
    is_image = rank(node) == 4 and is_static(node)
    return norm_as_convolution(node, context, is_needed=False) if is_image else None
