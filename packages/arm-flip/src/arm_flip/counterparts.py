"""For core_dimorder's switch: our class for each of stock's."""

from executorch.backends.arm import ethosu, quantizer, vgf
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner

import arm_flip

TABLE = {
    ethosu.EthosUPartitioner: lambda given: arm_flip.EthosUPartitioner(given.compile_spec),
    TOSAPartitioner: lambda given: arm_flip.TOSAPartitioner(given.compile_spec),
    vgf.VgfPartitioner: lambda given: arm_flip.VgfPartitioner(given.compile_spec),
    quantizer.EthosUQuantizer: lambda given: arm_flip.EthosUQuantizer(given.compile_spec),
    quantizer.TOSAQuantizer: lambda given: arm_flip.TOSAQuantizer(given.compile_spec),
    quantizer.VgfQuantizer: lambda given: arm_flip.VgfQuantizer(given.compile_spec),
}
