"""The forms that XNNPACK wants. At each node, the first rule that offers a rewrite wins."""

from core_dimorder.backends.xnnpack import UNSHARE_WEIGHT
from core_dimorder.movement.norms import INSTANCE_NORM
from core_dimorder.xnnpack.rules import attention, constants, convolutions, means, moves, upsampling

FOR_SPEED = (
    constants.FOLD,
    constants.BROADCAST,
    moves.IDLE,
    moves.PAD,
    moves.ROLL,
    moves.FLIP,
    moves.SPLIT,
    moves.SELECT,
    moves.UNIT_AXES,
    upsampling.INTO_CONVOLUTION,
    upsampling.UPSAMPLE,
    attention.ATTENTION,
    attention.MATMUL,
    attention.SOFTMAX,
    convolutions.DEPTHWISE,
    convolutions.NARROW,
    means.MEAN,
    INSTANCE_NORM,
)
# Without these, XNNPACK computes wrong numbers and says nothing.
FOR_NUMBERS = (UNSHARE_WEIGHT, attention.SOFTMAX_IN_NHWC)

# The partitioner moves integers exactly, so a quantizer needs only the rules that change weights.
BEFORE_QUANTIZATION = (constants.FOLD_FROZEN,)
# These also replace trainable parameters, which is right only if the model is not trained again.
BEFORE_CALIBRATION = (constants.FOLD, upsampling.INTO_CONVOLUTION, convolutions.NARROW)
