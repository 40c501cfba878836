"""Norms as means and products. Their CPU kernels are slow, and each splits the delegate.

instance_norm(x), group_norm(x)  ->  products, with the means of each channel's pixels
layer_norm(x)                    ->  products, with linear layers for the means
permute, layer_norm, permute     ->  products, with 1 x 1 convolutions for the means over channels
"""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from core_dimorder.graph import arguments, dtype, is_dequantize, name_of, operand, shape
from core_dimorder.rewrites import norms
from core_dimorder.rewrites.finite import FROM_A_NORM
from core_dimorder.rules.checks import require, rule
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Refusal, Rewrite
from core_dimorder.xnnpack.rules.forecasts import (
    SHORT_RUN,
    Cpu,
    arrives_in_nhwc,
    require_delegated_neighbour,
    require_support,
    reshape,
)

aten = torch.ops.aten

# A sum of this many pixels in float32 keeps five digits.
_SHORT_SUM = 1024
# The CPU's layer norm uses vectors only on rows that are longer than these.
_ROWS = range(24, 256)
_MIN_CHANNELS = 8


def exact_mean(x: Tensor) -> Tensor:
    """The mean of each channel of an image.

    XNNPACK adds the pixels one after another, which loses three digits over a photograph. So the
    sums are kept short, or their error is measured and added back.
    """
    height, width = x.shape[2:]
    if isinstance(height, int) and isinstance(width, int):
        if height * width <= _SHORT_SUM:
            return norms.mean_of_pixels(x)
        run = max(n for n in range(1, _SHORT_SUM + 1) if max(height, width) % n == 0)
        if run > 1:
            x = F.avg_pool2d(x, (run, 1) if height > width else (1, run))
    rough = norms.mean_of_pixels(x)
    return rough + norms.mean_of_pixels(x - rough)


def group_mean(x: Tensor, groups: int) -> Tensor:
    """For each channel of an image, the mean of its group."""
    means = exact_mean(x).reshape(-1, groups, x.shape[1] // groups, 1)
    if groups == 1:
        return norms.mean_of_pixels(means)
    # The product with zero spreads each mean over its group, since XNNPACK has no `expand`.
    return (means * 0.0 + norms.mean_of_pixels(means)).reshape(-1, x.shape[1], 1, 1)


def by_layers(x: Tensor, weight: Tensor, bias: Tensor, eps: float, averages: Tensor) -> Tensor:
    """Layer norm over the last axis if `averages` is one row, and over axis 1 if it is a kernel."""
    if averages.dim() == 4:
        return norms.by_means(x, weight, bias, eps, partial(F.conv2d, weight=averages))
    rows, mean = reshape(x, (-1, x.shape[-1])), partial(F.linear, weight=averages)
    return reshape(norms.by_means(rows, weight, bias, eps, mean), x.shape)


def _require_wide_image(node: Node, context: Context[Cpu]) -> None:
    """On Arm, XNNPACK's arithmetic spends much of a short row of channels on reaching the next."""
    least = SHORT_RUN
    if context.target != "x86":
        is_large = not statically_known_true(math.prod(shape(node)[2:]) <= _SHORT_SUM)
        is_grouped = name_of(node) == "group_norm"
        # Stock transposes a quantized image as bytes, which leaves less to gain.
        least += SHORT_RUN * ((is_large or is_grouped) + is_dequantize(operand(node)))
    is_wide = statically_known_true(shape(node)[1] >= least)
    require(is_wide, f"the CPU kernel is faster below {least} channels")
    require(arrives_in_nhwc(operand(node)), "with no convolution before it, the CPU is faster")
    require_support(node, dynamic=True)


def _require_float32(node: Node) -> None:
    is_float32 = all(dtype(each) == torch.float32 for each in node.all_input_nodes)
    require(is_float32, "its squares could overflow in any type but float32")


@rule("instance-norm", aten.instance_norm.default)
def instance_norm(node: Node, context: Context[Cpu]) -> Rewrite | Refusal | None:
    answer = norms.check(node, context, exact_mean)
    if isinstance(answer, Rewrite):
        _require_wide_image(node, context)
    return answer


@rule("group-norm", aten.group_norm.default)
def group_norm(node: Node, context: Context[Cpu]) -> Rewrite:
    x, groups, weight, bias, eps, _ = arguments(node).values()
    _require_float32(node)
    _require_wide_image(node, context)
    replacement = partial(norms.by_means, x, weight, bias, eps, partial(group_mean, groups=groups))
    return Rewrite("rewritten as means and products", {node: replacement}, custom=FROM_A_NORM)


def _permutes(node: Node, order: list[int]) -> bool:
    axes = arguments(node)["dims"] if node.target is aten.permute.default else []
    return [axis % 4 for axis in axes] == order


@rule("layer-norm", aten.layer_norm.default)
def layer_norm(node: Node, context: Context) -> Rewrite | None:
    x, axes, weight, bias, eps, _ = arguments(node).values()
    (*others, size), (after, *readers) = shape(x), node.users
    if len(axes) != 1 or not isinstance(size, int):
        return None
    averages, result = torch.full((1, size), 1 / size), node
    is_between = _permutes(x, [0, 2, 3, 1]) and _permutes(after, [0, 3, 1, 2])
    if is_between and not readers and len(x.users) == 1 and arrives_in_nhwc(operand(x)):
        require(size >= _MIN_CHANNELS, f"the CPU kernel is faster below {_MIN_CHANNELS} channels")
        x, averages, result = operand(x), averages[..., None, None], after
    elif statically_known_true(math.prod(others) < 8):
        return None
    else:
        require(size in _ROWS, f"the CPU is faster outside {_ROWS[0]} to {_ROWS[-1]} channels")
        dynamic = sum(not isinstance(n, int) for n in others)
        require(dynamic <= 1, "XNNPACK reshapes only one dynamic size")
        require_delegated_neighbour(node)
    _require_float32(node)
    require_support(node, dynamic=True)
    form = {result: partial(by_layers, x, weight, bias, eps, averages)}
    return Rewrite("rewritten as means and products", form, origin=node, custom=FROM_A_NORM)
