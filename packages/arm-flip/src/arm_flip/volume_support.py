"""Which 3-D convolutions an Ethos-U55 or U65 may take, since our pass makes 2-D ones of them."""

from collections.abc import Mapping

import torch
from torch import nn
from torch.fx import Node
from torch.fx.passes.operator_support import OperatorSupportBase

from core_dimorder import Context
from core_dimorder.graph import arguments, is_static, operator_of, rank, shape

aten = torch.ops.aten

_CONVOLUTIONS = {aten.convolution.default, aten.conv3d.default, aten.conv3d.padding}
# Vela's limits for a 2-D convolution.
_MAX_HEIGHT, _MAX_TAPS, _MAX_STRIDE, _MAX_CHANNELS = 64, 4096, 3, 65536


def is_volume_convolution(node: Node) -> bool:
    return operator_of(node) in _CONVOLUTIONS and rank(node) == 5


class VolumeSupport(OperatorSupportBase):
    """The verdict of `stock`, or of `unrestricted` for a 3-D convolution that has a 2-D form."""

    def __init__(
        self, stock: OperatorSupportBase, unrestricted: OperatorSupportBase, context: Context
    ) -> None:
        self._stock = stock
        self._unrestricted = unrestricted
        self._context = context

    def is_node_supported(self, submodules: Mapping[str, nn.Module], node: Node) -> bool:
        has_form = is_volume_convolution(node) and self._has_a_2d_form(node)
        return (self._unrestricted if has_form else self._stock).is_node_supported(submodules, node)

    def _has_a_2d_form(self, node: Node) -> bool:
        given = arguments(node)
        parameters = node.all_input_nodes[1:]
        if (
            given["transposed"]
            or not is_static(node)
            or not all(map(self._context.is_constant, parameters))
        ):
            return False
        _, channels, taps, height, width = shape(given["weight"])
        return bool(
            height <= _MAX_HEIGHT
            and height * width <= _MAX_TAPS
            and max(given["stride"][-2:]) <= _MAX_STRIDE
            and channels * taps <= _MAX_CHANNELS
        )
