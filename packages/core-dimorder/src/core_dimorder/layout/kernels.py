"""The operators whose CPU kernels are right in channels_last. Any other gets contiguous tensors.

A row holds for the portable kernel and for the optimized one, and a test runs it on the runtime.
"""

import operator
from typing import Any

from executorch.exir.delegate import executorch_call_delegate
from packaging.version import Version
from torch import Tensor
from torch.fx import Node

from core_dimorder._upstream import edge, pytree
from core_dimorder.graph import rank, tensor_of
from core_dimorder.graph.fake_tensors import evaluate
from core_dimorder.layout import delegates
from core_dimorder.layout.backends import backend
from core_dimorder.layout.boundary import user_inputs
from core_dimorder.layout.rewrite import CONVERTING
from core_dimorder.layout.strides import Layout, declared_layout, has_strides_of, restrided
from core_dimorder.versions import installed

__all__ = ["ELEMENTWISE", "REDUCTIONS", "SPATIAL"]

_FROM_1_6 = installed() >= Version("1.6")


def _aten(names: str) -> frozenset[object]:
    return frozenset(operator.attrgetter(name)(edge.aten) for name in names.split())


_QUANTIZED = edge.quantized_decomposed
QUANTIZATION = {_QUANTIZED.quantize_per_tensor.default, _QUANTIZED.dequantize_per_tensor.default}
# Cortex-M's own kernels for those two. They exist only once that backend has been imported.
_CORTEX_M = ("cortex_m.quantize_per_tensor.default", "cortex_m.dequantize_per_tensor.default")

# These walk memory from the first element to the last, which is right in any dim order that all
# operands share. When they broadcast they assume a contiguous result, so they must not.
ELEMENTWISE = (
    _aten(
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
    )
    | QUANTIZATION
)

# These index an image, their first operand, through its strides. Weights stay contiguous.
SPATIAL = _aten(
    """
    convolution.default max_pool2d_with_indices.default
    upsample_nearest2d.vec upsample_bilinear2d.vec
    """
    + ("constant_pad_nd.default" if _FROM_1_6 else "")  # Before, it is silently wrong.
)

# These read through strides and write a contiguous result. Before 1.6, `mean` rejects the layout.
REDUCTIONS = _aten("var.correction mean.default" if _FROM_1_6 else "var.correction")


def reads_by_strides(node: Node) -> bool:
    """Whether `node` takes its operand in either layout, and gives a contiguous result."""
    if node.target not in REDUCTIONS or tensor_of(node) is None:
        return False
    source = node.all_input_nodes[0]
    if (last := channels_last_value(source)) is None:
        return False
    result = evaluate(node, node.meta["val"].fake_mode, {source: last})
    return has_strides_of(result, Layout.CONTIGUOUS)


def _mixes_layouts(node: Node) -> bool:
    """From 1.6, each tensor of a 2-D or 3-D convolution may have either layout."""
    return _FROM_1_6 and node.target is edge.aten.convolution.default


def leading_weight(node: Node) -> Node | None:
    """The weight that, in channels_last, has `node` give channels_last from a contiguous image."""
    if not (_mixes_layouts(node) and shared_operands(node)):
        return None
    weight = node.all_input_nodes[1]
    if (last := channels_last_value(weight)) is None:
        return None
    result = evaluate(node, node.meta["val"].fake_mode, {weight: last})
    return weight if _is_channels_last(result) else None


def shared_operands(node: Node) -> list[Node]:
    """The operands that the table lets `node` read in channels_last. Its results then follow."""
    operands = [operand for operand in node.all_input_nodes if tensor_of(operand) is not None]
    is_flat_delegate = _is_flat_delegate(node)
    if is_flat_delegate:
        operands = [operand for operand in operands if operand.meta["val"].dim() > 0]
    if not operands or "val" not in node.meta:
        return []
    axes = rank(operands[0])
    if node.target in SPATIAL:
        is_image = axes == 4 or (axes == 5 and _mixes_layouts(node))
        return operands[:1] if is_image and node.args[0] not in node.args[1:] else []
    if axes in (4, 5) and (_is_flat_kernel(node) or is_flat_delegate):
        # As written: tracing takes a symbolic size to be above 1, but it can broadcast at run time.
        shapes = {str(operand.meta["val"].shape) for operand in operands}
        return operands if len(shapes) == 1 else []
    return []


def channels_last_result(node: Node, fake_mode: Any) -> Any:
    """The value of `node` in channels_last, or None if it cannot run so.

    The `.pte` takes each dim order from the strides that torch infers. On axes of size 1 those
    need not follow the operands', and a kernel rejects a result in another dim order.
    """
    given = {operand: channels_last_value(operand) for operand in shared_operands(node)}
    if not given or any(value is None for value in given.values()):
        return None
    if node.target in CONVERTING:
        return channels_last_value(node)
    if node.target is executorch_call_delegate:
        given[node.all_input_nodes[0]] = delegates.lowered_module(node)
    result = evaluate(node, fake_mode, given)
    return result if all(map(_is_channels_last, pytree.tree_leaves(result))) else None


def channels_last_value(node: Node) -> Tensor | None:
    """The value of `node` restrided, or None if the `.pte` would not call that channels_last."""
    if node.meta["val"].dim() not in (4, 5):
        return None
    value = restrided(node.meta["val"], Layout.CHANNELS_LAST)
    return value if _is_channels_last(value) else None


def _is_channels_last(value: Tensor) -> bool:
    last = Layout.CHANNELS_LAST
    return declared_layout(value) is last and has_strides_of(value, last)


def _is_flat_kernel(node: Node) -> bool:
    name = getattr(node.target, "__name__", None)
    return node.target in ELEMENTWISE or node.target in CONVERTING or name in _CORTEX_M


def _is_flat_delegate(node: Node) -> bool:
    """Whether `node` calls a delegate that runs in any layout: elementwise, but for scalars."""
    if node.target is not executorch_call_delegate:
        return False
    lowered = delegates.lowered_module(node)
    program = lowered.original_module
    inputs = user_inputs(program)
    return backend(lowered.backend_id).is_flat and all(
        inner in inputs or inner.meta["val"].numel() == 1
        if inner.op == "placeholder"
        else inner.op == "output" or inner.target in ELEMENTWISE
        for inner in program.graph.nodes
    )
