"""Fold a batch norm into the convolution before it, where PyTorch's own folding fails.

    batch_norm(conv_transpose(x, weight, groups=g))  ->  conv_transpose(x, weight', bias', groups=g)

PyTorch's own folding takes axis 1 of that weight for all the output channels, where it holds those
of one group. So XNNPACK's backend and torchao's `prepare_pt2e` raise on this pair.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from core_dimorder.graph import (
    arguments,
    dtype,
    is_convolution,
    name_of,
    operand,
    operator_of,
    rank,
)
from core_dimorder.rules.checks import require, rule
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Rewrite

_TENSORS = ("weight", "bias", "running_mean", "running_var")


def scale_and_shift(norm: Node, context: Context) -> tuple[Tensor, Tensor] | None:
    """What a batch norm does to each channel, in float64, if that is the same on every run."""
    given = arguments(norm)
    tensors = [given[name] for name in _TENSORS]
    if given["training"] or not all(context.is_constant(t) for t in tensors if t is not None):
        return None
    values = map(context.constant, tensors)
    weight, bias, mean, variance = (t if t is None else t.detach().double() for t in values)
    assert mean is not None
    assert variance is not None
    scale = (variance + given["eps"]).rsqrt() * (1 if weight is None else weight)
    return scale, (0 if bias is None else bias) - mean * scale


@rule("fold-norm", torch.ops.aten.batch_norm.default)
def fold_norm(node: Node, context: Context, *, x: Node) -> Rewrite | None:
    is_grouped = _is_transposed(x) and arguments(x)["groups"] > 1
    return _folded(node, x, context) if is_grouped and len(x.users) == 1 else None


@rule("fold-norm", torch.ops.aten.batch_norm.default)
def fold_repeated_norm(node: Node, context: Context, *, x: Node, training: bool) -> Rewrite | None:
    """If a layer without a bias is called twice, torchao gives only one call the norm's."""
    if training or not is_convolution(x) or arguments(x)["bias"] or len(x.users) > 1:
        return None
    weight = arguments(x)["weight"]
    calls = [n for n in node.graph.find_nodes(op="get_attr") if n.target == weight.target]
    return _folded(node, x, context) if sum(len(n.users) for n in calls) > 1 else None


def norm_as_convolution(node: Node, context: Context, *, is_needed: bool) -> Rewrite | None:
    """A batch norm as a depthwise convolution of its own."""
    if context.is_constant(node) or not (norm := scale_and_shift(node, context)):
        return None
    scale, shift = (each.to(dtype(node)) for each in norm)
    kernel = scale.view(-1, *[1] * (rank(node) - 1))
    call = partial(
        getattr(torch, f"conv{rank(node) - 2}d"), operand(node), kernel, shift, groups=len(scale)
    )
    return Rewrite("rewritten as a depthwise convolution", {node: call}, is_needed=is_needed)


@rule("fold-norm", torch.ops.aten.batch_norm.default)
def keep_norm_apart(node: Node, context: Context, *, x: Node) -> Rewrite | None:
    """torchao folds a norm into a convolution even if others read that convolution too."""
    is_shared = is_convolution(x) and len(x.users) > 1
    return norm_as_convolution(node, context, is_needed=True) if is_shared else None


def _is_transposed(node: Node) -> bool:
    return name_of(node).startswith("conv_transpose") or bool(arguments(node).get("transposed"))


def _folded(node: Node, x: Node, context: Context) -> Rewrite:
    given = arguments(x)
    weight: Any = context.constant(given["weight"])
    bias: Any = context.constant(given["bias"]) if given["bias"] else torch.zeros(())
    norm: Any = scale_and_shift(node, context)
    require(all(each is not None for each in (weight, bias, norm)), "its tensors are not constant")
    scale, shift = norm
    by_group = weight.unflatten(0, (given["groups"], -1))
    outputs = (1, -1) if _is_transposed(x) else (-1, 1)
    factors = scale.view(given["groups"], *outputs, *[1] * (weight.dim() - 2))
    given["weight"] = (by_group * factors).flatten(0, 1).to(weight.dtype).detach()
    given["bias"] = (bias * scale + shift).to(weight.dtype).detach()
    reason = "folded into its convolution, which PyTorch's own folding fails on"
    call = partial(operator_of(x), *given.values())
    # In the norm's place, the convolution would see what has been written to its operand since.
    is_stale = context.is_written(operand(x), after=x)
    return Rewrite(
        reason, {x: call, node: x} if is_stale else {node: call}, origin=x, is_needed=True
    )
