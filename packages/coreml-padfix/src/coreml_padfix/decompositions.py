"""`F.pad` in terms of what Core ML runs well: its own pad, slices, concats and gathers.

All of it is plain torch. Every mode treats each axis by itself, so each axis can go its own way.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from coreml_padfix.limits import Size, pads_axis

aten = torch.ops.aten

# Up to this many copies of an edge are inputs of the concat itself. More are tiled first.
_MAX_CONCAT_COPIES = 4


def by_axis(amounts: Sequence[Size]) -> dict[int, tuple[Size, Size]]:
    """`F.pad`'s amounts as (before, after) for each axis, counted from the end."""
    return {-1 - i: (amounts[2 * i], amounts[2 * i + 1]) for i in range(len(amounts) // 2)}


def decompose(x: Tensor, amounts: Sequence[Size], mode: str, value: float = 0) -> Tensor:
    """`F.pad(x, amounts, mode, value)`, with no pad in it that Core ML would refuse."""
    fixed: dict[int, tuple[int, int]] = {}
    gathered: dict[int, tuple[Size, Size]] = {}
    for axis, (before, after) in by_axis(amounts).items():
        if mode == "circular" and _wraps_twice(x.shape[axis], before, after):
            fixed[axis], gathered[axis] = (0, 0), (before, after)
        elif isinstance(before, int) and isinstance(after, int):
            fixed[axis] = (before, after)
        elif mode == "constant":
            # Put the value on both edges, and then replicate them.
            fixed[axis], gathered[axis] = (1, 1), (before - 1, after - 1)
        else:
            fixed[axis], gathered[axis] = (0, 0), (before, after)
    result = _pad_fixed(x, fixed, mode, value)
    for axis, widths in gathered.items():
        result = gather(result, axis, *widths, "replicate" if mode == "constant" else mode)
    return x.clone(memory_format=torch.contiguous_format) if result is x else result


def _wraps_twice(size: Size, before: Size, after: Size) -> bool:
    """Whether one side is cropped so far that what is left does not fill the other."""
    return any(
        statically_known_true(grown > size + cut) and statically_known_true(cut < 0)
        for grown, cut in ((before, after), (after, before))
    )


def with_portable_kernels(x: Tensor, amounts: Sequence[Size], mode: str, value: float) -> Tensor:
    """`F.pad` in core ATen operators. Not every release's kernels can crop, so slices do that."""
    if mode == "circular":
        return decompose(x, amounts, mode)
    grown = [max(amount, 0) if isinstance(amount, int) else amount for amount in amounts]
    cuts = by_axis([amount if isinstance(amount, int) else 0 for amount in amounts])
    if mode == "constant":
        x = torch.constant_pad_nd(x, grown, value)
    elif mode == "replicate" and len(cuts) == 1:
        # Only the 1-D replication is not a core operator.
        x = aten.replication_pad2d(x.unsqueeze(-2), [*grown, 0, 0]).squeeze(-2)
    else:
        name = "reflection" if mode == "reflect" else "replication"
        x = getattr(aten, f"{name}_pad{len(cuts)}d")(x, grown)
    for axis, (before, after) in cuts.items():
        x = crop(x, axis, int(before), int(after))
    return x


def _pad_fixed(x: Tensor, widths: dict[int, tuple[int, int]], mode: str, value: float) -> Tensor:
    early = [axis for axis in widths if _crops_first(mode, x.shape[axis], *widths[axis])]
    for axis in early:
        x = crop(x, axis, *widths[axis])
    grown = {axis: (max(before, 0), max(after, 0)) for axis, (before, after) in widths.items()}
    native = [
        axis
        for axis, pair in grown.items()
        if x.is_floating_point() and pads_axis(mode, axis, x.shape[axis], max(pair))
    ]
    amounts = [amount * (axis in native) for axis, pair in grown.items() for amount in pair]
    if any(amounts):
        x = F.pad(x, amounts, mode, value if mode == "constant" else None)
    for axis, pair in grown.items():
        if axis not in native and any(pair):
            x = extend(x, axis, *pair, mode, value)
        if axis not in early:
            x = crop(x, axis, *widths[axis])
    return x


def _crops_first(mode: str, size: Size, before: int, after: int) -> bool:
    """PyTorch wraps what a crop leaves, but reflects and replicates the axis as it was."""
    if mode == "constant":
        # Either order is right, and this one writes less; but Core ML has no empty tensors.
        return statically_known_true(size + min(before, 0) + min(after, 0) > 0)
    return mode == "circular"


def crop(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    """Apply the negative amounts of one axis: [a b c d], -1, 2 -> [b c d]."""
    if before >= 0 and after >= 0:
        return x
    return _slice(x, axis, max(-before, 0), after if after < 0 else None)


def extend(x: Tensor, axis: int, before: int, after: int, mode: str, value: float = 0) -> Tensor:
    """Pad one axis with one concat: [a b c d], 1, 2, circular -> [d | a b c d | a b]."""
    head = _border(x, axis, before, mode, value, leading=True) if before else []
    tail = _border(x, axis, after, mode, value, leading=False) if after else []
    return torch.cat([*head, x, *tail], axis % x.dim())


def _border(
    x: Tensor, axis: int, width: int, mode: str, value: float, *, leading: bool
) -> list[Tensor]:
    """The pieces that go on one side. Their bounds are constants, whatever the axis's size."""
    if mode == "constant":
        shape = list(x.shape)
        shape[axis] = width
        return [torch.full(shape, value, dtype=x.dtype)]
    if mode == "circular":
        return [_slice(x, axis, -width, None) if leading else _slice(x, axis, 0, width)]
    if mode == "reflect":
        inner = _slice(x, axis, 1, 1 + width) if leading else _slice(x, axis, -1 - width, -1)
        return [inner if width == 1 else inner.flip(axis % x.dim())]
    edge = _slice(x, axis, 0, 1) if leading else _slice(x, axis, -1, None)
    if width <= _MAX_CONCAT_COPIES:
        return [edge] * width
    repeats = [1] * x.dim()
    repeats[axis] = width
    return [edge.repeat(repeats)]


def _slice(x: Tensor, axis: int, start: int, stop: int | None) -> Tensor:
    result: Tensor = aten.slice.Tensor(x, axis % x.dim(), start, stop)
    return result


def gather(x: Tensor, axis: int, before: Size, after: Size, mode: str) -> Tensor:
    """Pad one axis by amounts of any sign that are known only at run time.

    Slices would do too, but they are empty when an amount is zero, and Core ML has no such tensor.
    """
    if x.dtype == torch.bool:
        # Core ML gathers only numbers.
        return gather(x.float(), axis, before, after, mode).bool()
    size = x.shape[axis]
    index = torch.arange(-before, size + after)
    if mode == "replicate":
        index = index.clamp(0, size - 1)
    elif mode == "reflect":
        index = size - 1 - (index.abs() - (size - 1)).abs()
    else:
        first, stop = index[:1].clamp(0, size), (index[-1:] + 1).clamp(0, size)
        index = first + (index - first).remainder(stop - first)
    return x.index_select(axis % x.dim(), index)
