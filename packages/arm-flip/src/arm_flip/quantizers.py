"""Stock's quantizers, with flips recognised, removed and folded before annotation."""

from executorch.backends.arm import quantizer as stock
from torch.fx import GraphModule

from arm_flip.int64_inputs import flipped_int64_inputs, widen
from arm_flip.rules import RULES_BEFORE_QUANTIZATION
from core_dimorder import Finding, RuleQuantizer, apply_rules


class TOSAQuantizer(RuleQuantizer, stock.TOSAQuantizer):  # type: ignore[misc]
    """Takes the arguments of ExecuTorch's `TOSAQuantizer` and `rules=`, and stands in for it."""

    RULES = RULES_BEFORE_QUANTIZATION

    def rewrite(self, model: GraphModule) -> tuple[GraphModule, list[Finding]]:
        return apply_rules(model, self.rules, target=self.tosa_spec)

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        wide = flipped_int64_inputs(model)
        return widen(super().transform_for_annotation(model), wide)


class EthosUQuantizer(TOSAQuantizer, stock.EthosUQuantizer):  # type: ignore[misc]
    """Takes the arguments of ExecuTorch's `EthosUQuantizer`, and stands wherever it does."""


class VgfQuantizer(TOSAQuantizer, stock.VgfQuantizer):  # type: ignore[misc]
    """Takes the arguments of ExecuTorch's `VgfQuantizer`, and stands wherever it does."""
