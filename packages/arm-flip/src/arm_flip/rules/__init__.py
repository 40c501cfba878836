"""The rewrites that run before quantization, and again before decomposition."""

from arm_flip.rules.activations import KEEP_ACTIVATION
from arm_flip.rules.constants import FOLD_CONSTANTS, FOLD_FIXED_CONSTANTS, FOLD_QUANTIZED_CONSTANTS
from arm_flip.rules.folding import CANCEL, FOLD, FOLD_INTO_FLATTENED
from arm_flip.rules.norms import INSTANCE_NORM
from arm_flip.rules.shuffles import FOLD_PERMUTATION
from arm_flip.rules.spellings import SPELLINGS
from core_dimorder import Rule

RULES: tuple[Rule, ...] = (
    FOLD_CONSTANTS,
    FOLD_QUANTIZED_CONSTANTS,
    *SPELLINGS,
    FOLD,
    FOLD_INTO_FLATTENED,
    FOLD_PERMUTATION,
    KEEP_ACTIVATION,
    INSTANCE_NORM,
)
# Training may still follow, and optimizers and checkpoints hold on to the model's tensors. So
# these change no tensor. The partitioner folds the rest later, into the quantized weights.
RULES_BEFORE_QUANTIZATION: tuple[Rule, ...] = (FOLD_FIXED_CONSTANTS, *SPELLINGS, CANCEL)
