"""Keep a tensor that is overwritten in place alive until the last read of the result.

The memory planner of ExecuTorch 1.5 frees it at the write. A contiguous program can get away with
that, but a layout copy of the result may be planned over the bytes that it reads.
"""

from torch.fx import GraphModule, Node

from core_dimorder._upstream import overwritten_operand
from core_dimorder.graph import graph_modules
from core_dimorder.versions import installed


def extend_in_place_lifetimes(root: GraphModule) -> None:
    """Call this just before memory planning, which only ever widens a lifetime."""
    if installed().release >= (1, 6):
        return
    for module in graph_modules(root):
        owners: dict[Node, Node] = {}
        for position, node in enumerate(module.graph.nodes):
            for result in owners.keys() & node.all_input_nodes:
                owners[result].meta["spec"].lifetime = [position, position]
            if (operand := overwritten_operand(node)) is not None:
                owners[node] = owners.get(operand, operand)
