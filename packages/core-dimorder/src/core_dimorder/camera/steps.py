"""The steps after a frame that may be linear: casts, moves, and arithmetic with constants."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.fx import Node

from core_dimorder._upstream import ASSERT_METADATA
from core_dimorder.graph import (
    DEQUANTIZE,
    arguments,
    dtype,
    is_cast,
    is_same,
    is_static,
    is_tensor,
    name_of,
    only_moves,
    operand,
    rank,
    reachable,
    shape,
)
from core_dimorder.rewrites.finite import is_finite
from core_dimorder.rules.context import Context

MAX_CHANNELS = 4
CLAMPS = ("clamp", "clip", "hardtanh")
#: For `Rewrite.custom`, so that folded steps get no second look.
FOLDED, SUMMED = {"front_end": "folded"}, {"front_end": "summed"}
_ARITHMETIC = "add sub rsub neg mul div true_divide sum mean matmul linear einsum batch_norm"
_ASSIGNMENTS = "zeros empty zeros_like empty_like new_zeros new_empty slice_scatter select_scatter"


@dataclass(frozen=True)
class Steps:
    """The `nodes` make one NCHW float image, `result`, of the `sources`."""

    sources: list[Node]
    nodes: list[Node]
    result: Node

    @property
    def readers(self) -> list[Node]:
        return [user for user in readers(self.result) if user not in self.nodes]


def readers(node: Node) -> list[Node]:
    """The users of `node`, less the checks that export adds."""
    return [user for user in node.users if user.target not in (ASSERT_METADATA, "_guards_fn")]


def is_arithmetic(node: Node) -> bool:
    return name_of(node) in _ARITHMETIC.split() and not arguments(node).get("training")


def is_marked(node: Node, mark: dict[str, str]) -> bool:
    return bool(mark.items() <= node.meta.get("custom", {}).items())


def is_plane(node: Node, context: Context) -> bool:
    """Whether `node` is an input of bytes, or a smooth resize such as that of a frame's chroma."""
    if not is_static(node) or context.is_constant(node):
        return False
    is_resize = name_of(node) == "upsample_bilinear2d" and dtype(node) == torch.float32
    is_bytes = node.op == "placeholder" and dtype(node) == torch.uint8
    return is_bytes or (is_resize and is_finite(node, context))


def _is_step(node: Node, of_planes: bool) -> bool:
    name = name_of(node)
    if "upsample_nearest" in name:  # Down by whole factors, it is a stride.
        sizes = zip(shape(operand(node)), shape(node), strict=True)
        return is_static(node) and (of_planes or all(is_same(a % b, 0) for a, b in sizes))
    if name in CLAMPS:
        return of_planes and None not in arguments(node).values() and dtype(node) == torch.float32
    if name == "conv2d":  # A matrix of colours.
        return of_planes and shape(arguments(node)["weight"]) == (3, 3, 1, 1)
    if is_tensor(node) and (is_arithmetic(node) or is_cast(node) or node.target is DEQUANTIZE):
        is_whole = not any(
            is_tensor(n) and dtype(n).is_floating_point for n in node.all_input_nodes
        )
        is_exact = is_whole and (is_cast(node) or name in ("add", "sub"))
        return dtype(node) == torch.float32 or (is_exact and dtype(node).itemsize > 1)
    if name == "copy":  # A write of floats into bytes truncates them, which the probe would miss.
        return dtype(node) in (torch.float32, dtype(arguments(node)["src"]))
    return only_moves(node) or name in _ASSIGNMENTS.split() or node.target is ASSERT_METADATA


def steps_after(source: Node, context: Context, *, of_planes: bool = False) -> Iterator[Steps]:
    """Each run of steps of which the rest of the model reads only one image, the shortest first.

    With `of_planes`, they may upsample and clamp, and other planes may join `source`.
    """

    def neighbours(node: Node) -> list[Node]:
        is_step = node is not source and _is_step(node, of_planes)
        before = [n for n in node.all_input_nodes if is_step and not context.is_constant(n)]
        return before + [user for user in node.users if _is_step(user, of_planes)]

    sources, nodes = list[Node](), list[Node]()
    for node in sorted(reachable([source], neighbours)):
        known = (n in sources or n in nodes or context.is_constant(n) for n in node.all_input_nodes)
        if node is source or (of_planes and is_plane(node, context)):
            sources.append(node)
        elif _is_step(node, of_planes) and all(known):
            nodes.append(node)
        else:
            continue
        # Other parts of the model may go on reading a source.
        read = [n for n in nodes or sources if any(user not in nodes for user in readers(n))]
        if source in sources and len(read) == 1 and is_tensor(read[0]) and rank(read[0]) == 4:
            steps = Steps(sources.copy(), nodes.copy(), read[0])
            if dtype(steps.result) == torch.float32 and all(user > node for user in steps.readers):
                yield steps
