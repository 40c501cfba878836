"""The rewrites that make a program legal and right on Core ML. At a node, the first one wins."""

from core_dimorder import optional
from core_dimorder.camera import Abilities, drop_monotonic, fold_front_end
from coreml_padfix.rules.convolutions import pad_transposed, undilate_groups
from coreml_padfix.rules.division import exact_reciprocal, keep_floor
from coreml_padfix.rules.high_rank import join_reshapes, merge_axes
from coreml_padfix.rules.norms import flatten_group_norm, flatten_norm, use_statistics
from coreml_padfix.rules.padding import decompose_pad
from coreml_padfix.rules.pooling import exact_pooling
from coreml_padfix.rules.products import widen_product
from coreml_padfix.rules.shorthands import batch_windows, expand_pooling
from coreml_padfix.rules.sizes import exact_amounts
from coreml_padfix.rules.views import (
    batch_shuffle,
    fix_repetitions,
    refuse_fractional_scale,
    spell_out_unshuffle,
    spell_out_view,
)

#: The gate asks these about the final graph too.
FOR_LEGALITY = (
    *(exact_amounts, merge_axes, decompose_pad, use_statistics, flatten_group_norm),
    *(expand_pooling, batch_windows, exact_pooling, pad_transposed, undilate_groups),
    *(keep_floor, exact_reciprocal, widen_product, batch_shuffle, spell_out_unshuffle),
    refuse_fractional_scale,
)
RULES = (
    *optional(fold_front_end(Abilities("fp16")), drop_monotonic),
    *FOR_LEGALITY,
    *optional(spell_out_view, join_reshapes, flatten_norm, fix_repetitions),
)
