"""Fold channel shuffles and other constant permutations of channels, where that pays.

The core finds each folding. On an Ethos-U its slices can take twice the cycles of the shuffle. So
there the rule waits until the other rules have finished, and Vela has priced each folding once.
"""

import dataclasses
import math

from torch.export import ExportedProgram
from torch.fx import Node

from arm_flip.activations import is_layer
from arm_flip.cost.model import CostModel
from arm_flip.cost.shuffle_sketches import as_folded, as_written
from arm_flip.target import Target
from arm_flip.tosa.layers import NARROW
from core_dimorder import Context, Rewrite, Rule, require, rule
from core_dimorder.graph import all_nodes, dtype, is_static, operand, static_size
from core_dimorder.reorder import PERMUTING, Folding, find_folding, is_permute

# Arm's backend merges some of the transposes that the first excerpt has, so that one reads high.
_MARGIN = 1.5


@rule("fold-permutation", *PERMUTING)
def fold_permutation(node: Node, context: Context[Target]) -> Rewrite | None:
    waits = isinstance(context.target, Target) and context.target.vela_flags
    folding = None if waits else find_folding(node, context)
    return folding.rewrite(integers=True) if folding else None


def priced_folding(program: ExportedProgram, target: Target) -> Rule[Target] | None:
    """Price the foldings of `program`, if it has any, and return a rule for those that pay."""
    context, covered = Context.of(program), set[Node]()
    prices: dict[str, tuple[float, float]] = {}
    with CostModel(target) as costs:
        for node in filter(fold_permutation.matches, all_nodes(program.graph_module)):
            if node not in covered and (folding := _folding(node, context, target)):
                before, after = prices[node.name] = _cycles(folding, context, costs)
                covered.update(folding.movers if after * _MARGIN <= before else ())

    @rule("fold-permutation", *PERMUTING)
    def fold_where_it_pays(node: Node, context: Context[Target]) -> Rewrite | None:
        if node.name not in prices or not (folding := _folding(node, context, target)):
            return None
        before, after = prices[node.name]
        pays = after * _MARGIN <= before
        require(pays, "by Vela's estimate, slices in its place would gain nothing")
        saved = round(before - after) if math.isfinite(before) and before else None
        return dataclasses.replace(folding.rewrite(integers=True), cycles=saved)

    return fold_where_it_pays if prices else None


def _folding(node: Node, context: Context, target: Target) -> Folding | None:
    """The fastest folding, or one that frees its sources sooner if that would hold too much."""
    folding = find_folding(node, context)
    if folding and _can_be_priced(folding):
        allowed = (1 + target.max_sram_growth) * _largest_step(node, context)
        if _held_elements(folding) > allowed:
            return find_folding(node, context, hand_on=True) or folding
    return folding


def _cycles(folding: Folding, context: Context, costs: CostModel) -> tuple[float, float]:
    if not _can_be_priced(folding):
        return 0, 0
    excerpts = as_written(folding, context), as_folded(folding)
    before, after = (costs.price(each).cycles if each else 0 for each in excerpts)
    return before, after


def _can_be_priced(folding: Folding) -> bool:
    sources = {run.source for gather in folding.gathers for run in gather.runs}
    return all(is_static(source) and dtype(source) in NARROW for source in sources)


def _held_elements(folding: Folding) -> int:
    """The peak of memory: the result of one gather, and the sources that are still to be read."""
    waiting: set[Node] = set()
    peak = 0
    for gather in reversed(folding.gathers):
        waiting = {s for s in waiting if s < gather.node} | {run.source for run in gather.runs}
        peak = max(peak, sum(map(static_size, waiting)) + static_size(gather.node))
    return peak


def _largest_step(node: Node, context: Context) -> int:
    """The elements that the model needs at once in any case, for one layer or one permute."""
    if _largest_step not in context.memo:
        steps = (n for n in node.graph.nodes if is_layer(n) or is_permute(n))
        sizes = (
            static_size(n) + static_size(operand(n)) for n in steps if not context.is_constant(n)
        )
        context.memo[_largest_step] = max(sizes, default=0)
    return int(context.memo[_largest_step])
