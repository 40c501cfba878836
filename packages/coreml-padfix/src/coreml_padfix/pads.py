"""One description for every operator that pads, and what Core ML makes of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from coreml_padfix._upstream import aten_target, named_arguments
from coreml_padfix.decompositions import by_axis
from coreml_padfix.limits import BYTES, MAX_RANK, NATIVE_AXES, Size, has_type, pads_axis

aten = torch.ops.aten

# Each operator's mode, or None where that is an argument.
MODES: dict[object, str | None] = {
    aten.pad.default: None,
    aten._pad_enum.default: None,
    aten._pad_circular.default: "circular",
    aten.constant_pad_nd.default: "constant",
    aten.reflection_pad1d.default: "reflect",
    aten.reflection_pad2d.default: "reflect",
    aten.reflection_pad3d.default: "reflect",
    aten.replication_pad1d.default: "replicate",
    aten.replication_pad2d.default: "replicate",
    aten.replication_pad3d.default: "replicate",
}
_NUMBERED_MODES = ("reflect", "replicate", "circular", "constant")
_WITHOUT_CONVERTER = {
    aten._pad_enum.default,
    aten.reflection_pad3d.default,
    aten.replication_pad3d.default,
}
_INT32 = torch.iinfo(torch.int32)


@dataclass(frozen=True)
class Pad:
    """A call of one of `MODES`, in ATen or Edge form, as the arguments of `F.pad`."""

    node: Node
    x: Node
    amounts: list[int | Node]
    mode: str
    value: Any

    @classmethod
    def of(cls, node: Node) -> "Pad | None":
        if aten_target(node) not in MODES:
            return None
        arguments = named_arguments(node)
        x, amounts, *_ = arguments.values()
        mode = MODES[aten_target(node)] or arguments["mode"]
        mode = _NUMBERED_MODES[mode] if isinstance(mode, int) else mode
        return cls(node, x, list(amounts), mode, arguments.get("value") or 0)

    @property
    def tensor(self) -> Tensor:
        tensor: Tensor = self.x.meta["val"]
        return tensor

    @property
    def widths(self) -> dict[int, tuple[Size, Size]]:
        return by_axis([n.meta["val"] if isinstance(n, Node) else n for n in self.amounts])

    @property
    def is_symbolic(self) -> bool:
        return any(isinstance(amount, Node) for amount in self.amounts)

    def through(self, form: Callable[..., Tensor]) -> partial[Tensor]:
        """A replacement that calls `form` with the arguments of `F.pad`."""
        # `F.pad` passes its value as a float, whatever the tensor's type.
        dtype = self.tensor.dtype
        if isinstance(value := self.value, float) and not (
            dtype.is_floating_point or dtype.is_complex
        ):
            value = bool(value) if dtype == torch.bool else int(value)
        return partial(form, self.x, self.amounts, self.mode, value)

    def __str__(self) -> str:
        rank = self.tensor.dim()
        axes = [str(rank + axis) for axis, pair in self.widths.items() if not _is_zero(pair)]
        where = f" on {'axis' if len(axes) == 1 else 'axes'} {', '.join(axes[::-1])} of {rank}"
        return f"{self.mode} padding{where if axes else ' of zero'}"


def _is_zero(pair: tuple[Size, Size]) -> bool:
    return all(statically_known_true(amount == 0) for amount in pair)


def why_unholdable(pad: Pad) -> str | None:
    """Why no form of `pad` can run on Core ML, or None if some form can."""
    x = pad.tensor
    if x.dim() > MAX_RANK:
        return f"Core ML holds tensors only up to rank {MAX_RANK}"
    if not has_type(x.dtype):
        return f"Core ML has no {x.dtype}"
    if x.is_complex() and why_not_native(pad):
        return "coremltools has only its own pad for complex tensors"
    if x.dtype in BYTES and _comes_from_an_input(pad.x):
        return f"coremltools takes no input of {x.dtype}"
    if any(statically_known_true(tensor.numel() == 0) for tensor in (x, pad.node.meta["val"])):
        return "Core ML has no empty tensors"
    if isinstance(pad.value, Node):
        return "Core ML needs the fill value to be a constant"
    if x.dtype == torch.int64 and not _INT32.min <= pad.value <= _INT32.max:
        return f"Core ML's integers have 32 bits, too few for {pad.value:.0f}"
    return None


def _comes_from_an_input(node: Node) -> bool:
    """Whether `node` got its type from an input, and not from a cast that Core ML can do."""
    dtype = node.meta["val"].dtype
    while node.op != "placeholder":
        same = [n for n in node.all_input_nodes if getattr(n.meta.get("val"), "dtype", 0) == dtype]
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
        if not all(pads_axis(pad.mode, axis, x.shape[axis], amount) for amount in (before, after)):
            if axis < -NATIVE_AXES:
                return f"Core ML {pad.mode}s only the last two axes"
            return "Core ML replicates no more elements than the axis is sure to have"
    if aten_target(pad.node) in _WITHOUT_CONVERTER:
        return "coremltools has no converter for this operator"
    return None
