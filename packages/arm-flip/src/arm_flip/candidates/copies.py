"""A part of a concat that has to be copied goes through a 1x1 convolution, which is faster."""

import functools
from collections.abc import Iterator

from arm_flip.candidates.matches import Candidate, Match
from arm_flip.candidates.plans import Planner, copy_by_convolution
from arm_flip.tosa.ir import CONSTANT, Network, Value
from arm_flip.tosa.layers import NARROW, Layer

# A smaller copy costs little more than starting an operator does.
_WORTH_A_CONVOLUTION = 4096


def copy_matches(network: Network, planner: Planner) -> Iterator[Match]:
    """Concats with parts that no operator can write in place."""

    def is_copied(part: Value) -> bool:
        in_place = network.only_user(part) and Layer.holding(part, network)
        return part.size >= _WORTH_A_CONVOLUTION and not in_place and part.op != CONSTANT

    for concat in network.values:
        is_image = concat.op == "CONCAT" and len(concat.shape) == 4 and concat.dtype in NARROW
        if is_image and (copied := list(filter(is_copied, concat.operands))):
            values = frozenset((concat, *(part for part in concat.operands if part.op == "SLICE")))
            yield Match("copy", concat, values, functools.partial(_by_convolutions, concat, copied))


def _by_convolutions(concat: Value, copied: list[Value]) -> Iterator[Candidate]:
    new = concat.reading(lambda part: copy_by_convolution(part) if part in copied else part)
    yield Candidate("copies through a 1x1 convolution", {concat: new})
