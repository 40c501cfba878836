"""The operators that only move data: each element of the result is one of an operand's."""

from operator import getitem

import torch
from torch.fx import Node

from core_dimorder.graph.calls import arguments, operand, operator_of
from core_dimorder.graph.fake_tensors import rank
from core_dimorder.graph.operators import name_of

aten = torch.ops.aten

_NAMES = """alias clone contiguous detach
    view view_as _unsafe_view reshape reshape_as flatten unflatten squeeze unsqueeze
    permute transpose t movedim moveaxis swapaxes swapdims flip fliplr flipud rot90 roll
    slice narrow select index index_select chunk split split_with_sizes tensor_split unbind
    cat concat concatenate stack expand expand_as repeat tile repeat_interleave
    pixel_shuffle pixel_unshuffle channel_shuffle native_channel_shuffle"""
_MOVES = frozenset(_NAMES.split())
# These share a name with a move, and make new values.
_NAMESAKES = (aten.view.dtype, aten.repeat_interleave.Tensor)


def only_moves(node: Node) -> bool:
    """Whether `node`, an ATen call, is a view, a slice, a concat, an index, a flip or the like."""
    if node.target is getitem:
        return only_moves(operand(node))
    return name_of(node) in _MOVES and operator_of(node) not in _NAMESAKES


def is_cast(node: Node) -> bool:
    return name_of(node) in ("to", "_to_copy", "type_as")


def is_flip(node: Node) -> bool:
    return operator_of(node) is aten.flip.default


def flipped_axes(flip: Node) -> list[int]:
    """The axes that `flip` names, non-negative and ascending. A scalar has none."""
    return sorted(dim % rank(flip) for dim in arguments(flip)["dims"]) if rank(flip) else []
