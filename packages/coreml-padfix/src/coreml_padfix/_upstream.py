"""Every import of a private name of ExecuTorch, torch or coremltools: a release breaks one file."""

import torch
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
    "EVAL_BATCH_NORM",
    "FULL_CONVOLUTION",
    "LAYOUT_CLONE",
    "PAD_ENUM",
    "UNSAFE_VIEW",
    "OpOverload",
    "StockSupport",
    "converter_inputs",
    "deserialize_pte_binary",
    "ios16_ops",
    "ios18_ops",
    "restore_elements_from_packed_bits",
]

EVAL_BATCH_NORM = torch.ops.aten._native_batch_norm_legit_no_training.default
FULL_CONVOLUTION = torch.ops.aten._convolution.default
LAYOUT_CLONE = torch.ops.dim_order_ops._clone_dim_order.default
PAD_ENUM = torch.ops.aten._pad_enum.default
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
