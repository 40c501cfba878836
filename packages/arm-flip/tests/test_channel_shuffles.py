"""Channel shuffles stay on the NPU, and take fewer cycles for the same bits."""

import pytest
import torch
import torch.nn.functional as F
from arm_lowering import INT, U55, U85, Calls, conv, lower, make_quantizer, quantize
from torch import nn
from torchvision.models.shufflenetv2 import InvertedResidual


@pytest.mark.parametrize(
    ("target", "depth"), [(U55, 2), pytest.param(U85, 3, marks=pytest.mark.sweep)]
)
def test_the_partitioner_alone_makes_shufflenets_shuffles_cheaper(target, depth):
    torch.manual_seed(0)
    blocks = [InvertedResidual(24, 24, 1) for _ in range(depth)]
    stem = conv(3, 24), nn.ReLU(), conv(24, 24, stride=2), nn.ReLU()
    model = nn.Sequential(*stem, *blocks, conv(24, 8, 1))
    x = torch.randn(1, 3, 16, 16)
    quantized = quantize(model.eval(), (x,), make_quantizer(target, stock=True))
    stock, fixed = (lower(quantized, (x,), target, stock=s, quantizer=None) for s in (True, False))
    assert fixed.is_whole
    assert fixed.cycles < 0.8 * stock.cycles
    assert torch.equal(fixed(x), stock(x))
    assert fixed.sram_kib <= 1.1 * stock.sram_kib


@pytest.mark.parametrize(
    "stock_quantizer",
    [True, pytest.param(False, marks=pytest.mark.sweep)],
    ids=["partitioner alone", "both"],
)
def test_channel_shuffle_stays_on_the_npu(stock_quantizer):
    def forward(m, x):
        return m.a(F.channel_shuffle(x, 2)), F.channel_shuffle(x + x, 4)

    torch.manual_seed(0)
    model, x = Calls(forward, a=conv()), torch.randn(1, 8, 3, 5)
    lowered = lower(model, (x,), INT, quantizer=make_quantizer(INT, stock=stock_quantizer))
    assert lowered.is_whole
    lowered.assert_matches(x, steps=1)
