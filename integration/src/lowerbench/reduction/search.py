"""Find the few items of a sequence that a failure needs, in a logarithmic number of tries.

It knows nothing of graphs. `fails` gets items in their original order, and is true of them all.
It is a generator, so that a try can tell of its progress; what it yields is passed on.
"""

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Event = TypeVar("Event")
Fails = Callable[[Sequence[Item]], Generator[Event, None, bool]]

# A failure that needs more items, such as an error that builds up over many layers, keeps the
# whole stretch between them. Picking out each one would take a linear number of tries.
MOST_PICKED = 8
_FEW = 3


def halve(
    items: Sequence[Item], fails: Fails[Item, Event]
) -> Generator[Event, None, Sequence[Item]]:
    """Go on with the first, the middle or the last half, for as long as one of them fails.

    The halves overlap, so that neighbours stay together. A try costs in proportion to its length,
    so all of them together cost at most about three tries of the whole.
    """
    size = (len(items) + 1) // 2
    spare = len(items) - size
    for start in (0, spare // 2, spare) if len(items) > _FEW else ():
        half = items[start : start + size]
        if (yield from fails(half)):
            return (yield from halve(half, fails))
    return items


def pick(
    items: Sequence[Item], fails: Fails[Item, Event]
) -> Generator[Event, None, Sequence[Item]]:
    """Bisect for the last item that is needed, then for the first, and so on inwards.

    The first bisection finds the shortest failing prefix, so the earlier of two faults wins.
    """
    needed: list[int] = []
    undecided = list(range(len(items)))

    def with_first(count: int) -> list[Item]:
        return [items[position] for position in sorted(needed + undecided[:count])]

    while undecided and len(needed) < MOST_PICKED:
        if (yield from fails(with_first(0))):
            return with_first(0)
        too_few, enough = 0, len(undecided)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            if (yield from fails(with_first(middle))):
                enough = middle
            else:
                too_few = middle
        needed.append(undecided[enough - 1])
        undecided = undecided[: enough - 1][::-1]
    return with_first(len(undecided))
