"""The rewrites that run before quantization, and again before decomposition."""

from arm_flip.rules.folding import FOLD, FOLD_INTO_FLATTENED, FOLD_UNSHARED
from arm_flip.rules.spellings import SPELLINGS
from core_dimorder import Rule

RULES: tuple[Rule, ...] = (*SPELLINGS, FOLD, FOLD_INTO_FLATTENED)
# Training may still follow, and a copy of a shared weight would drift from its original. The
# partitioner folds those flips later, into the quantized weights.
RULES_BEFORE_QUANTIZATION = tuple(FOLD_UNSHARED if rule is FOLD else rule for rule in RULES)
