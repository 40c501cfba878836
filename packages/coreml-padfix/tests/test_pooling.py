"""Poolings with `ceil_mode` or `divisor_override`."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from coreml_lowering import assert_as_on_stock, assert_delegated, rules_of, stock_fails
from torch import nn

from coreml_padfix.rules.pooling import Axis, average, maximum

IMAGE = (1, 2, 7, 8)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_forms_equal_pytorch_for_every_small_window(dynamic):
    ranges = range(4, 9), range(1, 5), range(1, 5), range(3), (False, True)
    for size, kernel, stride, padding, ceil_mode in itertools.product(*ranges):
        if 2 * padding > kernel:
            continue
        x, window = torch.randn(2, 2, size, 5), ((kernel, 2), (stride, 2), (padding, 1))
        axes = [
            Axis(None if dynamic else length, *numbers, ceil_mode)
            for length, *numbers in zip(x.shape[2:], *window, strict=True)
        ]
        assert torch.equal(maximum(F.max_pool2d, x, axes), F.max_pool2d(x, *window, 1, ceil_mode))
        for options in ((True, None), (False, None), (False, -3)):
            expected = F.avg_pool2d(x, *window, ceil_mode, *options)
            torch.testing.assert_close(average(F.avg_pool2d, x, axes, *options), expected)


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(nn.AvgPool2d(2, ceil_mode=True), id="overhang"),
        pytest.param(nn.AvgPool2d(3, 2, 1, ceil_mode=True), id="overhang and padding"),
        pytest.param(nn.AvgPool2d(3, 2, 1, True, divisor_override=5), id="divisor"),
        pytest.param(nn.MaxPool2d((2, 1), 2, ceil_mode=True), id="window beyond the input"),
    ],
)
def test_what_stock_gets_wrong_is_delegated_and_right(model):
    x = torch.randn(IMAGE)
    assert stock_fails(model, x)
    assert rules_of(assert_delegated(model, x)) == ["exact-pooling"]


def test_an_overhang_without_padding_costs_no_operator():
    lowered = assert_delegated(nn.AvgPool1d(2, ceil_mode=True), torch.randn(1, 2, 7))
    assert lowered.mil_operators == ["avg_pool"]


def test_every_rank_is_right_at_every_size():
    def model(x):
        return (
            F.avg_pool1d(x[0], 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, 2, 3, ceil_mode=True),
            F.avg_pool3d(x[None], 2, 2, 1, ceil_mode=True),
            F.max_pool2d(x, 2, 3, ceil_mode=True),
        )

    samples = [torch.randn(1, 2, 7, width) for width in (10, 11, 12)]
    assert_delegated(model, *samples, dynamic={3: (8, 99)})


def test_the_poolings_that_core_ml_gets_right_are_left_alone():
    def model(x):
        return (
            F.avg_pool2d(x, 2, ceil_mode=True, count_include_pad=False),
            F.avg_pool2d(x[:, :, 1:], 2, ceil_mode=True),
            F.avg_pool2d(x[:, :, :, 1:], 2, 2, 1, ceil_mode=True),
            F.max_pool2d(x, 3, 2, ceil_mode=True),
        )

    assert_as_on_stock(model, torch.randn(IMAGE))
