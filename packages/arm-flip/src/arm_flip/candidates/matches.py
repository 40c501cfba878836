"""A match is a part of a delegate that may be slow. Its candidates are other ways to compute it.

What a candidate costs depends on its neighbours: an Ethos-U85 reverses or transposes for free as it
writes a convolution's result, and any Ethos-U can write that result straight into a concat. So a
candidate is priced in an excerpt, which is the match with the operators next to it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch

from arm_flip.tosa.ir import CONSTANT, INPUT, Network, Value, substitute
from arm_flip.tosa.layers import Layer

# Vela fuses TOSA's arithmetic in int32 with the rescales around it, up to this many operators away.
_FUSED_DEPTH = 2


@dataclass(frozen=True)
class Candidate:
    """Each value in `replacements` gives way to one with the same bits."""

    reason: str
    replacements: Mapping[Value, Value]


@dataclass(frozen=True)
class Match:
    """`values` are all that a candidate may replace or leave unused. A finding names `blamed`."""

    rule: str
    blamed: Value
    values: frozenset[Value]
    candidates: Callable[[], Iterable[Candidate]]

    @property
    def name(self) -> object:
        """Identifies this match even after the operators before it have been replaced."""
        return self.blamed.origin, self.blamed.shape


class Excerpt:
    """A match and its neighbours as a graph of their own, small enough to price quickly."""

    def __init__(self, match: Match, network: Network) -> None:
        kept = _with_neighbours(match.values, network)
        self._results = network.leaving(kept)
        self._inputs = {
            operand: Value(INPUT, (), operand.shape, operand.dtype, meta=operand.meta)
            for value in kept
            for operand in value.operands
            if operand not in kept and operand.op not in (INPUT, CONSTANT)
        }

    def results(self, candidate: Candidate | None = None) -> list[Value]:
        return substitute(
            self._results, {**self._inputs, **(candidate.replacements if candidate else {})}
        )


def _with_neighbours(values: frozenset[Value], network: Network) -> set[Value]:
    kept = set(values)
    for value in values:
        kept.update(_beyond_reshapes(value, lambda each: each.operands))
        kept.update(_beyond_reshapes(value, lambda each: network.users[each]))
    for _ in range(_FUSED_DEPTH):
        for value in list(kept):
            kept.update(each for each in value.operands if each.dtype == torch.int32)
            kept.update(network.users[value] if value.dtype == torch.int32 else ())
    for value in list(kept):
        kept.update(layer.steps if (layer := Layer.holding(value, network)) else ())
    return {value for value in kept if value in values or _is_worth_compiling(value)}


def _is_worth_compiling(neighbour: Value) -> bool:
    """A transpose that Vela expands fuses with nothing, and can take it tenths of a second."""
    is_expanded = neighbour.op == "TRANSPOSE" and len(neighbour.shape) > 4
    return not is_expanded and neighbour.op not in (INPUT, CONSTANT)


def _beyond_reshapes(value: Value, step: Callable[[Value], Iterable[Value]]) -> Iterator[Value]:
    for other in step(value):
        yield other
        if other.op == "RESHAPE":
            yield from _beyond_reshapes(other, step)
