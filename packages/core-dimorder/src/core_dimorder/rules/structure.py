"""What makes a rewrite wrong whatever it computes: a reader left behind, or a write in the way.

A graph that is not yet functional writes in place, so it matters when a value is read, and whether
it is a view or a copy.
"""

from collections.abc import Collection

from torch.fx import Node

from core_dimorder.graph import aliasing, reachable
from core_dimorder.rules.budget import unused_after
from core_dimorder.rules.rule import Replacement, Rewrite
from core_dimorder.rules.splicing import ALWAYS_VIEWS, leaves_of


def why_unsound(rewrite: Rewrite, *, has_writes: bool) -> str | None:
    """Why `rewrite` cannot be made in this graph, if it cannot."""
    named = {*rewrite.replacements, *rewrite.removed}
    gone = set(unused_after(named))
    for node in [*rewrite.reshaped, *(n for n in rewrite.removed if n not in rewrite.replacements)]:
        if any(user.users or user.is_impure() for user in node.users.keys() - gone):
            return f"another operator still reads {node.name}"
    if not has_writes:
        return None
    for node, replacement in rewrite.replacements.items():
        if _reads_past_a_write(node, replacement, named):
            return "a value that it reads is written in place in between"
    for node in named:
        if _cuts_off_a_write(node, rewrite.replacements.get(node), named, gone):
            return "it shares memory that is written in place"
    return None


def _reads_past_a_write(node: Node, replacement: Replacement, named: Collection[Node]) -> bool:
    """The replacement reads its operands at `node`, and skips the steps that lay between."""
    operands = {each for each in leaves_of(replacement) if isinstance(each, Node)}
    steps = set(reachable([node], lambda n: () if n in operands else n.all_input_nodes)) - operands

    def writes(value: Node) -> list[Node]:
        return [w for w in aliasing.writers(value) if w < node and w not in named]

    for value in operands:
        first_read = min(steps.intersection(value.users), default=node)
        if any(write >= first_read for write in writes(value)):
            return True
    for step in steps - {node} if operands else ():
        last_read = max(steps.intersection(step.users))
        if any(step < write < last_read and write not in steps for write in writes(step)):
            return True
    return False


def _cuts_off_a_write(
    node: Node, replacement: Replacement | None, named: Collection[Node], gone: Collection[Node]
) -> bool:
    """Whether a write no longer reaches its readers, once it goes or a view becomes a copy."""
    if aliasing.written_by(node):
        is_cut = replacement is None or isinstance(replacement, Node)
    else:
        stays_a_view = isinstance(replacement, Node) and node.target in ALWAYS_VIEWS
        is_copied = replacement is not None and aliasing.viewed_by(node) and not stays_a_view
        is_cut = bool(is_copied) and any(
            w > node and w not in named for w in aliasing.writers(node)
        )
    if not is_cut:
        return False
    others = aliasing.sharers(node) - {*reachable([node], aliasing.views_of), *named}
    return any(
        other.op != "call_function" or any(u > node and u not in gone for u in other.users)
        for other in others
    )
