"""The minimum cut, against trying every assignment."""

import itertools

from hypothesis import given, settings, strategies

from core_dimorder.layout.cut import Flow, channels_last_side
from core_dimorder.layout.strides import Layout

OPERATORS = range(7)
ends = strategies.sampled_from([*OPERATORS, *OPERATORS, *Layout])
flows = strategies.builds(
    Flow,
    writer=ends,
    readers=strategies.lists(ends, min_size=1, max_size=3),
    nbytes=strategies.integers(0, 50),
    one_way=strategies.booleans(),
)


def cost(problem, chosen):
    """Bytes copied, number of copies and operators in channels_last, or None if not allowed."""
    last = {*chosen, Layout.CHANNELS_LAST}
    copied = []
    for flow in problem:
        choosers = set(flow.readers) - set(Layout)
        if flow.one_way and flow.writer not in last and choosers & last:
            return None
        if len({end in last for end in (flow.writer, *flow.readers)}) == 2:
            copied.append(flow.nbytes)
    return sum(copied), len(copied), len(last)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(strategies.lists(flows, min_size=1, max_size=12))
def test_the_cut_is_as_cheap_as_the_best_assignment(problem):
    subsets = (c for size in range(8) for c in itertools.combinations(OPERATORS, size))
    best = min(filter(None, (cost(problem, subset) for subset in subsets)))
    assert cost(problem, channels_last_side(problem)) == best
