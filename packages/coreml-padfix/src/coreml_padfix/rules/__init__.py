"""The rewrites that make a program legal for Core ML."""

from coreml_padfix.rules.group_norm import FLATTEN_GROUP_NORM
from coreml_padfix.rules.padding import DECOMPOSE_PAD
from coreml_padfix.rules.shorthands import BATCH_WINDOWS, EXPAND_POOLING
from coreml_padfix.rules.sizes import EXACT_AMOUNTS

RULES = (EXACT_AMOUNTS, DECOMPOSE_PAD, EXPAND_POOLING, BATCH_WINDOWS, FLATTEN_GROUP_NORM)
