"""Channel shuffles fold into the quantized weights, bit for bit."""

import pytest
import torch
import torch.nn.functional as F
from arm_lowering import INT, U55, U85, Calls, conv, lower, make_quantizer, quantize
from torch import nn
from torchvision.models.shufflenetv2 import InvertedResidual


@pytest.mark.parametrize(
    ("target", "depth"), [(U55, 2), pytest.param(U85, 3, marks=pytest.mark.sweep)]
)
def test_the_partitioner_alone_takes_the_shuffles_out_of_shufflenet(target, depth):
    torch.manual_seed(0)
    blocks = [InvertedResidual(24, 24, 1) for _ in range(depth)]
    model, x = (
        nn.Sequential(conv(3, 24), nn.ReLU(), *blocks, conv(24, 8, 1)),
        torch.randn(1, 3, 8, 8),
    )
    quantized = quantize(model.eval(), (x,), make_quantizer(target, stock=True))
    stock, fixed = (lower(quantized, (x,), target, stock=s, quantizer=None) for s in (True, False))
    assert fixed.is_whole
    assert fixed.tosa_operators["TRANSPOSE"] <= 2  # Those of the input and the output.
    assert fixed.cycles < 0.8 * stock.cycles
    assert torch.equal(fixed(x), stock(x))
    (folded,) = (finding for finding in fixed.findings if finding.rule == "fold-permutation")
    assert 0.5 < folded.cycles / (stock.cycles - fixed.cycles) < 2


@pytest.mark.parametrize(
    "stock_quantizer",
    [True, pytest.param(False, marks=pytest.mark.sweep)],
    ids=["partitioner alone", "both"],
)
def test_channel_shuffle_stays_on_the_npu_whether_or_not_it_folds(stock_quantizer):
    def forward(m, x):
        return m.a(F.channel_shuffle(x, 2)), F.channel_shuffle(x + x, 4)

    torch.manual_seed(0)
    model, x = Calls(forward, a=conv()), torch.randn(1, 8, 3, 5)
    lowered = lower(model, (x,), INT, quantizer=make_quantizer(INT, stock=stock_quantizer))
    assert lowered.is_whole
    assert [finding.rule for finding in lowered.findings].count("fold-permutation") == 1
    lowered.assert_matches(x, steps=1)
