"""Keep an int64 input wide if the model flips it.

Arm's quantizer casts every int64 input to int32, which silently wraps large values. Left wide,
the flip runs on the CPU and is exact. Indices stay narrowed: they fit, and TOSA needs them so.
"""

import torch
from executorch.exir.pass_base import ExportPass
from torch.fx import GraphModule, Node

from core_dimorder import Finding
from core_dimorder.graph import dtype, is_flip, is_tensor, packet_of, reachable

aten = torch.ops.aten

_LOOKUPS = {aten.embedding, aten.gather, aten.index, aten.index_select}


def flipped_int64_inputs(model: GraphModule) -> list[Node]:
    """The int64 inputs that reach a flip, and are never used as an index."""
    found = []
    for source in filter(_is_int64, model.graph.find_nodes(op="placeholder")):
        derived = set(reachable([source], lambda node: filter(_is_int64, node.users)))
        readers = {user for node in derived for user in node.users}
        lookups = (node for node in readers if packet_of(node) in _LOOKUPS)
        is_index = any(not derived.isdisjoint(node.all_input_nodes[1:]) for node in lookups)
        if any(map(is_flip, readers)) and not is_index:
            found.append(source)
    return found


def notice(source: Node) -> Finding:
    reason = "stays int64 because it is flipped, so its integer arithmetic runs on the CPU"
    return Finding.at(source, rule="int64-input", kind="notice", reason=reason)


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
