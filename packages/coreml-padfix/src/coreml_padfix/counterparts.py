"""For core_dimorder's switch: our class for stock's."""

from executorch.backends.apple.coreml import partition as stock

from coreml_padfix.partitioner import CoreMLPartitioner

TABLE = {stock.CoreMLPartitioner: lambda given: CoreMLPartitioner()}
