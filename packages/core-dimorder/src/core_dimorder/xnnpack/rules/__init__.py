"""The forms that XNNPACK wants. At each node, the first rule that offers a rewrite wins."""

from core_dimorder.camera import Abilities, drop_monotonic, fold_front_end
from core_dimorder.layout.xnnpack_faults import UNSHARE
from core_dimorder.rewrites import constant_folding
from core_dimorder.rewrites.batch_norms import fold_norm
from core_dimorder.rules.rule import optional
from core_dimorder.xnnpack.rules import (
    attention,
    borders,
    constants,
    conv3d,
    convolutions,
    heads,
    means,
    moves,
    reductions,
    softmax,
    upsampling,
)
from core_dimorder.xnnpack.rules.forecasts import where_it_pays
from core_dimorder.xnnpack.rules.integers import quantize_pad, two_scales, unsharing

_FORMS = (
    heads.argmax,
    heads.comparison,
    heads.uint8_image,
    constants.cast_constant,
    constants.hardsigmoid,
    moves.idle,
    moves.broadcast,
    borders.pad,
    moves.roll,
    moves.flip,
    moves.split,
    moves.select,
    upsampling.upsampling,
    upsampling.dynamic_resize,
    attention.attention,
    attention.matmul,
    softmax.softmax,
    conv3d.conv3d,
    convolutions.depth_multiplier,
    convolutions.large_depthwise,
    reductions.reduction,
    means.layer_norm,
    means.instance_norm,
    means.group_norm,
)
# A front end is matched as the model spells it, so it goes before the rules that respell.
FOR_SPEED = optional(
    where_it_pays(fold_front_end(Abilities())),
    drop_monotonic,
    constants.fold_constants,
    *(where_it_pays(unsharing(rule)) for rule in _FORMS),
)
# Without these, XNNPACK computes wrong numbers and says nothing, or does not load.
FOR_NUMBERS = (
    fold_norm,
    *UNSHARE,
    quantize_pad,
    two_scales,
    unsharing(softmax.softmax_in_nhwc),
)

# The partitioner moves integers exactly, so a quantizer needs only the rules that change weights.
BEFORE_QUANTIZATION = optional(constant_folding(trainable=False))
# This also replaces trainable parameters, which is right only if the model is not trained again.
BEFORE_CALIBRATION = optional(constant_folding(trainable=True))
