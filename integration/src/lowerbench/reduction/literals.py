"""Spell values as Python expressions, exactly."""

import base64
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

_LONGEST_LIST = 16

# What a file must define before it uses the expression of a tensor that `is_encoded`.
DECODER = """\
def decode(dtype, shape, text):
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=dtype).reshape(shape)
"""


def literal(value: Any, names: Mapping[Node, str]) -> str:
    """An operator's argument. A node goes by its entry in `names`, or else by its own name."""
    match value:
        case Node():
            return names.get(value, value.name)
        case tuple():
            return as_tuple(literal(part, names) for part in value)
        case list():
            return f"[{', '.join(literal(part, names) for part in value)}]"
        case float() if not math.isfinite(value):
            return f'float("{value}")'
        case torch.device():
            return f'torch.device("{value}")'
    return repr(value)


def as_tuple(parts: Iterable[str]) -> str:
    first, *others = list(parts) or [""]
    return f"({first},)" if first and not others else f"({', '.join([first, *others])})"


def is_encoded(tensor: Tensor) -> bool:
    return tensor.numel() > _LONGEST_LIST


def real(tensor: Tensor) -> str:
    """The tensor, with its values and its layout."""
    shape, dtype = list(tensor.shape), tensor.dtype
    flat = tensor.detach().flatten().clone(memory_format=torch.contiguous_format)
    if is_encoded(tensor):
        text = base64.encodebytes(flat.view(torch.uint8).numpy().tobytes()).decode()
        values = f'decode({dtype}, {shape}, """\n{text}""")'
    else:
        values = f"torch.tensor({literal(flat.tolist(), {})}, dtype={dtype}).reshape({shape})"
    # The strides of axes of size 1 count too, since ExecuTorch takes a dim order from them.
    strides = torch.empty_like(tensor, device="meta").stride()
    if strides == torch.empty(shape, device="meta").stride():
        return values
    return f"torch.empty_strided({shape}, {list(strides)}, dtype={dtype}).copy_({values})"
