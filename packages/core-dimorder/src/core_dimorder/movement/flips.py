"""Read a flip's axes off its node, in the ATen and the Edge dialect alike."""

import torch
from torch.fx import Node

from core_dimorder.graph import arguments, operator_of, rank


def is_flip(node: Node) -> bool:
    return operator_of(node) is torch.ops.aten.flip.default


def flipped_axes(flip: Node) -> list[int]:
    """The axes that `flip` names, non-negative and ascending. A scalar has none."""
    return sorted(dim % rank(flip) for dim in arguments(flip)["dims"]) if rank(flip) else []
