"""Carry a flip or a shuffle through a graph, and end it in the weights.

`operator_axes`     which axes of each operator go together
`order_transfer`    the order that they take when one of them is reordered
`propagation`       the walk that spreads an order over the graph
`channel_tracing`   what a chain of views, slices and concats does to the channels
`shuffle_folding`   the rule that removes such a chain, and leaves the slices of `gathers`
"""

from core_dimorder.reorder.channel_tracing import SHUFFLES, keeps_order, named_axes
from core_dimorder.reorder.gathers import Gather, runs
from core_dimorder.reorder.operator_axes import Axis, is_permute, permuted_axes
from core_dimorder.reorder.order_transfer import MIRROR, Order
from core_dimorder.reorder.propagation import MAX_COPIED_ELEMENTS, Reordering, reordered
from core_dimorder.reorder.shuffle_folding import PERMUTING, Folding, find_folding

__all__ = [
    "MAX_COPIED_ELEMENTS",
    "MIRROR",
    "PERMUTING",
    "SHUFFLES",
    "Axis",
    "Folding",
    "Gather",
    "Order",
    "Reordering",
    "find_folding",
    "is_permute",
    "keeps_order",
    "named_axes",
    "permuted_axes",
    "reordered",
    "runs",
]
