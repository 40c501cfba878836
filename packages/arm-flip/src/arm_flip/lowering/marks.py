"""The mark that our partitioners leave on each node that they delegate.

Arm's backend runs later, on a copy of the delegate, and hands its passes nothing of the
partitioner's. A node's metadata is the only way there, and the only way back for findings.
"""

from dataclasses import dataclass
from typing import Any, Self

from torch.fx import Graph, Node

from arm_flip.lowering.target import Target
from core_dimorder import Finding
from core_dimorder.graph import operator_of

_KEY = "arm_flip_mark"


@dataclass(frozen=True, eq=False)
class Mark:
    """`findings` is the partitioner's own list. The rest describes the node that was delegated."""

    target: Target
    findings: list[Finding]
    operator: str
    # Arm's passes add their own frames to a node's stack trace.
    source: dict[str, Any]

    @classmethod
    def leave(cls, node: Node, target: Target, findings: list[Finding]) -> None:
        source = {key: node.meta.get(key) for key in ("stack_trace", "nn_module_stack")}
        node.meta[_KEY] = cls(target, findings, str(operator_of(node)), source)

    def stand_in(self) -> Node:
        """A node for `Finding.at` to describe."""
        node = Graph().call_method(self.operator)
        node.meta = self.source
        return node

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"Mark({self.operator})"


def mark_of(node: Node) -> Mark | None:
    """Arm's passes copy the mark to the nodes that they make of a marked one."""
    return node.meta.get(_KEY)
