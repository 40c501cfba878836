"""Graph plumbing for rules and passes, in the ATen and the Edge dialect alike."""

from core_dimorder.graph.calls import arguments, operand, operator_of, provenance
from core_dimorder.graph.fake_tensors import (
    dtype,
    is_same,
    is_static,
    is_tensor,
    is_unit,
    rank,
    shape,
    static_size,
    tensor_of,
)
from core_dimorder.graph.moves import is_cast, only_moves
from core_dimorder.graph.operators import (
    CONVOLUTIONS,
    DEQUANTIZE,
    DEQUANTIZE_PER_CHANNEL,
    QUANTIZE,
    QUANTIZE_PER_CHANNEL,
    is_convolution,
    is_dequantize,
    is_quantize,
    name_of,
    packet_of,
)
from core_dimorder.graph.quantized import Move, QParams, moved_by, qparams_of, shared_qparams
from core_dimorder.graph.walk import all_nodes, graph_modules, graph_outputs, reachable

__all__ = [
    "CONVOLUTIONS",
    "DEQUANTIZE",
    "DEQUANTIZE_PER_CHANNEL",
    "QUANTIZE",
    "QUANTIZE_PER_CHANNEL",
    "Move",
    "QParams",
    "all_nodes",
    "arguments",
    "dtype",
    "graph_modules",
    "graph_outputs",
    "is_cast",
    "is_convolution",
    "is_dequantize",
    "is_quantize",
    "is_same",
    "is_static",
    "is_tensor",
    "is_unit",
    "moved_by",
    "name_of",
    "only_moves",
    "operand",
    "operator_of",
    "packet_of",
    "provenance",
    "qparams_of",
    "rank",
    "reachable",
    "shape",
    "shared_qparams",
    "static_size",
    "tensor_of",
]
