"""What we delegate beyond stock, and what we keep on the CPU because it would be wrong."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from executorch.backends.arm.tosa import TosaSpecification
from executorch.exir.backend.utils import WhyNoPartitionReporter
from torch import nn
from torch.fx import Node
from torch.fx.passes.operator_support import OperatorSupportBase

from arm_flip.candidates.conv3d import takes_too_many_slices
from arm_flip.target import (
    MAX_KERNEL_HEIGHT,
    MAX_LENGTH,
    MAX_STRIDE,
    MAX_TAPS,
    Target,
    element_type,
)
from core_dimorder import Context
from core_dimorder.graph import (
    arguments,
    dtype,
    has_fractional_scale,
    is_convolution,
    is_flip,
    is_static,
    is_tensor,
    operator_of,
    rank,
    shape,
)

aten = torch.ops.aten

_MOVES = {aten.permute_copy.default, aten.view_copy.default, aten.slice_copy.Tensor}


class Rejections(WhyNoPartitionReporter):  # type: ignore[misc]
    """Keeps the first reason for each rejection, which stock gives only to its log."""

    def __init__(self, log: WhyNoPartitionReporter, reasons: dict[Node, str]) -> None:
        super().__init__()
        self._log = log
        self._reasons = reasons

    def report_reject(self, node: Node, reason: str) -> None:
        self._reasons.setdefault(node, reason)
        self._log.report_reject(node, reason)


def is_conv3d(node: Node) -> bool:
    return is_convolution(node) and rank(node) == 5


@dataclass
class Support(OperatorSupportBase):
    """Stock's verdict on every node, less what would be wrong, plus what our passes make legal.

    `unrestricted` is stock's check for the same target without the limits of Ethos-U55. Like
    `stock`, it includes the user's `additional_checks`.
    """

    target: Target
    context: Context
    stock: OperatorSupportBase
    unrestricted: OperatorSupportBase
    rejections: Rejections

    def is_node_supported(self, submodules: Mapping[str, nn.Module], node: Node) -> bool:
        if fault := why_wrong(node, self.target):
            self.rejections.report_reject(node, fault)
            return False
        is_ours = is_flip(node) or (is_conv3d(node) and self._can_run_in_2d(node))
        return (self.unrestricted if is_ours else self.stock).is_node_supported(submodules, node)

    def _can_run_in_2d(self, node: Node) -> bool:
        given = arguments(node)
        is_stored = all(map(self.context.is_constant, node.all_input_nodes[1:]))
        if given["transposed"] or not is_static(node) or not is_stored:
            return False
        _, channels, taps, height, width = shape(given["weight"])
        if takes_too_many_slices(shape(node)[:3:2], (taps, height, width)):
            return False
        return bool(
            height <= MAX_KERNEL_HEIGHT
            and height * width <= MAX_TAPS
            and max(given["stride"][-2:]) <= MAX_STRIDE
            and channels * taps <= MAX_LENGTH
        )


def why_wrong(node: Node, target: Target) -> str | None:
    """Why Arm's backend would give a wrong result for `node`, if it would."""
    if is_flip(node):
        return target.why_no_flip(element_type(node))
    # The transpose of a `rot90`, or the slice of a reversed index, must be exact as well.
    is_move = operator_of(node) in _MOVES and is_tensor(node)
    if is_move and target.would_round(dtype(node)):
        beside_a_flip = any(map(is_flip, (*node.all_input_nodes, *node.users)))
        return "it would round the integers of a flip" if beside_a_flip else None
    if has_fractional_scale(node):
        return "its scale_factor gives no whole size, so Arm's backend would sample other points"
    return None


def why_on_cpu(flip: Node, spec: TosaSpecification, reason: str | None) -> str:
    """Tell the user why `flip` was not delegated, given the `reason` that a check recorded."""
    if reason and "not marked as quantized" in reason:
        reason = f"it is not quantized, and {spec} has only integers"
    return f"stays on the CPU: {reason or 'Arm gave up the partition that held it'}"
