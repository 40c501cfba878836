"""The mark that our partitioners leave on each flip that they delegate."""

from dataclasses import dataclass

from torch.fx import Node

from core_dimorder.graph import rank
from core_dimorder.movement.flips import flipped_axes, is_flip

META_KEY = "arm_flip_target"


@dataclass(frozen=True)
class Target:
    """What a flip is lowered for. `vela_flags` is empty unless that is an Ethos-U."""

    is_u55_subset: bool
    vela_flags: tuple[str, ...]

    def accepts(self, rank: int, axes: list[int]) -> bool:
        """Ethos-U55 and U65 reverse only the height and the width of an NHWC tensor."""
        return not self.is_u55_subset or (rank == 4 and set(axes) <= {1, 2})

    def accepts_flip(self, flip: Node) -> bool:
        return self.accepts(rank(flip), flipped_axes(flip))


def is_marked(node: Node) -> bool:
    """Arm's passes copy metadata to the nodes that they add, so the key alone is not enough."""
    return META_KEY in node.meta and is_flip(node)
