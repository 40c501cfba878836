"""The drop-in for torchao's `prepare_pt2e`."""

from typing import Any

from torch.fx import GraphModule

from core_dimorder.rewrites.batch_norms import fold_norm, fold_repeated_norm, keep_norm_apart
from core_dimorder.rules.bases import RuleQuantizer
from core_dimorder.rules.driver import apply_rules


def prepare_pt2e(model: GraphModule, quantizer: Any) -> GraphModule:
    """Prepare as torchao does, after folding the batch norms that it would raise on or get wrong.

    torchao folds them before it first calls the quantizer, so no quantizer can do this.
    """
    from torchao.quantization.pt2e import quantize_pt2e  # It takes seconds to import.

    folded, findings = apply_rules(model, [fold_norm, fold_repeated_norm, keep_norm_apart])
    prepared: GraphModule = quantize_pt2e.prepare_pt2e(folded if findings else model, quantizer)
    if isinstance(quantizer, RuleQuantizer):
        quantizer.report(findings)
    return prepared
