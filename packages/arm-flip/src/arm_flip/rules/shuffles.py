"""Fold channel shuffles and other constant permutations of channels, as the core finds them."""

from torch.fx import Node

from core_dimorder import Context, Rewrite, Rule
from core_dimorder.movement.permutations import PERMUTING, find_folding


def _check(node: Node, context: Context) -> Rewrite | None:
    folding = find_folding(node, context)
    return folding.rewrite(integers=True) if folding else None


FOLD_PERMUTATION = Rule("fold-permutation", PERMUTING, _check)
