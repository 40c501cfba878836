"""The rewrites that run before quantization, and again before decomposition."""

from collections.abc import Sequence
from typing import TypeVar

from executorch.backends.arm.tosa import TosaSpecification
from torch.export import ExportedProgram
from torch.fx import GraphModule

from arm_flip.nodes import all_nodes
from arm_flip.rules.folding import FOLD, FOLD_INTO_FLATTENED, FOLD_UNSHARED
from arm_flip.rules.spellings import SPELLINGS
from core_dimorder import Finding, Rule, apply_rules

Model = TypeVar("Model", ExportedProgram, GraphModule)

RULES: tuple[Rule, ...] = (*SPELLINGS, FOLD, FOLD_INTO_FLATTENED)
# Training may still follow, and a copy of a shared weight would drift from its original. The
# partitioner folds those flips later, into the quantized weights.
RULES_BEFORE_QUANTIZATION = tuple(FOLD_UNSHARED if rule is FOLD else rule for rule in RULES)

OPERATORS = frozenset(operator for rule in RULES for operator in rule.operators)


def rewrite(
    model: Model, rules: Sequence[Rule], spec: TosaSpecification
) -> tuple[Model, list[Finding]]:
    """`apply_rules`, without the cost of copying a model that no rule can match."""
    root = model.graph_module if isinstance(model, ExportedProgram) else model
    if not any(node.target in OPERATORS for node in all_nodes(root)):
        return model, []
    return apply_rules(model, rules, target=spec)
