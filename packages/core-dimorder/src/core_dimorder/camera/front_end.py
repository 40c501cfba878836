"""The rule for what a model does to a frame before its first layer, and where it applies."""

import math
from contextlib import suppress

import torch
from torch.fx import Node

from core_dimorder.camera.folding import Abilities, Folding, commutes
from core_dimorder.camera.frames import Frame
from core_dimorder.camera.planes import sum_of_planes
from core_dimorder.camera.probe import Probe
from core_dimorder.camera.steps import (
    CLAMPS,
    FOLDED,
    MAX_CHANNELS,
    SUMMED,
    Steps,
    is_arithmetic,
    is_marked,
    is_plane,
    readers,
    steps_after,
)
from core_dimorder.graph import (
    dtype,
    is_convolution,
    is_quantize,
    is_tensor,
    name_of,
    operand,
    rank,
    reachable,
    shape,
)
from core_dimorder.graph.fake_tensors import example
from core_dimorder.rewrites.finite import LAYERS
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Rewrite, Rule

# A smaller image is not taken for a frame.
_MIN_SIDES = {torch.uint8: MAX_CHANNELS + 1, torch.float32: 16}
# If the steps as a whole do not fold, so many shorter runs of them are tried.
_TRIES = 4
# The steps do something else, or PyTorch cannot differentiate them.
_OTHER_STEPS = (ValueError, RuntimeError, IndexError)
_ABRUPT = ("round", "floor", "ceil", "trunc", "sign", "reciprocal", "log", "sqrt", "rsqrt", "pow")


def fold_front_end(abilities: Abilities) -> Rule:
    """The rule for a backend that has `abilities`. It goes before its other rules."""

    def check(node: Node, context: Context) -> Rewrite | None:
        sources = (each for each in node.all_input_nodes if _is_source(each, node, context))
        return next(filter(None, (_rewrite(each, abilities, context) for each in sources)), None)

    return Rule("fold-front-end", None, check)


def _is_source(node: Node, reader: Node, context: Context) -> bool:
    """Whether `node` is an input or a clamp, in any shape, that `reader` is the first to read."""
    origin = operand(node) if name_of(node) in ("view", "reshape") else node
    if not (origin.op == "placeholder" or name_of(origin) in CLAMPS) or not is_tensor(node):
        return False
    if context.is_constant(node) or context.in_control_flow(node) or is_convolution(reader):
        return False
    # The rewrite leaves out the steps' writes, which the caller would see.
    is_written = origin.op == "placeholder" and context.is_written(node)
    return not is_written and reader is min(readers(node), default=None)


@torch.inference_mode(False)
@torch.enable_grad()  # For the probe.
def _rewrite(source: Node, abilities: Abilities, context: Context) -> Rewrite | None:
    def longest(start: Node, of_planes: bool = False) -> list[Steps]:
        runs = list(steps_after(start, context, of_planes=of_planes))[::-1]
        return [s for s in runs if abilities.precision == "int8" or _may_round(s)][:_TRIES]

    def frame_after(start: Node, channels_last: bool) -> Frame | None:
        for steps in longest(start):
            if start is source and _is_done(steps):
                return None
            with suppress(*_OTHER_STEPS):
                return Frame.of(steps, Probe(steps, context), channels_last)
        return None

    sizes = [1, 1, 1, *map(example, shape(source))][-3:]
    channels_last = sizes[2] <= MAX_CHANNELS and rank(source) > 2
    channels = sizes.pop(2 if channels_last else 0)
    for steps in longest(source, of_planes=True) if is_plane(source, context) else ():
        _, outputs, *sides = map(example, shape(steps.result))
        is_rgb = len(steps.sources) == 1 and channels > 2 and math.prod(sides) <= math.prod(sizes)
        if outputs == 3 and not is_rgb and not _is_done(steps):
            with suppress(*_OTHER_STEPS):
                return sum_of_planes(steps, Probe(steps, context), abilities.widen, abilities.mix)
    is_large = min(sizes) >= _MIN_SIDES.get(dtype(source), math.inf)
    if not (is_large and rank(source) <= 4 and channels <= MAX_CHANNELS):
        return None
    chain, start = list[Frame](), source
    while frame := frame_after(start, channels_last and not chain):
        chain.append(frame)
        start, *others = frame.steps.readers
        if others or not commutes(start, chain):
            break
    return Folding(chain, abilities, context).rewrite() if chain else None


def _is_done(steps: Steps) -> bool:
    """Whether this rule wrote `steps`. The end of a sum of planes, past its clamp, is not done."""
    marks = [FOLDED, SUMMED] if dtype(steps.sources[0]) == torch.uint8 else [FOLDED]
    return any(is_marked(node, mark) for node in steps.nodes for mark in marks)


def _may_round(steps: Steps) -> bool:
    """Whether `steps` may round otherwise. A threshold would show it, wherever a pixel ties."""

    def onward(node: Node) -> list[Node]:
        ends = is_convolution(node) or name_of(node) in LAYERS or is_quantize(node)
        return [] if ends else readers(node)

    ahead = (n for n in reachable(steps.readers, onward) if is_tensor(n) and not is_quantize(n))
    is_exact = [name_of(n) for n in steps.nodes if is_arithmetic(n)] in ([], ["div"])
    return is_exact or all(dtype(n).is_floating_point and name_of(n) not in _ABRUPT for n in ahead)
