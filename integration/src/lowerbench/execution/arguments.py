"""Values for the inputs that a `.pte` declares."""

from collections.abc import Sequence
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type
from torch import Tensor

from lowerbench.execution.dim_orders import from_memory, memory_of


def made_up(declared: Any) -> Any:
    """A value of the largest size. Integers may be indices, so they are zeros."""
    if not isinstance(declared, schema.Tensor):
        return next(iter(vars(declared).values()), None)
    return torch.rand(declared.sizes).to(get_scalar_type(declared.scalar_type))


def as_declared(given: Any, declared: Any) -> Any:
    if not isinstance(given, Tensor):
        return given
    return from_memory(memory_of(given, declared.dim_order), given.shape, declared.dim_order)


def is_unscaled(given: Any, wanted: Any) -> bool:
    """Whether the program has int8 where the model has floats."""
    return [getattr(x, "dtype", None) for x in (given, wanted)] == [torch.float32, torch.int8]


def misfit(given: Sequence[Any], declared: Sequence[Any]) -> str:
    """How the `given` inputs differ from the `declared` ones, or an empty string."""
    if len(given) == len(declared) and all(map(_fits, given, declared)):
        return ""
    wanted, got = (", ".join(map(_spell, side)) for side in (map(made_up, declared), given))
    return f"that takes ({wanted}), and this ({got})"


def _fits(given: Any, declared: Any) -> bool:
    wanted = made_up(declared)
    if not (isinstance(given, Tensor) and isinstance(wanted, Tensor)):
        return type(given) is type(wanted)
    is_static = declared.shape_dynamism == schema.TensorShapeDynamism.STATIC
    sizes = zip(given.shape, wanted.shape, strict=False)
    return (
        (given.dtype == wanted.dtype or is_unscaled(given, wanted))
        and given.dim() == wanted.dim()
        and all(size == bound if is_static else size <= bound for size, bound in sizes)
    )


def _spell(value: Any) -> str:
    is_tensor = isinstance(value, Tensor)
    return (
        f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
        if is_tensor
        else repr(value)
    )
