"""What XNNPACK's partitioner and its layout pass will do with an ATen graph.

The rules run before either, so these are forecasts. A wrong one costs time and never numbers.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from operator import getitem
from typing import Any, Literal

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from core_dimorder._upstream import ASSERT_METADATA
from core_dimorder.graph import (
    dtype,
    is_same,
    is_static,
    is_tensor,
    name_of,
    operand,
    rank,
    reachable,
    shape,
)
from core_dimorder.rewrites.finite import is_finite
from core_dimorder.rules.checks import require
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Refusal, Rewrite, Rule

#: The kinds of CPU to tune for: any Arm core, one without SME, or x86.
Cpu = Literal["arm", "arm-neon", "x86"]

MAX_RANK = 6
MAX_CONCAT = 5
# On shorter runs of memory, a kernel spends its time on going from one run to the next.
SHORT_RUN = 16

# XNNPACK runs these in NHWC, keeps that layout through the next set, and takes the last as well.
_NEED_NHWC = "conv2d conv_transpose2d max_pool2d avg_pool2d adaptive_avg_pool2d upsample_bilinear2d"
_KEEP_LAYOUT = """add sub mul div neg abs exp log sqrt rsqrt sin cos maximum minimum relu relu6
    hardtanh clamp sigmoid silu gelu tanh hardswish leaky_relu elu prelu batch_norm instance_norm
    group_norm alias
    cat slice narrow pad dropout clone contiguous quantize_per_tensor dequantize_per_tensor"""
_OTHERS = """conv1d conv_transpose1d linear addmm mm bmm matmul scaled_dot_product_attention softmax
    hardsigmoid permute transpose t mT view reshape flatten unflatten pixel_shuffle
    pixel_unshuffle"""
NEED_NHWC, KEEP_LAYOUT = set(_NEED_NHWC.split()), set(_KEEP_LAYOUT.split())
DELEGATED = NEED_NHWC | KEEP_LAYOUT | set(_OTHERS.split())
# How many nodes a search for a convolution looks at, so that it takes constant time.
_HORIZON = 32


def where_it_pays(rule: Rule[Any]) -> Rule[Any]:
    """`rule`, passing by the nodes that XNNPACK will never run.

    Those are constants, which are folded, and the bodies of control flow, which stay on the CPU.
    """

    def check(node: Node, context: Context) -> Rewrite | Refusal | None:
        if not node.users or context.is_constant(node) or context.in_control_flow(node):
            return None
        return rule.check(node, context)

    return replace(rule, check=check)


def results_of(node: Node) -> list[Node]:
    """`node` itself, or the items that are read from it if it gives several tensors."""
    return [node] if is_tensor(node) else list(node.users)


def obstacle(node: Node, *, dynamic: bool = False, operands: Iterable[Node] = ()) -> str | None:
    """Why XNNPACK would not take a form of `node`, which may or may not suit `dynamic` sizes."""
    for value in [n for n in operands or node.all_input_nodes if is_tensor(n)] + results_of(node):
        if dtype(value) not in (torch.float32, torch.float16):
            return f"XNNPACK does not take {dtype(value)}"
        if not (dynamic or is_static(value)):
            return "XNNPACK needs static sizes here"
        if has_free_unbacked_symbols(value.meta["val"]):
            return "its sizes depend on the data"
        if not 0 < rank(value) <= MAX_RANK or any(is_same(size, 0) for size in shape(value)):
            return f"XNNPACK does not take a tensor of shape {shape(value)}"
    return None


def require_support(node: Node, *, dynamic: bool = False, operands: Iterable[Node] = ()) -> None:
    """Refuse `node` if there is an `obstacle`."""
    reason = obstacle(node, dynamic=dynamic, operands=operands)
    require(reason is None, str(reason))


def require_finite(x: Node, context: Context[Any]) -> None:
    """Refuse a form that would turn an infinity in `x` into NaN, or lose a NaN.

    Taps of zero do so, and XNNPACK fills a depthwise kernel with those. So do its `sqrt` and `exp`,
    and each layer turns a NaN into an infinity in float16, or in PyTorch's build of XNNPACK.
    """
    require(is_finite(x, context), "its operand may be infinite, which would change the result")


def can_slice(x: Node, axis: int) -> bool:
    """XNNPACK stores a slice's size on every axis, and at run time cuts it down to the tensor's.

    So the other axes may be dynamic if they have an upper bound, which is then what is stored.
    """
    return isinstance(shape(x)[axis], int) and all(
        statically_known_true(size < 2**31) for size in shape(x)
    )


def require_slices(node: Node, axes: Iterable[int]) -> None:
    """Refuse `node` unless XNNPACK can slice its operand along `axes`."""
    require_support(node, dynamic=True)
    require(all(can_slice(operand(node), axis) for axis in axes), "XNNPACK needs static sizes here")


def require_delegated_neighbour(node: Node) -> None:
    """Refuse `node` if delegating it would add a delegate between kernels of the CPU."""
    readers = [user for result in results_of(node) for user in result.users]
    sources = [operand(n) if n.target is getitem else n for n in node.all_input_nodes]
    names = {name_of(n) for n in (*sources, *readers) if n.target is not ASSERT_METADATA} - {""}
    joins_a_delegate = not names or names & DELEGATED
    require(joins_a_delegate, "its neighbours would stay off XNNPACK, so it would add a delegate")


def arrives_in_nhwc(node: Node) -> bool:
    def is_image(node: Node) -> bool:
        return is_tensor(node) and rank(node) == 4

    nearby = reachable(
        [node], lambda n: n.all_input_nodes if is_image(n) and name_of(n) in KEEP_LAYOUT else ()
    )
    return any(is_image(each) and _needs_nhwc(each) for each in islice(nearby, _HORIZON))


def _needs_nhwc(node: Node) -> bool:
    """A resize to a dynamic size runs on the CPU."""
    return name_of(node) in NEED_NHWC and (
        name_of(node) != "upsample_bilinear2d" or is_static(node)
    )


def reshape(x: Tensor, sizes: Sequence[int]) -> Tensor:
    """`x.reshape`. XNNPACK takes one dynamic size, if it is left to be inferred."""
    inferred = [size if isinstance(size, int) else -1 for size in sizes]
    # Where a reshape must copy, PyTorch decomposes it with the inferred size spelled out.
    x = x.contiguous() if -1 in inferred else x
    return x.reshape(inferred if inferred.count(-1) <= 1 else sizes)


def pixels(x: Tensor, *, from_nhwc: bool) -> Tensor:
    """An NCHW tensor as NHWC.

    Where XNNPACK already holds NHWC, it runs a plain permute as two transposes that cancel. With
    a batch of one, this other permute leaves the memory in order, and so does the way back.
    """
    batch, channels, height, width = x.shape
    is_free = from_nhwc and isinstance(batch, int) and batch == 1
    order = (2, 0, 3, 1) if is_free else (0, 2, 3, 1)
    return reshape(x.permute(order), (batch, height, width, channels))
