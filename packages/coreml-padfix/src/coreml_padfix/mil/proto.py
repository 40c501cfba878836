"""Decode the types and the constants of serialized MIL."""

import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from coremltools.proto import MIL_pb2
from executorch.exir import schema
from torch import Tensor

from coreml_padfix._upstream import restore_elements_from_packed_bits
from coreml_padfix.mil.pte import Package

_PACKED_BITS = {"INT4": 4, "UINT1": 1, "UINT2": 2, "UINT3": 3, "UINT4": 4, "UINT6": 6}
# In a weight file: a marker, a type, and the size and the offset of the data.
_BLOB_HEADER = struct.Struct("<IIQQ")


def operations(block: Any) -> Iterator[Any]:
    """The operations of `block`, and of its branches and loops at any depth."""
    for operation in block.operations:
        yield operation
        for inner in operation.blocks:
            yield from operations(inner)


def is_constant(operation: Any) -> bool:
    """Whether Core ML knows the operation's result when it loads the program."""
    return bool(operation.type.startswith("const"))


def shape_of(value_type: Any) -> list[Any]:
    """The declared shape, with None for each size that is known only at run time."""
    return [
        size.constant.size if size.HasField("constant") else None
        for size in _tensor_type(value_type).dimensions
    ]


def agree(first: Sequence[int | None], second: Sequence[int | None]) -> bool:
    """Whether two shapes can be the same. None stands for any size."""
    return len(first) == len(second) and all(
        None in pair or pair[0] == pair[1] for pair in zip(first, second, strict=True)
    )


def fills(shape: Sequence[int | None], result: schema.Tensor) -> bool:
    """Whether a delegate's output of `shape` fits the tensor that the `.pte` has for it."""
    # A dynamic tensor declares only upper bounds, and Core ML returns a scalar with one axis.
    is_static = result.shape_dynamism == schema.TensorShapeDynamism.STATIC
    return agree(shape or [1], [size if is_static else None for size in result.sizes] or [1])


def dtype_of(value_type: Any) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, _dtype_name(value_type))
    return dtype


def decode(value: Any, package: Package) -> Tensor | str:
    """The constant that `value` holds, or points to in one of the package's weight files."""
    if value.HasField("blobFileValue"):
        weights = package.weights(value.blobFileValue.fileName)
        _, _, size, start = _BLOB_HEADER.unpack_from(weights, value.blobFileValue.offset)
        return _from_bytes(weights[start : start + size], value.type)
    field = value.immediateValue.tensor.WhichOneof("value")
    items = getattr(value.immediateValue.tensor, field).values
    if field == "strings":
        return str(items[0])
    if field == "bytes":
        return _from_bytes(items, value.type)
    return torch.tensor(list(items), dtype=dtype_of(value.type)).reshape(shape_of(value.type))


def _from_bytes(data: memoryview, value_type: Any) -> Tensor:
    shape, name = shape_of(value_type), _dtype_name(value_type)
    array = np.frombuffer(data, name)
    if bits := _PACKED_BITS.get(_mil_name(value_type)):
        array = restore_elements_from_packed_bits(array, bits, math.prod(shape), name == "int8")
    return torch.from_numpy(array.astype(name)).reshape(shape)


def _tensor_type(value_type: Any) -> Any:
    is_state = value_type.HasField("stateType")
    return (value_type.stateType.wrappedType if is_state else value_type).tensorType


def _mil_name(value_type: Any) -> str:
    return str(MIL_pb2.DataType.Name(_tensor_type(value_type).dataType))


def _dtype_name(value_type: Any) -> str:
    """The name that NumPy and torch share for the type; a byte, for the narrower integers."""
    name = _mil_name(value_type)
    return (name[:-1] + "8" if name in _PACKED_BITS else name).lower()
