"""Stock's partitioners, with flips rewritten before decomposition."""

from collections.abc import Sequence

from executorch.backends.arm import ethosu, vgf
from executorch.backends.arm.tosa import partitioner as tosa

from core_dimorder import Finding


class TOSAPartitioner(tosa.TOSAPartitioner):
    findings: Sequence[Finding] = ()


class EthosUPartitioner(ethosu.EthosUPartitioner):
    findings: Sequence[Finding] = ()


class VgfPartitioner(vgf.VgfPartitioner):
    findings: Sequence[Finding] = ()
