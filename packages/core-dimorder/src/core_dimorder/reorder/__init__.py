"""Carry a flip or a shuffle through a graph, and end it in the weights.

`symmetries` and `orders` say how each operator treats an axis, and `reordering` walks over them.
`selections` finds what a chain of moves does to the channels, and `permutations` removes the chain.
"""

from core_dimorder.reorder.gathers import Gather, runs
from core_dimorder.reorder.orders import MIRROR, Order
from core_dimorder.reorder.permutations import PERMUTING, Folding, find_folding
from core_dimorder.reorder.reordering import MAX_COPIED_ELEMENTS, Reordering, reordered
from core_dimorder.reorder.selections import SHUFFLES, keeps_order, named_axes
from core_dimorder.reorder.symmetries import Axis, is_permute, permuted_axes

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
