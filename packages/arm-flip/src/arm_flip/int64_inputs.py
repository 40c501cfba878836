"""Keep an int64 input wide if the model flips it.

Arm's quantizer casts every int64 input to int32, which silently wraps large values. Left wide,
the flip runs on the CPU and is exact. Indices stay narrowed: they fit, and TOSA needs them so.
"""

import torch
from executorch.exir.pass_base import ExportPass
from torch.fx import GraphModule, Node

from arm_flip.rules.spellings import SPELLINGS
from core_dimorder.graph import dtype, is_tensor, operand

aten = torch.ops.aten

OPERATORS = {operator for rule in SPELLINGS for operator in rule.operators or ()}
_LOOKUPS = {
    aten.embedding.default,
    aten.gather.default,
    aten.index.Tensor,
    aten.index_select.default,
}


def flipped_int64_inputs(model: GraphModule) -> set[str]:
    """The names of the int64 inputs that reach a flip, and are never used as an index."""
    names = set()
    for source in filter(_is_int64, model.graph.find_nodes(op="placeholder")):
        derived, flipped, indexes = {source}, False, False
        for node in model.graph.nodes:
            if derived.isdisjoint(node.all_input_nodes):
                continue
            flipped |= node.target in OPERATORS and operand(node) in derived
            indexes |= node.target in _LOOKUPS and not derived.isdisjoint(node.all_input_nodes[1:])
            if _is_int64(node):
                derived.add(node)
        if flipped and not indexes:
            names.add(source.name)
    return names


def widen(model: GraphModule, names: set[str]) -> GraphModule:
    """Remove the casts that Arm's quantizer put on the inputs called `names`."""
    if not names:
        return model
    for source in model.graph.find_nodes(op="placeholder"):
        for user in list(source.users) if source.name in names else []:
            if user.kwargs == {"dtype": torch.int32}:
                user.replace_all_uses_with(source)
                model.graph.erase_node(user)
    retraced: GraphModule = ExportPass()(model).graph_module
    return retraced


def _is_int64(node: Node) -> bool:
    return is_tensor(node) and dtype(node) == torch.int64
