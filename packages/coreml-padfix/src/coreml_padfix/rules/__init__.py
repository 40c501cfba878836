"""The rewrites that make a program legal and right on Core ML. At a node, the first one wins."""

from coreml_padfix.rules.convolutions import PAD_TRANSPOSED, UNDILATE_GROUPS
from coreml_padfix.rules.division import KEEP_FLOOR
from coreml_padfix.rules.expansion import FIX_REPETITIONS
from coreml_padfix.rules.high_rank import JOIN_RESHAPES, MERGE_AXES
from coreml_padfix.rules.norms import FLATTEN_GROUP_NORM, FLATTEN_NORM, USE_STATISTICS
from coreml_padfix.rules.padding import DECOMPOSE_PAD
from coreml_padfix.rules.pooling import EXACT_POOLING
from coreml_padfix.rules.products import WIDEN_PRODUCT
from coreml_padfix.rules.shorthands import BATCH_WINDOWS, EXPAND_POOLING
from coreml_padfix.rules.sizes import EXACT_AMOUNTS

RULES = (
    *(EXACT_AMOUNTS, MERGE_AXES, JOIN_RESHAPES, DECOMPOSE_PAD),
    *(EXPAND_POOLING, BATCH_WINDOWS, EXACT_POOLING, PAD_TRANSPOSED, UNDILATE_GROUPS),
    *(USE_STATISTICS, FLATTEN_GROUP_NORM, FLATTEN_NORM),
    *(KEEP_FLOOR, WIDEN_PRODUCT, FIX_REPETITIONS),
)
