"""What stands between a pad and Core ML."""

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from core_dimorder.graph import dtype, is_tensor, operator_of
from core_dimorder.movement import Pad
from coreml_padfix._upstream import PAD_ENUM
from coreml_padfix.limits import ARGUMENT_TYPES, BYTES, MAX_RANK, NATIVE_AXES, is_empty, pads_axis

aten = torch.ops.aten

_WITHOUT_CONVERTER = {PAD_ENUM, aten.reflection_pad3d.default, aten.replication_pad3d.default}
_INT32 = torch.iinfo(torch.int32)


def why_unholdable(pad: Pad, *, any_rank: bool = False) -> str | None:
    """Why no form of `pad` can run on Core ML, or None if some form can."""
    x = pad.tensor
    if x.dim() > MAX_RANK and not any_rank:
        return f"Core ML holds tensors only up to rank {MAX_RANK}"
    if x.is_floating_point() and x.dtype not in ARGUMENT_TYPES:
        return f"Core ML has no {x.dtype}"
    if x.is_complex() and why_not_native(pad):
        return "coremltools has only its own pad for complex tensors"
    if x.dtype in BYTES and _comes_from_an_input(pad.x):
        return f"coremltools takes no input of {x.dtype}"
    if is_empty(x) or is_empty(pad.node.meta["val"]):
        return "Core ML has no empty tensors"
    if isinstance(pad.value, Node):
        return "Core ML needs the fill value to be a constant"
    if x.dtype == torch.int64 and not _INT32.min <= pad.value <= _INT32.max:
        return f"Core ML's integers have 32 bits, too few for {pad.value:.0f}"
    return None


def _comes_from_an_input(node: Node) -> bool:
    """Whether `node` got its type from an input, and not from a cast that Core ML can do."""
    while node.op != "placeholder":
        same = [n for n in node.all_input_nodes if is_tensor(n) and dtype(n) == dtype(node)]
        if not same:
            return False
        node = same[0]
    return True


def why_not_native(pad: Pad) -> str | None:
    """Why Core ML's own pad cannot do `pad` as it stands, or None if it can."""
    x = pad.tensor
    if pad.mode == "circular":
        return "Core ML has no circular mode"
    if not (x.is_floating_point() or x.is_complex()):
        return "Core ML pads only floats, and would round integers through fp16"
    if pad.is_symbolic and (x.dim() > 1 or pad.mode != "constant"):
        return "Core ML takes run-time amounts only at rank 1"
    for axis, (before, after) in pad.widths.items():
        if not (statically_known_true(before >= 0) and statically_known_true(after >= 0)):
            return "Core ML's pad takes no negative amounts"
        if not all(pads_axis(x, pad.mode, axis, amount) for amount in (before, after)):
            if axis < -NATIVE_AXES:
                return f"Core ML {pad.mode}s only the last two axes"
            return "Core ML replicates no more elements than the axis is sure to have"
    if operator_of(pad.node) in _WITHOUT_CONVERTER:
        return "coremltools has no converter for this operator"
    return None
