"""For the switch: our class for each of stock's."""

from executorch.backends.xnnpack.partition import xnnpack_partitioner as stock
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer

from core_dimorder.xnnpack import XnnpackPartitioner, XNNPACKQuantizer

TABLE = {
    xnnpack_quantizer.XNNPACKQuantizer: lambda given: XNNPACKQuantizer(),
    stock.XnnpackPartitioner: lambda given: XnnpackPartitioner(),
    # These three only choose settings.
    stock.XnnpackDynamicallyQuantizedPartitioner: lambda given: XnnpackPartitioner(),
    stock.XnnpackFloatingPointPartitioner: lambda given: XnnpackPartitioner(),
    stock.XnnpackQuantizedPartitioner: lambda given: XnnpackPartitioner(),
}
