"""Stock's quantizers, with flips rewritten before annotation."""

from collections.abc import Sequence

from executorch.backends.arm import quantizer as stock

from core_dimorder import Finding


class TOSAQuantizer(stock.TOSAQuantizer):
    findings: Sequence[Finding] = ()


class EthosUQuantizer(stock.EthosUQuantizer):
    findings: Sequence[Finding] = ()


class VgfQuantizer(stock.VgfQuantizer):
    findings: Sequence[Finding] = ()
