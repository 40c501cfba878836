"""Stock's quantizer, with the rewrites that must come before the weights are quantized."""

from typing import Any

from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as stock
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, SharedQuantizationSpec
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from core_dimorder.camera import mixed_ranges
from core_dimorder.findings import Finding
from core_dimorder.graph import name_of, operand
from core_dimorder.movement.pads import Pad
from core_dimorder.rules.bases import RuleQuantizer
from core_dimorder.xnnpack.masks import masked_values
from core_dimorder.xnnpack.rules import BEFORE_CALIBRATION, BEFORE_QUANTIZATION


class XNNPACKQuantizer(RuleQuantizer, stock.XNNPACKQuantizer):  # type: ignore[misc]
    """Takes the arguments of ExecuTorch's `XNNPACKQuantizer`, and stands wherever it does.

    `rules` adds rules of your own. `findings` says what happened to the latest model.
    """

    RULES = BEFORE_QUANTIZATION

    def rewrite(self, model: GraphModule) -> tuple[GraphModule, list[Finding]]:
        extra = BEFORE_CALIBRATION if self._may_replace_layers() else ()
        return self.apply(model, (*self.rules, *extra))

    def _may_replace_layers(self) -> bool:
        """Whether nothing will train the layers, or pick among them by name or by operator."""
        configs = [self.global_config, *self.module_name_config.values()]
        configs += self.module_type_config.values()
        return not (self.filter_fn or self.operator_type_config) and all(
            not (config.is_qat or config.input_activation.is_dynamic)
            for config in filter(None, configs)
        )

    def annotate(self, model: GraphModule) -> GraphModule:
        """Stock's annotations, but scores are not given the scale of a mask or a box.

        And a pad or its like between two quantized operators keeps the scale of its operand. With
        an observer on each side, stock rounds the same values twice.
        """
        mixed, masked = mixed_ranges(model.graph), masked_values(model)
        for node in [*mixed, *(node for node in sorted(masked) if node.op == "call_function")]:
            node.meta.setdefault(Q_ANNOTATION_KEY, QuantizationAnnotation(_annotated=True))
            if name_of(node) == ("add" if node in masked else "cat"):
                reason = "left in floats: one scale for all its parts would round the scores away"
                self.report([Finding.at(node, rule="mixed-ranges", kind="notice", reason=reason)])
        super().annotate(model)
        for node in filter(_copies_values, model.graph.nodes):
            source = operand(node)
            if Q_ANNOTATION_KEY in node.meta or not _is_static(_annotation(source).output_qspec):
                continue
            specs = [_annotation(user).input_qspec_map.get(node) for user in node.users]
            if all(map(_is_static, specs)):
                shared = SharedQuantizationSpec(source)
                node.meta[Q_ANNOTATION_KEY] = QuantizationAnnotation({source: shared}, shared)
        return model


def _copies_values(node: Node) -> bool:
    pad = Pad.of(node)
    return (
        pad.mode != "constant" if pad else name_of(node) in ("roll", "flip", "upsample_nearest2d")
    )


def _annotation(node: Node) -> Any:
    return node.meta.get(Q_ANNOTATION_KEY) or QuantizationAnnotation()


def _is_static(spec: object) -> bool:
    return spec is not None and not getattr(spec, "is_dynamic", False)
