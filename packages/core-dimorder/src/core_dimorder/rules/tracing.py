"""Trace a replacement, written as plain torch code, into a small ATen graph."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx
from torch.fx.experimental.symbolic_shapes import guard_or_true


def trace(
    function: Callable[..., Any],
    operands: Sequence[object],
    like: object,
    *,
    may_alias: bool,
    fake_mode: Any,
) -> GraphModule:
    """Trace `function` on the fake `operands`, into a graph whose result can stand for `like`.

    The graph keeps composite operators such as `pad` and `conv2d` whole, as export does.
    """
    shape_env = fake_mode.shape_env
    # The shape environment belongs to the caller's program, so tracing must not add guards to it.
    with fake_mode, shape_env.suppress_guards() if shape_env else contextlib.nullcontext():
        examples = list(map(fresh, operands))
        forbidden = [] if may_alias else [value for value in examples if isinstance(value, Tensor)]

        def conformed(*values: object) -> object:
            return _conform(function(*values), like, forbidden)

        traced: GraphModule = make_fx(conformed, pre_dispatch=True)(*examples)
    traced.graph.eliminate_dead_code()
    return traced


def fresh(value: object) -> object:
    """Nodes can share one fake tensor, and the tracer tells operands apart by identity."""
    if not isinstance(value, Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)


def _conform(result: Any, like: Any, forbidden: Sequence[Tensor]) -> object:
    """Check `result` against `like`, and copy it if it must be contiguous or unshared."""
    if isinstance(like, list | tuple):
        return [_conform(*pair, forbidden) for pair in zip(result, like, strict=True)]
    if not isinstance(like, Tensor):
        return result
    # The sizes of `like` are not part of the trace, so the tracer must not see them compared.
    with disable_proxy_modes_tracing():
        same_sizes = _same_sizes(result, like)
        unpacked = same_sizes and like.is_contiguous() and not same_strides(result, like)
    if result.dtype != like.dtype or not same_sizes:
        raise ValueError(
            f"it gives {result.dtype} {tuple(result.shape)} "
            f"in place of {like.dtype} {tuple(like.shape)}"
        )
    aliased = any(result.untyped_storage() is other.untyped_storage() for other in forbidden)
    return result.clone(memory_format=torch.contiguous_format) if unpacked or aliased else result


def _same_sizes(result: Tensor, like: Tensor) -> bool:
    return result.dim() == like.dim() and all(
        guard_or_true(ours == theirs) for ours, theirs in zip(result.shape, like.shape, strict=True)
    )


def same_strides(result: Tensor, like: Tensor) -> bool:
    return all(
        not guard_or_true(size > 1) or guard_or_true(ours == theirs)
        for size, ours, theirs in zip(like.shape, result.stride(), like.stride(), strict=True)
    )
