"""Every import of a private name of ExecuTorch or coremltools, so that a release breaks one file."""

from coremltools.converters.mil.mil.ops.defs import iOS16 as ios16_ops
from coremltools.converters.mil.mil.ops.defs import iOS18 as ios18_ops
from coremltools.optimize._utils import restore_elements_from_packed_bits
from executorch.exir._serialize._program import deserialize_pte_binary

__all__ = [
    "deserialize_pte_binary",
    "ios16_ops",
    "ios18_ops",
    "restore_elements_from_packed_bits",
]
