"""Attention and matrix products, without the CPU kernels that stock leaves in them.

scaled_dot_product_attention  ->  bmm, softmax, bmm, with no guard against fully masked rows
matmul of equal batches       ->  bmm, with no `expand` before it
matmul with a constant        ->  a linear layer, or bmm with the constant expanded beforehand
"""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from core_dimorder.graph import arguments, is_same, is_static, rank, shape
from core_dimorder.rewrites.convolutions import may_be_replaced
from core_dimorder.rules.checks import require, rule
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Rewrite
from core_dimorder.xnnpack.rules.forecasts import require_finite, require_support, reshape

aten = torch.ops.aten


def _stacked(x: Tensor) -> Tensor:
    """The matrices of `x` in one batch."""
    return x if x.dim() == 3 else reshape(x, (math.prod(x.shape[:-2]), *x.shape[-2:]))


def batched_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, for equal batches."""
    product = torch.bmm(_stacked(a), _stacked(b))
    return product if a.dim() == 3 else reshape(product, (*a.shape[:-1], b.shape[-1]))


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """Attention in which every row sees some key. As in PyTorch, it is computed in float32."""
    q, k, v = (
        _stacked(x) if x.dtype == torch.float32 else _stacked(x).float()
        for x in (query, key, value)
    )
    scores = torch.bmm(q * scale, k.permute(0, 2, 1))
    if bias is not None:
        scores = _stacked(reshape(scores, (*query.shape[:-1], key.shape[-2])) + bias)
    result = torch.bmm(scores.softmax(-1), v)
    result = result if query.dtype == torch.float32 else result.to(query.dtype)
    return result if query.dim() == 3 else reshape(result, (*query.shape[:-1], value.shape[-1]))


def _have_equal_batches(*operands: Node) -> bool:
    first = operands[0]
    return rank(first) >= 3 and all(
        rank(other) == rank(first) and all(map(is_same, shape(first)[:-2], shape(other)[:-2]))
        for other in operands
    )


@rule("matmul", aten.matmul.default)
def matmul(node: Node, context: Context, *, x: Any, other: Any) -> Rewrite | None:
    if rank(node) < 3 or min(rank(x), rank(other)) < 2:
        return None
    left, right = (context.stored(n) if may_be_replaced(n, context) else None for n in (x, other))
    if _have_equal_batches(x, other):
        replacement = partial(batched_product, x, other)
    elif right is not None and right.shape[:-2].numel() == 1 and rank(x) == rank(node):
        replacement = partial(F.linear, x, right.detach().flatten(0, -2).T.contiguous())
    elif left is not None and is_static(other) and shape(other)[:-2] == shape(node)[:-2]:
        expanded = left.detach().expand(*shape(node)[:-1], -1).contiguous()
        replacement = partial(batched_product, expanded, other)
    else:
        return None
    require_support(node, dynamic=True)
    return Rewrite("rewritten with no copy of its operands", {node: replacement})


@rule("attention", aten.scaled_dot_product_attention.default)
def attention(node: Node, context: Context, *, dropout_p: float, scale: Any) -> Rewrite:
    query, key, value, mask, _, is_causal, *_ = arguments(node).values()
    require(not dropout_p, "it has dropout")
    same_batches = _have_equal_batches(query, key, value)
    require(same_batches, "its queries, keys and values have different batches")
    bias = _bias(mask, query, key, context) if mask is not None or is_causal else None
    require_support(node, dynamic=True, operands=(query, key, value))
    require_finite(query, context)  # An infinite query or key can hide a whole row.
    require_finite(key, context)
    if scale is None and isinstance(depth := shape(query)[-1], int):
        scale = depth**-0.5
    require(isinstance(scale, int | float), "its scale is known only at run time")
    return Rewrite(
        "rewritten without a guard against fully masked rows, since it has none",
        {node: partial(attend, query, key, value, bias, float(scale))},
    )


def _bias(mask: Node | None, query: Node, key: Node, context: Context) -> Tensor | None:
    """What `mask` adds to the scores, or with None, what the causal mask does."""
    sizes = shape(mask) if mask else (shape(query)[-2], shape(key)[-2])
    is_known = all(isinstance(n, int) for n in sizes) and (not mask or context.is_constant(mask))
    require(is_known, "its mask is known only at run time, and may hide a whole row")
    too_large = not mask and context.budget.why_not(4 * math.prod(sizes))
    require(not too_large, str(too_large))
    bias: Any = context.constant(mask) if mask else torch.ones(sizes, dtype=torch.bool).tril()
    bias = _without_repeats(bias)
    if bias.dtype == torch.bool:
        bias = torch.zeros(bias.shape).masked_fill(~bias, -math.inf)
    require(bias.isfinite().any(-1).all(), "its mask hides a whole row")
    return bias.detach().float().contiguous() if bias.any() else None


def _without_repeats(x: Tensor) -> Tensor:
    """The smallest tensor that broadcasts to `x`. A mask of padding is the same for every query."""
    for axis in range(x.dim()):
        first = x.narrow(axis, 0, min(1, x.shape[axis]))
        if torch.equal(x, first.expand_as(x)):
            x = first
    return x
