"""Keep a ReLU under `to_edge(...).to_backend(...)`, which runs no rules.

A partitioner may not change the graph there. So it marks each activation that `keep-activation`
would have rewritten, and a pass makes the same change inside the delegate.
"""

from executorch.exir.backend.partitioner import PartitionResult
from executorch.exir.pass_base import ExportPass, PassResult
from torch.fx import GraphModule

from arm_flip._upstream import arm_pass_manager, arm_passes, exir_ops, inserted_passes
from arm_flip.rules.activations import KEEP_ACTIVATION, KEPT, needed_qparams
from core_dimorder import Finding
from core_dimorder.graph import all_nodes, operand

_META_KEY = "arm_flip_keeps_activation"
_QUANTIZED = exir_ops.edge.quantized_decomposed


def mark_activations(result: PartitionResult) -> list[Finding]:
    """Mark the delegated activations that Arm's backend would lose, and say which they are."""
    findings = []
    for node in all_nodes(result.tagged_exported_program.graph_module):
        if node.meta.get("delegation_tag") in result.partition_tags and needed_qparams(node):
            node.meta[_META_KEY] = True
            rule = KEEP_ACTIVATION.name
            findings.append(Finding.at(node, rule=rule, kind="rewritten", reason=KEPT))
    successor = arm_passes.FuseQuantizedActivationPass
    if findings and not any(isinstance(p, KeepActivationsPass) for p in inserted_passes(successor)):
        arm_pass_manager.register_pass_insertions_before(successor, [KeepActivationsPass()])
    return findings


class KeepActivationsPass(ExportPass):  # type: ignore[misc]
    """Quantize between a layer and its marked activation, so that the two are not fused."""

    def call(self, graph_module: GraphModule) -> PassResult:
        graph, modified = graph_module.graph, False
        for node in graph.nodes:
            if _META_KEY in node.meta and (qparams := needed_qparams(node)):
                value = layer = operand(node)
                with graph.inserting_before(node):
                    for step in (_QUANTIZED.quantize_per_tensor, _QUANTIZED.dequantize_per_tensor):
                        value = graph.call_function(step.default, (value, *qparams))
                node.replace_input_with(layer, value)
                modified = True
        return super().call(graph_module) if modified else PassResult(graph_module, False)
