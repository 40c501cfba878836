"""The ways to run one step of a rearrangement, and the search for the cheapest sequence of them.

Vela runs a few transposes in one pass, and expands the others into as many as 15. Which are cheap
differs by accelerator, so each step is priced, and none is assumed to be fast.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch

from arm_flip.candidates.rearrangements import MAX_BLOCK, Rearrangement, Route, routes
from arm_flip.target import Target
from arm_flip.tosa.ir import CONSTANT, INPUT, Network, Value, cat
from arm_flip.tosa.layers import NARROW, add_up, as_image, pick_channels, rescale
from core_dimorder.graph import reachable

MAX_RANK = 6  # TOSA's limit.
ONE_PASS = 3  # Vela expands a transpose of more axes than this.
MAX_PARTS = 16
# The search prices at most this many steps for one rearrangement.
_BUDGET = 24
# Lower bounds on a transpose, in copies of the tensor. These only say what to price first.
_ON_U55, _ON_U85, _EXPANDED = 0.4, 1.4, 2.5
_SMALL = 2048
_SHORTEST_RUN = 8  # A copy of a shorter run of memory takes as long as a copy of this one.

Way = Callable[[Value, Rearrangement], Value]
Step = tuple[Way, Rearrangement]
Plan = tuple[Step, ...]


def by_transpose(x: Value, step: Rearrangement) -> Value:
    units = max(0, 4 - len(step.sizes))
    order = [*range(units), *(units + axis for axis in step.order)]
    return x.reshape([1] * units + step.sizes).permute(order)


def by_image_transpose(x: Value, step: Rearrangement) -> Value:
    """Transpose a matrix as NCHW to NHWC or back, with its longer side as the image."""
    rows, columns = step.sizes
    if rows < columns:
        return x.reshape((1, rows, *as_image(columns))).permute((0, 2, 3, 1))
    return x.reshape((1, *as_image(rows), columns)).permute((0, 3, 1, 2))


def by_slices(x: Value, step: Rearrangement, copy: Callable[[Value], Value] = lambda x: x) -> Value:
    """Swap two axes by slicing along the shorter one: (A, X, 2, C) -> cat of two (A, X, C)."""
    assert step.swap
    outer, first, second, inner = step.swap
    if second <= first:
        x = x.reshape((1, outer, first, second * inner))
        return cat([copy(x.narrow(3, index * inner, inner)) for index in range(second)], 2)
    x = x.reshape((1, outer, first * second, inner))
    return cat([copy(x.narrow(2, index * second, second)) for index in range(first)], 3)


def by_convolved_slices(x: Value, step: Rearrangement) -> Value:
    return by_slices(x, step, copy_by_convolution)


def by_convolution(x: Value, step: Rearrangement) -> Value:
    """Reorder each block as the channels of one pixel."""
    channels = step.inside(step.block)
    return pick_channels(x.reshape((1, *as_image(step.size // step.block), step.block)), channels)


def copy_by_convolution(x: Value) -> Value:
    """An Ethos-U copies about twice as fast through its multipliers as through its pooling unit."""
    return rescale(add_up(x, 1, 1), x.dtype)


_WORDS: dict[Way, str] = {
    by_transpose: "a transpose of merged axes",
    by_image_transpose: "a transpose of an image",
    by_slices: "a concat of slices",
    by_convolved_slices: "a concat of slices",
    by_convolution: "a 1x1 convolution",
}


def is_worth_planning(goal: Rearrangement) -> bool:
    """One pass over a small tensor costs little more than starting an operator does."""
    return len(goal.factors) > ONE_PASS or (goal.moves and goal.size >= _SMALL)


def describe(plan: Plan) -> str:
    return ", then ".join(_WORDS[way] for way, _ in plan) or "one operator"


def ways(step: Rearrangement, dtype: torch.dtype, one_pass: float) -> Iterator[tuple[Way, float]]:
    """Each way to run `step`, and a lower bound on its cost, in copies of the tensor.

    `one_pass` is that bound for a transpose which Vela does not expand.
    """
    if len(step.sizes) <= MAX_RANK:
        yield by_transpose, one_pass if len(step.sizes) <= ONE_PASS else _EXPANDED
    if len(step.sizes) == 2:
        yield by_image_transpose, one_pass
    if dtype in NARROW and step.block <= MAX_BLOCK:
        yield by_convolution, 0.5
    if (swap := step.swap) and min(swap[1:3]) <= MAX_PARTS:
        waste = max(1, _SHORTEST_RUN / swap[3])
        yield by_slices, waste
        if dtype in NARROW:
            yield by_convolved_slices, 0.5 * waste


@dataclass
class Planner:
    """Finds a cheap plan for a rearrangement. `cycles` prices a value, from inputs to result."""

    cycles: Callable[[Value], float]
    target: Target

    def __post_init__(self) -> None:
        self._copies: dict[torch.dtype, float] = {}
        self._prices: dict[tuple[Step, torch.dtype], float] = {}
        self._plans: dict[tuple[Rearrangement, torch.dtype], Plan] = {}

    def plan(self, goal: Rearrangement, dtype: torch.dtype) -> Plan:
        """The steps for `goal`. It is empty where one plain transpose should do the work."""
        if not self.target.vela_flags or not is_worth_planning(goal):
            return ()
        if (goal, dtype) not in self._plans:
            self._plans[goal, dtype] = self._search(goal, dtype)
        return self._plans[goal, dtype]

    def _cycles_to_copy_an_element(self, dtype: torch.dtype) -> float:
        if dtype not in self._copies:
            both = cat([Value(INPUT, (), (1, 32, 32, 16), dtype) for _ in range(2)], 1)
            self._copies[dtype] = self.cycles(both) / both.size
        return self._copies[dtype]

    def _search(self, goal: Rearrangement, dtype: torch.dtype) -> Plan:
        """Price a step of the most promising route, until no other route can beat it."""
        copy = goal.size * self._cycles_to_copy_an_element(dtype)
        one_pass = _ON_U55 if self.target.tosa_spec.is_U55_subset else _ON_U85
        bounds = {
            step: {way: copies * copy for way, copies in ways(step, dtype, one_pass)}
            for step in dict.fromkeys(step for route in routes(goal) for step in route)
        }

        def best(step: Rearrangement) -> tuple[float, Way]:
            known = ((self._prices.get(((w, step), dtype), h), w) for w, h in bounds[step].items())
            return min(known, key=lambda pair: pair[0], default=(math.inf, by_transpose))

        def cheapest_route() -> Route:
            cycles = {step: best(step)[0] for step in bounds}
            return min(routes(goal), key=lambda route: sum(map(cycles.__getitem__, route)))

        for _ in range(_BUDGET):
            plan = tuple((best(step)[1], step) for step in cheapest_route())
            unknown = next((step for step in plan if (step, dtype) not in self._prices), None)
            if unknown is None:
                return plan
            way, step = unknown
            x = Value(INPUT, (), (goal.size,), dtype)
            self._prices[unknown, dtype] = self.cycles(way(x, step))
        bounds = {step: dict.fromkeys(known, math.inf) for step, known in bounds.items()}
        return tuple((best(step)[1], step) for step in cheapest_route())


def rearrange(x: Value, goal: Rearrangement, shape: tuple[int, ...], plan: Plan = ()) -> Value:
    """`goal` on `x`, as one operator that later candidates can still see through."""
    if x.op == CONSTANT and (goal.moves or shape != x.shape):
        return x.holding(goal(x.data).reshape(shape))
    return x.then("REARRANGE", shape, goal, plan) if goal.moves else x.reshape(shape)


def spell_out(rearranged: Value) -> Value:
    """The operators of TOSA for a REARRANGE. Without a plan, it is one transpose."""
    x, goal, plan = rearranged.args
    for way, step in plan:
        x = way(x, step)
    return (x if plan else _directly(x, goal, rearranged.shape)).reshape(rearranged.shape)


def _directly(x: Value, goal: Rearrangement, shape: tuple[int, ...]) -> Value:
    """Keep the axes of `x` if they will do: an Ethos-U85 then transposes as it writes `x`."""
    axes = goal.axes(shape) if len(shape) == len(x.shape) else None
    own = Rearrangement.identity(x.size).axes(x.shape) or []
    dims: list[int] = []
    for factors in axes or []:
        dims += [axis for axis, each in enumerate(own) if each == factors and axis not in dims][:1]
    return x.permute(dims) if axes and len(dims) == len(shape) else by_transpose(x, goal)


def is_rearrangement(value: Value) -> bool:
    is_one = value.op in ("RESHAPE", "TRANSPOSE", "REARRANGE")
    return is_one and all(each.is_fixed for each in (value, *value.operands))


def rearrangements_of(values: Iterable[Value], network: Network) -> set[Value]:
    """All that reshapes and transposes alone make of `values`."""
    users = (user for value in values for user in network.users[value])
    first = filter(is_rearrangement, users)
    return set(reachable(first, lambda value: filter(is_rearrangement, network.users[value])))


def trace_back(
    value: Value, goal: Rearrangement | None = None
) -> tuple[Value, Rearrangement, list[Value]]:
    """Walk up from `value` through reshapes and permutes, for as long as they merge into one.

    Returns where the walk ends, the rearrangement from there to `goal(value)`, and what it passed.
    """
    goal, passed = goal or Rearrangement.identity(value.size), []
    while is_rearrangement(value):
        source = value.operands[0]
        if value.op != "RESHAPE":
            own = value.args[1]
            own = own if value.op == "REARRANGE" else Rearrangement.of(source.shape, own)
            both = own.then(goal)
            if both is None or len(both.factors) > MAX_RANK:
                break
            goal = both
        passed.append(value)
        value = source
    return value, goal, passed
