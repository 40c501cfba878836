"""MIL's operators in torch, by name. Parameters have the names that MIL gives them.

A kernel gets every number as a tensor, of fp32, int64 or bool. The caller rounds its result.
"""

from coreml_padfix.mil.kernels import arithmetic, movement, quantization, windows

KERNELS = arithmetic.KERNELS | movement.KERNELS | quantization.KERNELS | windows.KERNELS
