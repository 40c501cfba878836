"""Rules that several backends share, and the layers that they fold things into."""

from core_dimorder.rewrites.batch_norms import fold_norm, scale_and_shift
from core_dimorder.rewrites.constants import constant_folding
from core_dimorder.rewrites.convolutions import Convolution
from core_dimorder.rewrites.finite import is_finite
from core_dimorder.rewrites.norms import INSTANCE_NORM

__all__ = [
    "INSTANCE_NORM",
    "Convolution",
    "constant_folding",
    "fold_norm",
    "is_finite",
    "scale_and_shift",
]
