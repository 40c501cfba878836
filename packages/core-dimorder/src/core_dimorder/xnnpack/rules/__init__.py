"""The forms that XNNPACK wants. At each node, the first rule that offers a rewrite wins."""

from core_dimorder.camera import Abilities, drop_monotonic, front_end_rules
from core_dimorder.layout.xnnpack_faults import UNSHARE_BIAS, UNSHARE_WEIGHT
from core_dimorder.reorder.shuffle_folding import FOLD_PERMUTATION
from core_dimorder.rewrites import fold_norm
from core_dimorder.rules.rule import optional
from core_dimorder.xnnpack.rules import (
    attention,
    bilinear,
    borders,
    branches,
    camera,
    constants,
    conv3d,
    convolutions,
    means,
    moves,
    reductions,
    softmax,
    upsampling,
)
from core_dimorder.xnnpack.rules.forecasts import where_it_pays
from core_dimorder.xnnpack.rules.integers import quantize_pad, requantize, unsharing

_FORMS = (
    camera.frame_in_nhwc,
    camera.argmax,
    camera.comparison,
    camera.uint8_image,
    constants.broadcast,
    branches.merge_branches,
    constants.cast_constant,
    constants.hardsigmoid,
    moves.idle,
    moves.broadcast,
    borders.pad,
    moves.roll,
    moves.flip,
    moves.split,
    moves.select,
    moves.unit_axes,
    upsampling.into_convolution,
    upsampling.upsampling,
    bilinear.fractional_scale,
    bilinear.dynamic_resize,
    attention.attention,
    attention.matmul,
    softmax.softmax,
    conv3d.conv3d,
    convolutions.depth_multiplier,
    convolutions.large_depthwise,
    convolutions.narrow,
    convolutions.patch_embedding,
    reductions.reduction,
    means.layer_norm,
    means.instance_norm,
    means.group_norm,
)
# A permutation is matched as the model spells it, so it goes before the rules that respell.
FOR_SPEED = optional(
    *map(where_it_pays, front_end_rules(Abilities())),
    drop_monotonic,
    where_it_pays(FOLD_PERMUTATION),
    constants.FOLD,
    *(where_it_pays(unsharing(rule)) for rule in _FORMS),
)
# Without these, XNNPACK computes wrong numbers and says nothing, or does not load.
FOR_NUMBERS = (
    fold_norm,
    UNSHARE_WEIGHT,
    UNSHARE_BIAS,
    quantize_pad,
    requantize,
    unsharing(softmax.softmax_in_nhwc),
)

# The partitioner moves integers exactly, so a quantizer needs only the rules that change weights.
BEFORE_QUANTIZATION = optional(constants.FOLD_FROZEN)
# These also replace trainable parameters, which is right only if the model is not trained again.
BEFORE_CALIBRATION = optional(constants.FOLD, where_it_pays(convolutions.narrow))
