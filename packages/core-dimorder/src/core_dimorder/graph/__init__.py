"""Graph plumbing for rules and passes, in the ATen and the Edge dialect alike."""

from core_dimorder.graph.calls import arguments, operand, operator_of, provenance
from core_dimorder.graph.values import dtype, is_static, is_tensor, is_unit, rank, shape, tensor_of
from core_dimorder.graph.walk import all_nodes, graph_modules, graph_outputs

__all__ = [
    "all_nodes",
    "arguments",
    "dtype",
    "graph_modules",
    "graph_outputs",
    "is_static",
    "is_tensor",
    "is_unit",
    "operand",
    "operator_of",
    "provenance",
    "rank",
    "shape",
    "tensor_of",
]
