"""The private names that XNNPACK's rules need, so that a release breaks one file."""

import torch
import torch.ao.quantization.fx._decomposed  # Defines the quantized operators.
from executorch.backends.xnnpack import _passes

QUANTIZE = torch.ops.quantized_decomposed.quantize_per_tensor.default
DEQUANTIZE = torch.ops.quantized_decomposed.dequantize_per_tensor.default
CORE_SOFTMAX = torch.ops.aten._softmax.default
NEAREST_EXACT = torch.ops.aten._upsample_nearest_exact2d.vec
QUANTIZES_PADS = hasattr(_passes, "InsertPadQDQPass")  # From ExecuTorch 1.6.
