"""A write in place to a part of a tensor survives quantization."""

import warnings

import pytest
import torch
from arm_lowering import U55, U85, Calls, conv, lower, lower_on_stock


def decode(m, x):
    points = m.layer(x).flatten(2).clone()
    points[:, 1::2] = points[:, 1::2].sigmoid()
    points[:, ::2] = points[:, ::2] * 2 + 1
    return points


def blank(m, x):
    h = m.layer(x)
    h[:, 2:5] = 0
    h[:, 5:].sigmoid_()
    return m.layer(h)


def error(lowered, model, x):
    with torch.no_grad():
        return float((lowered(x) - model(x)).norm() / model(x).norm())


@pytest.mark.parametrize("forward", [decode, blank])
@pytest.mark.parametrize("target", [U55, U85])
@pytest.mark.sample(1)
def test_a_write_to_a_slice_is_kept(forward, target):
    model, x = Calls(forward, layer=conv()), torch.randn(1, 8, 6, 10)
    ours = lower(model, (x,), target)
    assert error(ours, model, x) < 0.05
    assert "functionalize" in {finding.rule for finding in ours.findings}
    stock = lower_on_stock(model, (x,), target)
    if stock and error(stock, model, x) < 0.05:
        warnings.warn("Stock has caught up: it now keeps this write.", stacklevel=1)
