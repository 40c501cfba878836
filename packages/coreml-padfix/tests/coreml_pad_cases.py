"""Random pads that PyTorch accepts."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

MODES = ("constant", "reflect", "replicate", "circular")


class Case(NamedTuple):
    shape: list
    amounts: list
    mode: str
    dtype: torch.dtype

    @property
    def value(self):
        return 1 if self.mode == "constant" else None

    def input(self):
        """Distinct elements, so that one from the wrong place shows; integers too big for fp16."""
        numbers = torch.arange(2, 2 + math.prod(self.shape)).reshape(self.shape)
        if self.dtype == torch.bool:
            return numbers % 3 == 0
        return (numbers if self.dtype.is_floating_point else numbers + 100_001).to(self.dtype)

    def pad(self, x):
        return F.pad(x, self.amounts, self.mode, self.value)


@st.composite
def _widths(draw, mode, size):
    most = {"reflect": size - 1, "circular": size}.get(mode, size + 6)
    before = draw(st.integers(1 - size, most))
    after = draw(st.integers(1 - size - min(before, 0), most))
    if mode == "circular":
        kept = size + min(before, 0) + min(after, 0)
        return [min(before, kept), min(after, kept)]
    return [before, after]


@st.composite
def cases(draw):
    mode = draw(st.sampled_from(MODES))
    axes = draw(st.integers(1, 5 if mode == "constant" else 3))
    rank = draw(st.integers(axes, 5) if mode == "constant" else st.integers(axes + 1, axes + 2))
    shape = draw(st.lists(st.integers(1, 4), min_size=rank, max_size=rank))
    amounts = [amount for size in shape[: -axes - 1 : -1] for amount in draw(_widths(mode, size))]
    # PyTorch neither reflects nor replicates booleans.
    booleans = [torch.bool] if mode in ("constant", "circular") else []
    dtype = draw(st.sampled_from([torch.float32, torch.int32, torch.int64, *booleans]))
    return Case(shape, amounts, mode, dtype)
