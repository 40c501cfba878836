"""The private names of torch that the reduction uses."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "is_torch_operator", "size_bounds"]


def is_torch_operator(target: Any) -> bool:
    """Whether `target` is found under `torch.ops`."""
    return isinstance(target, torch._ops.OperatorBase)


def size_bounds(size: int | torch.SymInt) -> tuple[int, int | None] | None:
    """The range of a size that follows the inputs' sizes. None if it is fixed, or set by data."""
    if not isinstance(size, torch.SymInt) or not size.node.has_hint() or size.node.expr.is_number:
        return None
    environment: Any = size.node.shape_env
    bounds = environment.bound_sympy(size.node.expr)
    lower = max(0, int(bounds.lower)) if bounds.lower.is_Integer else 0
    return lower, int(bounds.upper) if bounds.upper.is_Integer else None
