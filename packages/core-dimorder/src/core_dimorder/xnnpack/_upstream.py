"""The private names that XNNPACK's rules need, so that a release breaks one file."""

import torch

CORE_SOFTMAX = torch.ops.aten._softmax.default
NEAREST_EXACT = torch.ops.aten._upsample_nearest_exact2d.vec
