"""The operators whose CPU kernels are right in channels_last. Any other gets contiguous tensors.

A row holds for the portable kernel and for the optimized one, and a test runs it on the runtime.
"""

import operator
from typing import Any

from torch import Tensor
from torch.fx import Node

from core_dimorder._upstream import edge, pytree
from core_dimorder.layout.strides import (
    Layout,
    declared_layout,
    evaluate,
    has_strides_of,
    restrided,
    tensor_of,
)


def _aten(names: str) -> frozenset[object]:
    return frozenset(operator.attrgetter(name)(edge.aten) for name in names.split())


# These walk memory from the first element to the last, which is right in any dim order that all
# operands share. When they broadcast they assume a contiguous result, so they must not.
ELEMENTWISE = _aten(
    """
    abs.default acos.default acosh.default asin.default asinh.default atan.default atanh.default
    ceil.default cos.default cosh.default elu.default erf.default exp.default expm1.default
    floor.default gelu.default hardtanh.default isinf.default isnan.default leaky_relu.default
    log.default log10.default log1p.default log2.default logit.default neg.default
    reciprocal.default relu.default round.default rsqrt.default sigmoid.default sign.default
    sin.default sinh.default sqrt.default tan.default tanh.default trunc.default
    clamp.default clamp.Tensor where.self

    add.Tensor sub.Tensor mul.Tensor div.Tensor div.Tensor_mode atan2.default
    add.Scalar sub.Scalar mul.Scalar div.Scalar
    fmod.Tensor fmod.Scalar remainder.Tensor remainder.Scalar
    pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar maximum.default minimum.default

    eq.Tensor ne.Tensor ge.Tensor gt.Tensor le.Tensor lt.Tensor
    eq.Scalar ne.Scalar ge.Scalar gt.Scalar le.Scalar lt.Scalar
    logical_and.default logical_or.default logical_xor.default logical_not.default
    bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor bitwise_not.default
    bitwise_and.Scalar bitwise_or.Scalar bitwise_xor.Scalar
    """
) | {
    edge.quantized_decomposed.quantize_per_tensor.default,
    edge.quantized_decomposed.dequantize_per_tensor.default,
}

# These index an image, their first operand, through its strides. Weights stay contiguous.
SPATIAL = _aten(
    """
    convolution.default max_pool2d_with_indices.default
    upsample_nearest2d.vec upsample_bilinear2d.vec
    """
)

# These read any dim order and write the one that they are told to, so a cast converts for free.
LAYOUT_COPY = edge.dim_order_ops._to_dim_order_copy.default
CONVERTING = frozenset({LAYOUT_COPY, edge.dim_order_ops._clone_dim_order.default})


def shared_operands(node: Node) -> list[Node]:
    """The operands that the table lets `node` read in channels_last. Its results then follow."""
    operands = [operand for operand in node.all_input_nodes if tensor_of(operand) is not None]
    if not operands or "val" not in node.meta:
        return []
    first = operands[0].meta["val"]
    if node.target in SPATIAL:
        return operands[:1] if first.dim() == 4 and node.args[0] not in node.args[1:] else []
    if node.target in ELEMENTWISE | CONVERTING and first.dim() in (4, 5):
        # As written: tracing takes a symbolic size to be above 1, but it can broadcast at run time.
        shapes = {str(operand.meta["val"].shape) for operand in operands}
        return operands if len(shapes) == 1 else []
    return []


def channels_last_result(node: Node, fake_mode: Any) -> Any:
    """The value of `node` in channels_last, or None if it cannot run so.

    The `.pte` takes each dim order from the strides that torch infers. On axes of size 1 those
    need not follow the operands', and a kernel rejects a result in another dim order.
    """
    operands = shared_operands(node)
    if not operands:
        return None
    given = {op: restrided(op.meta["val"], Layout.CHANNELS_LAST) for op in operands}
    if node.target in CONVERTING:
        result = restrided(node.meta["val"], Layout.CHANNELS_LAST)
    else:
        result = evaluate(node, fake_mode, given)
    values = [*given.values(), *pytree.tree_leaves(result)]
    return result if all(map(_is_channels_last, values)) else None


def _is_channels_last(value: Tensor) -> bool:
    last = Layout.CHANNELS_LAST
    return has_strides_of(value, last) and declared_layout(value) is last
