"""Rules that several backends share, and the layers that they fold things into."""

from core_dimorder.rewrites.batch_norms import norm_as_convolution
from core_dimorder.rewrites.constants import constant_folding
from core_dimorder.rewrites.convolutions import Convolution
from core_dimorder.rewrites.norms import INSTANCE_NORM

__all__ = ["INSTANCE_NORM", "Convolution", "constant_folding", "norm_as_convolution"]
