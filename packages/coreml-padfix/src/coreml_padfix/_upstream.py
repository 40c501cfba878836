"""Every import of a private name of ExecuTorch, torch or coremltools: a release breaks one file."""

from coremltools.converters.mil.frontend.torch.ops import _get_inputs as converter_inputs
from coremltools.converters.mil.mil.ops.defs import iOS16 as ios16_ops
from coremltools.converters.mil.mil.ops.defs import iOS18 as ios18_ops
from coremltools.optimize._utils import restore_elements_from_packed_bits
from executorch.backends.apple.coreml.partition.coreml_partitioner import (
    _OperatorsSupportedForCoreMLBackend as StockSupport,
)
from executorch.exir._serialize._program import deserialize_pte_binary
from torch._ops import OpOverload

__all__ = [
    "OpOverload",
    "StockSupport",
    "converter_inputs",
    "deserialize_pte_binary",
    "ios16_ops",
    "ios18_ops",
    "restore_elements_from_packed_bits",
]
