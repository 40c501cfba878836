"""Any memory layout lowers with ExecuTorch and matches eager."""

from core_dimorder.findings import Finding
from core_dimorder.lowering import to_edge_transform_and_lower
from core_dimorder.quantization import prepare_pt2e
from core_dimorder.rules.bases import RulePartitioner, RuleQuantizer
from core_dimorder.rules.checks import require, rule
from core_dimorder.rules.context import Context
from core_dimorder.rules.driver import apply_rules
from core_dimorder.rules.rule import Refusal, Replacement, Rewrite, Rule, optional
from core_dimorder.switch import enabled
from core_dimorder.versions import require_hooks

__all__ = [
    "Context",
    "Finding",
    "Refusal",
    "Replacement",
    "Rewrite",
    "Rule",
    "RulePartitioner",
    "RuleQuantizer",
    "apply_rules",
    "enabled",
    "optional",
    "prepare_pt2e",
    "require",
    "require_hooks",
    "rule",
    "to_edge_transform_and_lower",
]
