"""Put a partitioner's reason for rejecting a node into words that a user can act on."""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from core_dimorder.graph import operator_of

# The key in `node.meta` under which a target leaves its partitioner's reason.
REASON = "lowerbench_rejection"
_XNNPACK_FLOATS = (torch.float32, torch.float16)
# XNNPACK's partitioner says this for five different things.
_INVALID_DTYPE = "invalid dtype"

# Arm's partitioner speaks of its own classes.
_JARGON = {
    "Not included in BaseTOSASupportList or a registered tosa_support_check": (
        "Arm's backend does not implement this operator for this target"
    ),
    "Node was not marked as quantized in the Arm backend": (
        "the quantizer left it in float, and this target takes only integers"
    ),
    ". Overriding op support": "",
}


def attach(node: Node, said: str) -> None:
    """Leave one line on `node`, with the operator's name where the partitioner printed a schema."""
    for mention in (node, *node.all_input_nodes, *node.users):
        if (operator := operator_of(mention)) is not None:
            said = said.replace(str(mention.target), str(operator))
    said = " ".join(said.split()).rstrip(".")
    for jargon, words in _JARGON.items():
        said = said.replace(jargon, words)
    node.meta[REASON] = said


def xnnpack_reason(node: Node, taken: Collection[str], said: str = "") -> str:
    """`taken` are the operators that the partitioner has a rule for, such as `mul.Tensor`."""
    if said:
        return _xnnpack_operands(node) if said == _INVALID_DTYPE else said
    name = getattr(node.target, "__name__", "").removeprefix("aten.")
    if name in taken:
        return "XNNPACK takes this operator only in other patterns, types or shapes"
    family = name.partition(".")[0]
    if others := [f"aten.{known}" for known in taken if known.partition(".")[0] == family]:
        return f"the XNNPACK delegate takes {' and '.join(others)}, but not aten.{name}"
    return "the XNNPACK delegate does not implement this operator"


def _xnnpack_operands(node: Node) -> str:
    results = node.meta.get("val")
    operands = [source.meta.get("val") for source in node.all_input_nodes]
    values = [*operands, *(results if isinstance(results, tuple | list) else [results])]
    tensors = [value for value in values if isinstance(value, Tensor)]
    if others := dict.fromkeys(x.dtype for x in tensors if x.dtype not in _XNNPACK_FLOATS):
        names = " and ".join(str(dtype).removeprefix("torch.") for dtype in others)
        return f"it works on {names}, and XNNPACK takes only float32, float16 and quantized values"
    if any(map(has_free_unbacked_symbols, tensors)):
        return "its size depends on the data, which XNNPACK does not allow"
    if any(isinstance(count := x.numel(), int) and not count for x in tensors):
        return "it has an empty tensor, which XNNPACK does not allow"
    return "it takes a number that is known only at run time, which XNNPACK does not allow"
