"""Stock's quantizers, with flips recognised, removed and folded before annotation."""

import weakref
from typing import Any

from executorch.backends.arm import quantizer as stock
from torch.fx import GraphModule

from arm_flip.int64_inputs import flipped_int64_inputs, widen
from arm_flip.rules import RULES_BEFORE_QUANTIZATION, rewrite
from core_dimorder import Finding, require_hooks

# torchao hands the quantizer each loop body again, after the model that the body belongs to.
_SUBGRAPHS: weakref.WeakSet[GraphModule] = weakref.WeakSet()


class TOSAQuantizer(stock.TOSAQuantizer):  # type: ignore[misc]
    """Takes the arguments of ExecuTorch's `TOSAQuantizer`, and stands wherever it does.

    `findings` says what happened to the flips of the latest model.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require_hooks(stock.TOSAQuantizer, "transform_for_annotation")
        super().__init__(*args, **kwargs)
        self.findings: list[Finding] = []

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        wide = flipped_int64_inputs(model)
        if model not in _SUBGRAPHS:
            model, self.findings = rewrite(model, RULES_BEFORE_QUANTIZATION, self.tosa_spec)
        model = widen(super().transform_for_annotation(model), wide)
        _SUBGRAPHS.update(child for child in model.children() if isinstance(child, GraphModule))
        return model


class EthosUQuantizer(TOSAQuantizer, stock.EthosUQuantizer):  # type: ignore[misc]
    """Takes the arguments of ExecuTorch's `EthosUQuantizer`, and stands wherever it does."""


class VgfQuantizer(TOSAQuantizer, stock.VgfQuantizer):  # type: ignore[misc]
    """Takes the arguments of ExecuTorch's `VgfQuantizer`, and stands wherever it does."""
