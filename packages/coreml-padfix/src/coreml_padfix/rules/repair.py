"""The two answers of a rule whose node Core ML must not get as it stands."""

from torch.fx import Node

from core_dimorder import Replacement, Rewrite
from core_dimorder.movement import Pad


def repair(node: Node, how: str, cause: str, replacement: Replacement) -> Rewrite:
    return Rewrite(f"{how}: {cause}", {node: replacement}, is_needed=True)


def kept_out(node: Node, obstacle: str) -> str:
    """This does not say where `node` runs, since a later partitioner may take it."""
    return f"{Pad.of(node) or ''} stays off Core ML: {obstacle}".lstrip()
