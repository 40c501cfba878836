"""Pool as PyTorch does where the last window hangs over the edge, or the divisor is given.

avg_pool(x, ceil_mode=True)     ->  avg_pool(x, ceil_mode=True, count_include_pad=False)
avg_pool(x, divisor_override=d) ->  avg_pool(x) * (window / d)
max_pool(x, 1, 2, ceil_mode=True) on an even size  ->  max_pool(x, 1, 2)

With `ceil_mode`, Core ML counts the overhang as padding, which PyTorch never does. On an axis
without padding it also keeps a last window that starts beyond the input, which PyTorch drops.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from core_dimorder import Context, Refusal, Rewrite, rule
from core_dimorder.graph import arguments, dtype, is_tensor, operand, operator_of, shape
from coreml_padfix.rules.repair import kept_out, repair
from coreml_padfix.rules.shorthands import POOLS


@dataclass(frozen=True)
class Axis:
    """The windows along one axis. A `size` of None is dynamic, and stands for the worst case."""

    size: int | None
    kernel: int
    stride: int
    padding: int
    ceil_mode: bool

    @property
    def overhang(self) -> int:
        """What to add after the axis, so that rounding down gives PyTorch's count of windows."""
        most = min(self.stride, self.kernel - self.padding) - 1 if self.ceil_mode else 0
        needed = self._rounding_up
        return most if self.size is None else needed * (needed <= most)

    @property
    def drops_a_window(self) -> bool:
        """Whether rounding up adds a window that starts beyond the input."""
        return self._rounding_up > self.overhang

    @property
    def _rounding_up(self) -> int:
        if not self.ceil_mode:
            return 0
        if self.size is None:
            return self.stride - 1
        return (self.kernel - self.size - 2 * self.padding) % self.stride


def _pad(x: Tensor, widths: Sequence[tuple[int, int]], value: float = 0) -> Tensor:
    amounts = sum(reversed(widths), ())
    return F.pad(x, amounts, value=value) if any(amounts) else x


def maximum(pool: Callable[..., Any], x: Tensor, axes: Sequence[Axis]) -> Any:
    kernel, stride, padding = zip(*((a.kernel, a.stride, a.padding) for a in axes), strict=True)
    return pool(_pad(x, [(0, axis.overhang) for axis in axes], -math.inf), kernel, stride, padding)


def average(
    pool: Callable[..., Tensor],
    x: Tensor,
    axes: Sequence[Axis],
    count_include_pad: bool,
    divisor: int | None,
) -> Tensor:
    kernel, stride, padding = zip(*((a.kernel, a.stride, a.padding) for a in axes), strict=True)

    def over_whole_windows(values: Tensor) -> Tensor:
        return pool(_pad(values, [(0, axis.overhang) for axis in axes]), kernel, stride, padding)

    if divisor is not None:
        return over_whole_windows(x) * (math.prod(kernel) / divisor)
    if not any(axis.overhang for axis in axes):
        return pool(x, kernel, stride, padding, False, count_include_pad)
    if count_include_pad:
        # Zeros that count become part of the input. What is still padding then does not count.
        x, padding = _pad(x, [(width, width) for width in padding]), (0,) * len(axes)
    if not any(axis.drops_a_window for axis in axes):
        return pool(x, kernel, stride, padding, True, False)
    return over_whole_windows(x) / over_whole_windows(torch.ones_like(x[:1, :1]))


def _axes(node: Node) -> list[Axis]:
    named = arguments(node)
    kernel, stride = named["kernel_size"], named["stride"] or named["kernel_size"]
    sizes = shape(operand(node))[-len(kernel) :]
    return [
        Axis(size if isinstance(size, int) else None, span, step, padding, named["ceil_mode"])
        for size, span, step, padding in zip(sizes, kernel, stride, named["padding"], strict=True)
    ]


def _cause(named: dict[str, Any], axes: Sequence[Axis]) -> str | None:
    if named.get("divisor_override") is not None:
        return "coremltools has no divisor_override"
    if named.get("count_include_pad") and any(axis.overhang for axis in axes):
        return "Core ML divides a window that hangs over the edge by the whole kernel's size"
    # coremltools spells a 3-D ceil_mode as padding, and drops no window on a dynamic axis.
    if any(
        axis.drops_a_window and (not axis.padding or (len(axes) == 3 and axis.size is None))
        for axis in axes
    ):
        return "Core ML keeps a last window that starts beyond the input"
    return None


@rule("exact-pooling", *POOLS)
def exact_pooling(node: Node, context: Context, *, x: Any) -> Rewrite | Refusal | None:
    pool, named = operator_of(node), arguments(node)
    if any(step > 1 for step in named.get("dilation", ())):
        return Refusal(kept_out(node, "Core ML's pooling has no dilation"))
    if not is_tensor(node) and any(item.args[1] == 1 and item.users for item in node.users):
        return Refusal(kept_out(node, "Core ML's pooling gives no indices"))
    if not dtype(x).is_floating_point:
        return None
    if (cause := _cause(named, axes := _axes(node))) is None:
        return None
    if "dilation" in named:
        form = partial(maximum, pool, x, axes)
    else:
        divisor = named.get("divisor_override")
        form = partial(average, pool, x, axes, named["count_include_pad"], divisor)
    return repair(node, "rewritten with PyTorch's windows and divisors", cause, form)
