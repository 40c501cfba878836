"""The mark that our partitioners leave on each node that they delegate.

Arm's backend runs later, on a copy of the delegate, and hands its passes nothing of the
partitioner's. A node's metadata is the only way there, and the only way back for findings.
"""

from dataclasses import dataclass
from typing import Self

from torch.fx import Node

from arm_flip.target import Target
from core_dimorder import Finding

_KEY, _CLAIMED = "arm_flip_mark", "arm_flip.claimed"


@dataclass(frozen=True, eq=False, repr=False)
class Mark:
    """`findings` is the partitioner's own list, which the passes add to."""

    target: Target
    findings: list[Finding]
    #: Names the user's operator and line. Arm's passes add their own frames to a stack trace.
    source: Finding

    def __deepcopy__(self, memo: object) -> Self:
        return self


def leave_mark(node: Node, target: Target, findings: list[Finding]) -> None:
    node.meta[_KEY] = Mark(target, findings, Finding.at(node, rule="", kind="notice", reason=""))


def mark_of(node: Node) -> Mark | None:
    """Arm's passes copy the mark to the nodes that they make of a marked one."""
    return node.meta.get(_KEY)


def claim(node: Node) -> None:
    """Have our passes mend `node`, whoever delegates it. Unlike a mark, this survives export."""
    node.meta["custom"] = {**node.meta.get("custom", {}), _CLAIMED: True}


def is_ours(node: Node) -> bool:
    return _KEY in node.meta or _CLAIMED in node.meta.get("custom", {})
