"""Every import of a private name of ExecuTorch, torch or coremltools: a release breaks one file."""

from typing import Any

from coremltools.converters.mil.frontend.torch.ops import _get_inputs as converter_inputs
from coremltools.converters.mil.mil.ops.defs import iOS16 as ios16_ops
from coremltools.converters.mil.mil.ops.defs import iOS18 as ios18_ops
from coremltools.optimize._utils import restore_elements_from_packed_bits
from executorch.backends.apple.coreml.partition.coreml_partitioner import (
    _OperatorsSupportedForCoreMLBackend as StockSupport,
)
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from torch._ops import OpOverload
from torch.fx import Node

__all__ = [
    "OpOverload",
    "StockSupport",
    "aten_target",
    "converter_inputs",
    "deserialize_pte_binary",
    "ios16_ops",
    "ios18_ops",
    "named_arguments",
    "restore_elements_from_packed_bits",
]


def aten_target(node: Node) -> Any:
    """What `node` calls, with an Edge operator given as the ATen operator that it wraps."""
    return node.target._op if isinstance(node.target, EdgeOpOverload) else node.target


def named_arguments(node: Node) -> dict[str, Any]:
    """Every argument of an operator's call, by name and in order, with the defaults filled in."""
    parameters = node.target._schema.arguments  # type: ignore[union-attr]
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    return defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs
