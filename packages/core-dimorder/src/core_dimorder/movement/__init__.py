"""Pads, rolls, flips and repeats as slices and concats, in plain torch. No rule lives here."""

from core_dimorder.movement.pads import MODES, Pad, Size, Toolbox, by_axis, by_slices, crop
from core_dimorder.movement.slices import cut, roll
from core_dimorder.movement.volumes import frames_under, lies_along_time, stacked_kernel

__all__ = [
    "MODES",
    "Pad",
    "Size",
    "Toolbox",
    "by_axis",
    "by_slices",
    "crop",
    "cut",
    "frames_under",
    "lies_along_time",
    "roll",
    "stacked_kernel",
]
