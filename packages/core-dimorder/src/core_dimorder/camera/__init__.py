"""From a camera's frame to the first layer, and from the last layer to an answer."""

from core_dimorder.camera.folding import Abilities
from core_dimorder.camera.front_end import fold_front_end
from core_dimorder.camera.heads import drop_monotonic, mixed_ranges
from core_dimorder.camera.orientation import carry_turn

__all__ = ["Abilities", "carry_turn", "drop_monotonic", "fold_front_end", "mixed_ranges"]
