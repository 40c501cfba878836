"""Means, rescales, batch norms and poolings of published networks, from a model to Vela."""

import pytest
import torch
import torch.nn.functional as F
from arm_lowering import FP, U55, U85, Calls, conv, lower, stock_and_fixed, to_backend
from arm_models import batch_norm
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from arm_flip.rules.pooling import undilated


def rules_of(lowered):
    return {finding.rule for finding in lowered.findings if finding.kind == "rewritten"}


def excite(m, x):
    y = m.a(x).relu()
    return y * m.b(y.mean((2, 3), keepdim=True)).sigmoid()


def three_terms(m, x):
    """Arm's backend keeps a sum in 32 bits if the next has the same largest scale."""
    return x - x.relu() + x


# The rule, the target, the model and its image's shape.
CHEAPER = {
    "mean on U85": ("sum", U85, excite, (1, 32, 16, 16)),
    "mean on U55": ("sum", U55, excite, (1, 32, 32, 32)),
    "mean of a prime size": ("sum", U85, excite, (1, 32, 7, 13)),
    "mean of a batch": ("sum", U85, excite, (2, 32, 8, 8)),
    "last mean": ("sum", U85, lambda m, x: m.a(x).mean((2, 3)), (1, 32, 16, 16)),
    "mean of rows": ("sum", U85, lambda m, x: m.a(x).mean(2, keepdim=True), (1, 32, 16, 16)),
    "sum of three": ("rescale", U55, three_terms, (1, 32, 16, 16)),
    "softmax": ("rescale", U55, lambda m, x: m.a(x).softmax(1), (1, 32, 16, 16)),
    "layer scale": ("constant", U55, lambda m, x: m.a(x).sigmoid() * m.gain, (1, 32, 16, 16)),
}


@pytest.mark.parametrize("name", CHEAPER)
@pytest.mark.sample(3)
def test_it_takes_fewer_cycles_and_gives_stocks_bits(name):
    rule, target, forward, shape = CHEAPER[name]
    model = Calls(forward, a=conv(32, 32, 1), b=conv(32, 32, 1), gain=torch.rand(32, 1, 1))
    x = torch.randn(shape).contiguous(memory_format=torch.channels_last)
    stock, fixed = stock_and_fixed(model, x, target)
    assert rule in rules_of(fixed)
    assert fixed.is_whole
    assert fixed.cycles < stock.cycles
    for image in (x, torch.full_like(x, 9), torch.full_like(x, -9)):
        assert torch.equal(fixed(image), stock(image))


def test_a_batch_norm_after_a_concat_is_one_layer():
    parts = {"a": conv(8, 8, 1), "norm": batch_norm(16)}
    model = Calls(lambda m, x: m.norm(torch.cat([x, m.a(x)], 1)).relu(), **parts)
    x = torch.randn(1, 8, 16, 16)
    stock, fixed = (lower(model, (x,), U55, stock=each) for each in (True, False))
    assert "batch-norm" in rules_of(fixed)
    assert fixed.is_whole
    assert fixed.cycles < stock.cycles
    assert (fixed(x) - model(x)).norm() <= (stock(x) - model(x)).norm()


WINDOW = st.tuples(st.integers(1, 3), st.integers(1, 4), st.integers(0, 1), st.integers(1, 4))


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(WINDOW, min_size=2, max_size=2), st.integers(9, 14), st.booleans())
def test_a_pooling_needs_no_dilation(windows, side, ceil_mode):
    assume(all(2 * padding <= taps for taps, _, padding, _ in windows))
    x = torch.randn(1, 2, side, 11)
    expected = F.max_pool2d(x, *zip(*windows, strict=True), ceil_mode)
    assert torch.equal(undilated(x, expected.shape[2:], windows, None), expected)


@pytest.mark.parametrize("dilation", [2, 3])
@pytest.mark.sample(1)
def test_a_dilated_pooling_with_a_stride_stays_on_u55(dilation):
    model = nn.Sequential(conv(), nn.MaxPool2d(3, 2, 1, dilation), conv())
    stock, fixed = stock_and_fixed(model, x := torch.randn(1, 8, 12, 12), U55)
    assert not stock.is_whole, "stock has since caught up"
    assert fixed.is_whole
    fixed.assert_matches(x, steps=1)


def test_a_resize_that_would_sample_other_points_stays_off_the_npu():
    model = Calls(lambda m, x: F.interpolate(x.tanh(), scale_factor=1.5, mode="bilinear"))
    x = torch.randn(1, 2, 7, 9)
    stock, fixed = (lower(model, (x,), FP, stock=each, using=to_backend) for each in (True, False))
    assert (stock(x) - model(x)).abs().max() > 0.05, "stock has since caught up"
    assert [finding.rule for finding in fixed.findings if finding.kind == "refused"] == ["gate"]
    fixed.assert_matches(x)
