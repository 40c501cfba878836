"""Arithmetic that takes an Ethos-U55 several times as long as it has to.

Vela runs a rescale as two passes in 32 bits unless it can fuse it. It cannot where the operands
have one scale, as in a softmax, or where Arm's backend hands one sum on to the next in 32 bits. And
it reads a constant that is broadcast from flash again for every pixel.

    (a * 2^19 - b * 2^19) * s  ->  (a - b) * (2^19 * s)
    a * s + total              ->  depthwise(a, ones) * s + total
    a * constant               ->  a * clamp(constant), which lies in SRAM
"""

import functools
import math
from collections.abc import Iterator

import torch

from arm_flip.candidates.matches import Candidate, Match
from arm_flip.candidates.plans import Planner, trace_back
from arm_flip.tosa.ir import CONSTANT, Network, Value
from arm_flip.tosa.layers import add_up, is_per_channel, is_widening


def rescale_matches(network: Network, planner: Planner) -> Iterator[Match]:
    for total in network.values:
        if total.op in ("ADD", "SUB") and (widened := list(filter(is_widening, total.operands))):
            user = network.only_user(total)
            narrowed = user if user and user.op == "RESCALE" and not is_per_channel(user) else None
            if narrowed and len(widened) == len(total.operands):
                candidates = functools.partial(_unscaled, total, narrowed)
            else:
                candidates, narrowed = functools.partial(_by_convolutions, total), None
            values = frozenset((total, *widened, narrowed or total))
            yield Match("rescale", total, values, candidates)


def _unscaled(total: Value, narrowed: Value) -> Iterator[Candidate]:
    scale, *others = {operand.args[2][0] for operand in total.operands}
    if not others and scale > 1 and math.frexp(scale)[0] == 0.5:  # Only a shift keeps every bit.
        plain = total.reading(lambda operand: _scaled(operand, operand.operands[0], 1 / scale))
        yield Candidate(
            "needs no scale on its operands", {narrowed: _scaled(narrowed, plain, scale)}
        )


def _scaled(rescale: Value, x: Value, factor: float) -> Value:
    _, dtype, (scale,), *zero_points = rescale.args
    return rescale.but(args=(x, dtype, [scale * factor], *zero_points))


def _by_convolutions(total: Value) -> Iterator[Candidate]:
    def convolved(operand: Value) -> Value:
        if not is_widening(operand) or len(operand.shape) != 4:
            return operand
        x, dtype, scales, zero_point, _ = operand.args
        if x.dtype != torch.int8:
            return operand
        return operand.but(args=(add_up(x, 1, 1, zero_point), dtype, scales, 0, 0))

    if (new := total.reading(convolved)) is not total:
        yield Candidate("widens its operands through a depthwise convolution", {total: new})


def constant_matches(network: Network, planner: Planner) -> Iterator[Match]:
    for result in network.values:
        for operand in result.operands if result.op in ("ADD", "SUB", "MUL") else ():
            widened, _, reshapes = trace_back(operand)
            is_stored = is_widening(widened) and trace_back(widened.operands[0])[0].op == CONSTANT
            if is_stored and 1 < widened.size < result.size:
                values = frozenset((result, widened, *reshapes))
                yield Match("constant", result, values, functools.partial(_in_sram, widened))


def _in_sram(widened: Value) -> Iterator[Candidate]:
    limits = torch.iinfo(widened.operands[0].dtype)
    copied = widened.reading(lambda x: x.then("CLAMP", x.shape, limits.min, limits.max))
    yield Candidate("reads its constant from SRAM", {widened: copied})
