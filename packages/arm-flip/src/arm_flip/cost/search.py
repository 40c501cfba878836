"""Give each match in a delegate its cheapest candidate, within the limits on memory and size.

Candidates are priced on excerpts, so the search is linear in the size of the delegate. An excerpt
cannot know the peak of memory, so Vela then compiles the whole delegate both ways. If the new one
is no faster or needs too much, a second search takes only the steps that the whole one allows.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from arm_flip.candidates.arithmetic import constant_matches, rescale_matches
from arm_flip.candidates.conv3d import conv3d_matches
from arm_flip.candidates.copies import copy_matches
from arm_flip.candidates.frames import crop_matches, packing_matches
from arm_flip.candidates.layouts import layout_matches
from arm_flip.candidates.matches import Candidate, Excerpt, Match
from arm_flip.candidates.plans import Planner
from arm_flip.candidates.regions import ANY_LAYOUT, MOVES
from arm_flip.candidates.sums import sum_matches
from arm_flip.candidates.transposes import transpose_matches
from arm_flip.cost.model import CostModel
from arm_flip.cost.vela import Cost
from arm_flip.tosa.ir import CONSTANT, INPUT, Network, Value, in_order, substitute

Stage = Callable[[Network, Planner], Iterable[Match]]

# Layouts go early, since they remove transposes that later stages would only make cheaper. Each is
# tried for a whole region first, and then for less of it.
_LAYOUTS = [partial(layout_matches, operators=each) for each in (ANY_LAYOUT, MOVES, {"FLIP"})]
_STAGES: list[Stage] = [*_LAYOUTS, transpose_matches]
ETHOS_U_STAGES: list[Stage] = [
    *_LAYOUTS,
    sum_matches,
    constant_matches,
    rescale_matches,
    crop_matches,
    packing_matches,
    conv3d_matches,
    transpose_matches,
    copy_matches,
]

# An excerpt is not the real delegate, so a candidate must save this share of it.
_MARGIN = 0.01
# Matches that overlap take turns, and this many rounds serve a chain of them.
_ROUNDS = 3
# The second search compiles the whole delegate at most this often.
_CHECKS = 12
# Vela takes seconds to compress many weights, and the check compiles them twice more. So a large
# delegate changes only if that saves a cycle for every few weights.
_MANY_WEIGHTS, _WEIGHTS_FOR_A_CYCLE = 2**22, 16


@dataclass(frozen=True)
class Choice:
    """A candidate for `match`, with the cost of its excerpt before and after."""

    match: Match
    candidate: Candidate
    before: Cost
    after: Cost

    @property
    def saving(self) -> float:
        return self.before.cycles - self.after.cycles


@dataclass(frozen=True)
class Outcome:
    """A delegate with its `choices` made. `forgone` is a faster one that needs too much memory."""

    results: Sequence[Value]
    choices: Sequence[Choice] = ()
    cost: Cost | None = None
    stock: Cost | None = None
    forgone: "Outcome | None" = None


# For each of several matches that do not overlap, the candidates that would gain, best first.
Offers = list[list[Choice]]


def choose(results: Sequence[Value], costs: CostModel) -> Outcome:
    if costs.target.vela_flags and not all(value.is_fixed for value in in_order(results)):
        return Outcome(results)  # Vela cannot be shown control flow from here.
    results, first = _with_flips_off_the_cpu(results, costs)
    outcome = _within_limits(results, costs)
    return replace(outcome, choices=[*first, *outcome.choices])


def _with_flips_off_the_cpu(
    results: Sequence[Value], costs: CostModel
) -> tuple[Sequence[Value], list[Choice]]:
    """Lay out the flips that stock leaves to the CPU, free of the limit on SRAM's growth.

    That limit is relative to stock's delegate, which does not hold these flips.
    """

    def has_one(values: Iterable[Value]) -> bool:
        flips = (value for value in values if value.op == "FLIP")
        return not all(costs.target.accepts(len(flip.shape), flip.args[1]) for flip in flips)

    def pick(_: Network, offers: Offers) -> list[Choice]:
        return [best for best, *_ in offers if has_one(best.match.values)]

    if costs.target.max_scratch < math.inf or not has_one(in_order(results)):
        return results, []
    return _search(results, costs, pick, _LAYOUTS)


def _within_limits(results: Sequence[Value], costs: CostModel) -> Outcome:
    stages = ETHOS_U_STAGES if costs.target.vela_flags else _STAGES
    rewritten, choices = _search(results, costs, lambda _, offers: [o[0] for o in offers], stages)
    weights = sum(value.size for value in in_order(results) if value.op == CONSTANT)
    least = weights / _WEIGHTS_FOR_A_CYCLE if weights > _MANY_WEIGHTS else 0
    if sum(choice.saving for choice in choices) <= least * bool(costs.target.vela_flags):
        return Outcome(results)
    stock, cost = costs.measure(results), costs.measure(rewritten)
    fastest = Outcome(rewritten, choices, cost, stock) if cost.cycles < stock.cycles else None
    if fastest and costs.allows(cost, stock):
        return fastest
    guard = _Guard(costs, stock)
    return Outcome(*_search(results, costs, guard.pick, stages), guard.cost, stock, fastest)


def _search(
    results: Sequence[Value],
    costs: CostModel,
    pick: Callable[[Network, Offers], list[Choice]],
    stages: Sequence[Stage],
) -> tuple[Sequence[Value], list[Choice]]:
    choices: list[Choice] = []
    network = Network(results)
    for stage in stages:
        declined: set[object] = set()
        for _ in range(_ROUNDS):
            claimed: set[Value] = set()
            offers, is_waiting = Offers(), False
            for match in stage(network, costs.planner):
                if match.name in declined:
                    continue
                if not claimed.isdisjoint(match.values):
                    is_waiting = True
                elif gains := _gains(match, network, costs):
                    offers.append(gains)
                    claimed |= match.values
            if picked := pick(network, offers):
                network = Network(_with(picked, network))
                choices += picked
            declined |= {best.match.name for best, *_ in offers} - {c.match.name for c in picked}
            if not is_waiting:
                break
    return network.results, choices


def _with(choices: Iterable[Choice], network: Network) -> list[Value]:
    changes = {old: new for choice in choices for old, new in choice.candidate.replacements.items()}
    return substitute(network.results, changes)


class _Guard:
    """Picks only what Vela has shown to keep the whole delegate within its limits."""

    def __init__(self, costs: CostModel, stock: Cost) -> None:
        self.cost = self._stock = stock
        self._costs = costs
        self._checks = 0

    def pick(self, network: Network, offers: Offers) -> list[Choice]:
        offers = [
            kept for candidates in offers if (kept := list(filter(self._may_fit, candidates)))
        ]
        if not offers or self._passes(best := [first for first, *_ in offers], network):
            return best if offers else []
        # The repeated blocks of a network stand or fall together, which saves checks.
        alike = defaultdict[tuple[Cost, Cost], Offers](list)
        for candidates in sorted(offers, key=lambda candidates: -candidates[0].saving):
            alike[candidates[0].before, candidates[0].after].append(candidates)
        picked: list[Choice] = []
        for group in alike.values():
            fastest = [candidates[0] for candidates in group]
            smallest = [
                min(candidates, key=lambda choice: choice.after.sram) for candidates in group
            ]
            trials = [fastest] * (len(alike) > 1) + [smallest] * (smallest != fastest)
            picked += next((t for t in trials if self._passes([*picked, *t], network)), [])
        return picked

    def _may_fit(self, choice: Choice) -> bool:
        before, after = choice.before, choice.after
        grows = after.sram > before.sram or after.scratch > before.scratch
        return not grows or self._costs.allows(after, self._stock)

    def _passes(self, choices: list[Choice], network: Network) -> bool:
        self._checks += 1
        if self._checks > _CHECKS:
            return False
        cost = self._costs.measure(_with(choices, network))
        if passes := cost.cycles < self.cost.cycles and self._costs.allows(cost, self._stock):
            self.cost = cost
        return passes


def _gains(match: Match, network: Network, costs: CostModel) -> list[Choice]:
    if not (candidates := list(match.candidates())):
        return []
    excerpt = Excerpt(match, network)
    present = excerpt.results()
    before, inputs = costs.price(present), _inputs(present)
    choices = []
    for candidate in candidates:
        # Vela drops an input that nothing reads, and the runtime binds inputs by position.
        if _inputs(results := excerpt.results(candidate)) == inputs:
            choices.append(Choice(match, candidate, before, costs.price(results)))
    gains = (choice for choice in choices if choice.after.cycles < before.cycles * (1 - _MARGIN))
    return sorted(gains, key=lambda choice: (choice.after.cycles, choice.after.sram))


def _inputs(results: Sequence[Value]) -> set[Value]:
    return {value for value in in_order(results) if value.op == INPUT}
