"""Stock's quantizers, with flips and front ends folded, and no activation or score lost."""

from executorch.backends.arm import quantizer as stock
from executorch.backends.cortex_m.quantizer.node_finders import OutputNodeFinder
from torch.fx import GraphModule
from torchao.quantization.pt2e import FakeQuantizeBase
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from arm_flip.activations import ACTIVATIONS
from arm_flip.defaults import spell_out_defaults
from arm_flip.passes import install
from arm_flip.rules import RULES_BEFORE_QUANTIZATION, rules_after_training
from arm_flip.rules.annotations import leave_in_float
from arm_flip.rules.boundaries import RETURN_APART
from arm_flip.rules.int64_inputs import flipped_int64_inputs, notice, widen
from arm_flip.target import Target
from arm_flip.tosa.marks import claim
from core_dimorder import Finding, RuleQuantizer
from core_dimorder.camera import mixed_ranges
from core_dimorder.graph import all_nodes, packet_of

_KEEPS_SCORES = "runs in float on the CPU, since one int8 scale would round away the scores in it"
_LOSES_SCORES = f"has one scale for scores and other values, which may lose them. {RETURN_APART}"


class _WideInputs(stock.TOSAQuantizer):  # type: ignore[misc]
    """It stands behind the rules, so it sees only the flips that they leave."""

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        wide = {source.name for source in flipped_int64_inputs(model)}
        return widen(super().transform_for_annotation(model), wide)


class TOSAQuantizer(RuleQuantizer, _WideInputs):
    """Takes the arguments of ExecuTorch's `TOSAQuantizer` and `rules=`, and stands in for it."""

    RULES = RULES_BEFORE_QUANTIZATION

    @property
    def _is_after_training(self) -> bool:
        if self.global_config is None:
            return False
        maker = getattr(self.global_config.input_activation, "observer_or_fake_quant_ctr", None)
        while bound := getattr(maker, "p", None):  # What `with_args` leaves.
            maker = bound.func
        return not (isinstance(maker, type) and issubclass(maker, FakeQuantizeBase))

    @property
    def _quantizes_outputs(self) -> bool:
        if not self.use_composable_quantizer:
            return self.io_config is not None
        return any(
            each.quantization_config is not None
            for each in self.quantizer.quantizers
            if isinstance(getattr(each, "node_finder", None), OutputNodeFinder)
        )

    def rewrite(self, model: GraphModule) -> tuple[GraphModule, list[Finding]]:
        users_own = self.rules[: len(self.rules) - len(self.RULES)]
        folds = rules_after_training(self.global_config) if self._is_after_training else ()
        rules = (*users_own, *folds, *self.RULES)
        model, findings = self.apply(model, rules, Target.of(self.compile_spec))
        spell_out_defaults(all_nodes(model))
        return model, [*findings, *map(notice, flipped_int64_inputs(model))]

    def annotate(self, model: GraphModule) -> GraphModule:
        mixed = mixed_ranges(model.graph) if self.global_config else []
        in_float = mixed if self._is_after_training and not self._quantizes_outputs else []
        for node in in_float:
            leave_in_float(node)
        annotated: GraphModule = super().annotate(model)
        if outputs := annotated.graph.output_node().meta.get(Q_ANNOTATION_KEY):
            for node in in_float:
                outputs.input_qspec_map.pop(node, None)
        reason = _KEEPS_SCORES if in_float else _LOSES_SCORES
        concats = (node for node in mixed if len(node.all_input_nodes) > 1)
        self.report(
            Finding.at(n, rule="mixed-ranges", kind="notice", reason=reason) for n in concats
        )
        for node in annotated.graph.nodes:
            if packet_of(node) in ACTIVATIONS:
                claim(node)
        install()
        return annotated


class EthosUQuantizer(TOSAQuantizer, stock.EthosUQuantizer):  # type: ignore[misc]
    """Takes the arguments of ExecuTorch's `EthosUQuantizer`, and stands wherever it does."""


class VgfQuantizer(TOSAQuantizer, stock.VgfQuantizer):  # type: ignore[misc]
    """Takes the arguments of ExecuTorch's `VgfQuantizer`, and stands wherever it does."""
