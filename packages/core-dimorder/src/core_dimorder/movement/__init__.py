"""Pads, rolls, flips and repeats as slices and concats, in plain torch. No rule lives here."""

from core_dimorder.movement.flips import flipped_axes, is_flip
from core_dimorder.movement.pads import MODES, Pad, Size, Toolbox, by_axis, by_slices, crop
from core_dimorder.movement.slices import cut, roll

__all__ = [
    "MODES",
    "Pad",
    "Size",
    "Toolbox",
    "by_axis",
    "by_slices",
    "crop",
    "cut",
    "flipped_axes",
    "is_flip",
    "roll",
]
