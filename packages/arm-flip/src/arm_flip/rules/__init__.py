"""The rewrites that run before quantization, and again before decomposition."""

from typing import Any

import torch

from arm_flip.rules.boundaries import concat_in_one_scale, narrow_last, widen_first
from arm_flip.rules.convolutions import FRONT_END, lone_norm, without_groups
from arm_flip.rules.fold_constants import (
    FOLD_CONSTANTS,
    FOLD_FIXED_CONSTANTS,
    FOLD_QUANTIZED_CONSTANTS,
)
from arm_flip.rules.fold_flips import CANCEL, FOLD
from arm_flip.rules.heads import argmax_of_integers, mask_as_numbers
from arm_flip.rules.instance_norm import norm_in_16_bits
from arm_flip.rules.pooling import dilated_pool
from arm_flip.rules.resizes import resize_by_convolutions
from arm_flip.rules.spellings import SPELLINGS
from arm_flip.target import Target
from core_dimorder import Rule, optional
from core_dimorder.camera import drop_monotonic

# All are optional: what the backend would get wrong is mended in its passes, or left to the CPU.
RULES: tuple[Rule[Target], ...] = optional(
    FOLD_CONSTANTS,
    FOLD_QUANTIZED_CONSTANTS,
    drop_monotonic,
    *SPELLINGS,
    FOLD,
    norm_in_16_bits,
    resize_by_convolutions,
    dilated_pool,
    argmax_of_integers,
    mask_as_numbers,
    widen_first,
    narrow_last,
    concat_in_one_scale,
)
# Training may still follow, and optimizers and checkpoints hold on to the model's tensors. So
# these change no tensor. The partitioner folds the rest later, into the quantized weights.
RULES_BEFORE_QUANTIZATION: tuple[Rule[Target], ...] = optional(
    FOLD_FIXED_CONSTANTS, *SPELLINGS, CANCEL
)


def rules_after_training(config: Any) -> tuple[Rule[Target], ...]:
    """These change weights or remove observers, so only post-training quantization runs them."""
    is_per_channel = getattr(config.weight, "qscheme", None) == torch.per_channel_symmetric
    return optional(*FRONT_END, drop_monotonic, *[without_groups, lone_norm] * is_per_channel)
