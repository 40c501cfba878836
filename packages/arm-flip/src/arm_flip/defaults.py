"""Export drops a last argument that equals its default, and Arm's backend then misses it.

hardtanh(x, 0)  ->  hardtanh(x, 0, 1)
slice(x, 1, 3)  ->  slice(x, 1, 3, sys.maxsize, 1)
"""

import itertools
import sys
from collections.abc import Iterable

from torch.fx import Node

from arm_flip._upstream import positional_parameters
from core_dimorder.graph import operator_of

_SLICE_BOUNDS = {"start": 0, "end": sys.maxsize}  # Their default is None.


def spell_out_defaults(nodes: Iterable[Node]) -> bool:
    """Append each default that is a number, and return whether there was one."""
    changed = False
    for node in filter(operator_of, nodes):
        dropped = positional_parameters(operator_of(node))[len(node.args) :]
        defaults = (
            None if each.name in node.kwargs else _SLICE_BOUNDS.get(each.name, each.default_value)
            for each in dropped
        )
        if numbers := list(itertools.takewhile(lambda v: isinstance(v, int | float), defaults)):
            changed, node.args = True, (*node.args, *numbers)
    return changed
