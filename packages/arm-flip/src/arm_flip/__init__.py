"""A flip stays on the Arm NPU, Ethos-U55 included, and costs as little as it can."""

from arm_flip.partitioners import EthosUPartitioner, TOSAPartitioner, VgfPartitioner
from arm_flip.quantizers import EthosUQuantizer, TOSAQuantizer, VgfQuantizer

__all__ = [
    "EthosUPartitioner",
    "EthosUQuantizer",
    "TOSAPartitioner",
    "TOSAQuantizer",
    "VgfPartitioner",
    "VgfQuantizer",
]
