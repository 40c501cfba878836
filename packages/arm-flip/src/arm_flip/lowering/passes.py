"""The two passes that we add to Arm's backend, which it runs on each delegate.

There a flip is certain to be delegated, its quantization is folded away, and the permutes of its
neighbours are in plain sight. The backend keeps one list of added passes for the whole process,
so both passes touch only the flips that our partitioners have marked.
"""

import math

from executorch.exir.pass_base import ExportPass, PassResult
from torch.fx import GraphModule, Node

from arm_flip._upstream import arm_pass_manager, arm_passes, passes_before
from arm_flip.lowering.cost import cost
from arm_flip.lowering.decompose import DecomposeFlipPass
from arm_flip.lowering.layouts import Form, apply_form, forms
from arm_flip.lowering.regions import FLIP, Region, flips_with, has_fixed_size, movable_with
from arm_flip.lowering.sketches import sketch
from arm_flip.lowering.target import META_KEY, Target, is_marked
from arm_flip.lowering.visitor import reverse_operator
from core_dimorder.movement.flips import flipped_axes

# A sketch is not the real delegate, so a form must save this share to replace the present one.
_MARGIN = 0.02


def _marked_flips(module: GraphModule) -> list[Node]:
    return list(filter(is_marked, module.graph.find_nodes(op="call_function", target=FLIP)))


def price(region: Region, form: Form | None, target: Target) -> float:
    """What `region` would cost in `form`, or as it stands."""
    trial = sketch(region)
    graph = trial.members[0].graph
    if form is not None:
        apply_form(trial, form, target)
    return cost(graph, target)


def cheapest_form(region: Region, target: Target) -> Form | None:
    """The form to give `region`, or None if it is legal and none is cheaper."""
    prices: dict[Form | None, float] = {}
    if all(target.accepts_flip(node) for node in region.members if is_marked(node)):
        prices[None] = price(region, None, target) * (1 - _MARGIN)
        if math.isinf(prices[None]):  # Vela rejects the sketch, so there is nothing to compare.
            return None
    prices |= {form: price(region, form, target) for form in forms(region, target)}
    return min(prices, key=prices.__getitem__)


class ChooseFlipLayoutPass(ExportPass):  # type: ignore[misc]
    """Give each flip its cheapest legal form: first with its neighbours, and then by itself."""

    def call(self, graph_module: GraphModule) -> PassResult:
        modified = False
        for group in (movable_with, flips_with):
            seen: set[Node] = set()
            for flip in _marked_flips(graph_module):
                if flip in seen or not has_fixed_size(flip):
                    continue
                members = group(flip)
                seen |= members
                if group is movable_with and members == flips_with(flip):
                    continue
                region, target = Region.around(members), flip.meta[META_KEY]
                if form := cheapest_form(region, target):
                    apply_form(region, form, target)
                    modified = True
        if any(len(flipped_axes(flip)) > 1 for flip in _marked_flips(graph_module)):
            return DecomposeFlipPass()(graph_module)
        return PassResult(graph_module, modified)


class HandFlipsToVisitorPass(ExportPass):  # type: ignore[misc]
    """Swap in our operator at the last moment, after Arm's casts and before its own REVERSE."""

    def call(self, graph_module: GraphModule) -> PassResult:
        flips = _marked_flips(graph_module)
        for flip in flips:
            (axis,) = flipped_axes(flip)
            with flip.graph.inserting_before(flip):
                reverse = flip.graph.call_function(reverse_operator(), (flip.args[0], axis))
            flip.replace_all_uses_with(reverse, propagate_meta=True)
            flip.graph.erase_node(flip)
        return PassResult(graph_module, bool(flips))


# The pass of Arm's that each of ours runs before.
SUCCESSORS = {
    ChooseFlipLayoutPass: "RewriteHighRankSingletonPermutePass",
    HandFlipsToVisitorPass: "ExirToTosaPass",
}


def install() -> None:
    """Add our passes to Arm's backend, unless they are there. A user may have cleared the list."""
    reverse_operator()
    for ours, name in SUCCESSORS.items():
        theirs = getattr(arm_passes, name)
        if not any(isinstance(each, ours) for each in passes_before(theirs)):
            arm_pass_manager.register_pass_insertions_before(theirs, [ours()])
