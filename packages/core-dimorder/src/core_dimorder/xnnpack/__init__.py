"""ExecuTorch's XNNPACK partitioner and quantizer, with rules that make models faster."""

from core_dimorder.xnnpack.partitioner import XnnpackPartitioner
from core_dimorder.xnnpack.quantizer import XNNPACKQuantizer

__all__ = ["XNNPACKQuantizer", "XnnpackPartitioner"]
