"""From a camera's frame to the first layer, and from the last layer to an answer."""

from core_dimorder.camera.folding import Abilities
from core_dimorder.camera.front_end import front_end_rules
from core_dimorder.camera.heads import drop_monotonic, mixed_ranges

__all__ = ["Abilities", "drop_monotonic", "front_end_rules", "mixed_ranges"]
