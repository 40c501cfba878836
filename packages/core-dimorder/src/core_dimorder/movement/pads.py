"""One description for every operator that pads, and any pad as slices and concats.

reflect    [a b c d], 2, 1  ->  [c | b | a b c d | c]
replicate  [a b c d], 2, 1  ->  [a | a | a b c d | d]
circular   [a b c d], 2, 1  ->  [c d | a b c d | a]

The forms are plain torch. Every mode treats each axis by itself, so each axis can go its own way.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from core_dimorder._upstream import PAD_CIRCULAR, PAD_ENUM
from core_dimorder.graph import arguments, operator_of

aten = torch.ops.aten

Size = int | torch.SymInt

# Each operator's mode, or None where that is an argument.
MODES: dict[object, str | None] = {
    aten.pad.default: None,
    PAD_ENUM: None,
    PAD_CIRCULAR: "circular",
    aten.constant_pad_nd.default: "constant",
    aten.reflection_pad1d.default: "reflect",
    aten.reflection_pad2d.default: "reflect",
    aten.reflection_pad3d.default: "reflect",
    aten.replication_pad1d.default: "replicate",
    aten.replication_pad2d.default: "replicate",
    aten.replication_pad3d.default: "replicate",
}
_NUMBERED_MODES = ("reflect", "replicate", "circular", "constant")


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
        if operator_of(node) not in MODES:
            return None
        named = arguments(node)
        x, amounts, *_ = named.values()
        mode = MODES[operator_of(node)] or named["mode"]
        mode = _NUMBERED_MODES[mode] if isinstance(mode, int) else mode
        value = named.get("value")
        return cls(node, x, list(amounts), mode, 0 if value is None else value)

    @property
    def tensor(self) -> Tensor:
        tensor: Tensor = self.x.meta["val"]
        return tensor

    @property
    def widths(self) -> dict[int, tuple[Size, Size]]:
        return by_axis([n.meta["val"] if isinstance(n, Node) else n for n in self.amounts])

    @property
    def padded_axes(self) -> list[int]:
        """The axes, counted from the start, that may have an amount other than zero."""
        return sorted(
            self.tensor.dim() + axis
            for axis, pair in self.widths.items()
            if not all(statically_known_true(amount == 0) for amount in pair)
        )

    @property
    def is_symbolic(self) -> bool:
        return any(isinstance(amount, Node) for amount in self.amounts)

    def through(self, form: Callable[..., Tensor], **options: Any) -> partial[Tensor]:
        """A replacement that calls `form` with the arguments of `F.pad`, and `options`."""
        # `F.pad` passes its value as a float, whatever the tensor's type.
        dtype = self.tensor.dtype
        if isinstance(value := self.value, float) and not (
            dtype.is_floating_point or dtype.is_complex
        ):
            value = bool(value) if dtype == torch.bool else int(value)
        return partial(form, self.x, self.amounts, self.mode, value, **options)

    def __str__(self) -> str:
        axes = [str(axis) for axis in self.padded_axes]
        where = f"on {'axis' if len(axes) == 1 else 'axes'} {', '.join(axes)} of"
        return f"{self.mode} padding {f'{where} {self.tensor.dim()}' if axes else 'of zero'}"


@dataclass(frozen=True)
class Toolbox:
    """What a backend has besides slices and concats. By default it has nothing.

    - `pads_axis(x, mode, axis, width)`: whether its own pad can add `width` to a side of `axis`.
    - `flips`: whether a reflected border is one flipped slice, and not a slice for each row.
    - `max_copies`: an edge that is replicated more often than this is tiled with `repeat`.
    - `max_concat`: the most inputs of one concat. Longer ones are nested.
    """

    pads_axis: Callable[[Tensor, str, int, int], bool] = lambda x, mode, axis, width: False
    flips: bool = False
    max_copies: int | None = None
    max_concat: int | None = None


_NO_TOOLS = Toolbox()


def by_axis(amounts: Sequence[Size]) -> dict[int, tuple[Size, Size]]:
    """`F.pad`'s amounts as (before, after) for each axis, counted from the end."""
    return {-1 - i: (amounts[2 * i], amounts[2 * i + 1]) for i in range(len(amounts) // 2)}


def by_slices(
    x: Tensor, amounts: Sequence[int], mode: str, value: float = 0, tools: Toolbox = _NO_TOOLS
) -> Tensor:
    """`F.pad(x, amounts, mode, value)` for fixed amounts of any sign, from the last axis on."""
    widths = {axis: (int(pair[0]), int(pair[1])) for axis, pair in by_axis(amounts).items()}
    early = [axis for axis in widths if _crops_first(mode, x.shape[axis], *widths[axis])]
    for axis in early:
        x = crop(x, axis, *widths[axis])
    grown = {axis: (max(before, 0), max(after, 0)) for axis, (before, after) in widths.items()}
    native = [axis for axis, pair in grown.items() if tools.pads_axis(x, mode, axis, max(pair))]
    own = [amount * (axis in native) for axis, pair in grown.items() for amount in pair]
    if any(own):
        x = F.pad(x, own, mode, value if mode == "constant" else None)
    for axis, pair in grown.items():
        if axis not in native:
            x = extend(x, axis, *pair, mode, value, tools)
        if axis not in early:
            x = crop(x, axis, *widths[axis])
    return x


def _crops_first(mode: str, size: Size, before: int, after: int) -> bool:
    """PyTorch wraps what a crop leaves, but reflects and replicates the axis as it was."""
    if mode == "constant":
        # Either order is right, and this one writes less; but delegates have no empty tensors.
        return statically_known_true(size + min(before, 0) + min(after, 0) > 0)
    return mode == "circular"


def crop(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    """Apply the negative amounts of one axis: [a b c d], -1, 2 -> [b c d]."""
    if before >= 0 and after >= 0:
        return x
    return _slice(x, axis, max(-before, 0), after if after < 0 else None)


def extend(
    x: Tensor,
    axis: int,
    before: int,
    after: int,
    mode: str,
    value: float = 0,
    tools: Toolbox = _NO_TOOLS,
) -> Tensor:
    """Pad one axis by amounts that are not negative."""
    head = border(x, axis, before, mode, value, tools, leading=True)
    tail = border(x, axis, after, mode, value, tools, leading=False)
    if (most := tools.max_concat) is not None and len(head) + 1 + len(tail) > most:
        # The borders are joined first, so that the bulk is copied once.
        head, tail = ([_join(side, axis, most)] if side else [] for side in (head, tail))
    return _join([*head, x, *tail], axis, most)


def _join(pieces: list[Tensor], axis: int, most: int | None) -> Tensor:
    """`torch.cat`, in concats of at most `most` inputs."""
    if most is not None and len(pieces) > most:
        groups = [pieces[start : start + most] for start in range(0, len(pieces), most)]
        return _join([_join(group, axis, most) for group in groups], axis, most)
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis % pieces[0].dim())


def border(
    x: Tensor,
    axis: int,
    width: int,
    mode: str,
    value: float = 0,
    tools: Toolbox = _NO_TOOLS,
    *,
    leading: bool,
) -> list[Tensor]:
    """The pieces that go on one side. Their bounds are constants, whatever the axis's size."""
    if width == 0:
        return []
    if mode == "constant":
        shape = list(x.shape)
        shape[axis] = width
        return [torch.full(shape, value, dtype=x.dtype)]
    if mode == "circular":
        # A crop on the other side can leave less than the width.
        if isinstance(size := x.shape[axis], int) and width > size:
            rest = border(x, axis, width - size, mode, leading=leading)
            return [*rest, x] if leading else [x, *rest]
        return [_slice(x, axis, -width, None) if leading else _slice(x, axis, 0, width)]
    if mode == "reflect":
        first = 1 if leading else -1 - width
        if tools.flips and width > 1:
            return [_slice(x, axis, first, first + width).flip(axis % x.dim())]
        return [_slice(x, axis, row, row + 1) for row in reversed(range(first, first + width))]
    edge = _slice(x, axis, 0, 1) if leading else _slice(x, axis, -1, None)
    if tools.max_copies is None or width <= tools.max_copies:
        return [edge] * width
    repeats = [1] * x.dim()
    repeats[axis] = width
    return [edge.repeat(repeats)]


def _slice(x: Tensor, axis: int, start: int, stop: int | None) -> Tensor:
    """Bounds count from the end only on a dynamic axis: not every backend reads them so."""
    if isinstance(size := x.shape[axis], int):
        start, stop, _ = slice(start, stop).indices(size)
    result: Tensor = aten.slice.Tensor(x, axis % x.dim(), start, stop)
    return result
