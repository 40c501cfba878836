"""Transposed convolutions, and 1-D ones with groups and dilation."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from coreml_lowering import (
    Model,
    assert_as_on_stock,
    assert_delegated,
    breaches_on_stock,
    rules_of,
    stock_fails,
)
from torch import nn

from coreml_padfix.rules.convolutions import with_padded_input, without_dilation


def side_by_side(*layers):
    return Model(lambda x, *layers: [layer(x) for layer in layers], *layers)


def test_a_padded_input_equals_output_padding():
    x, weight, bias = torch.randn(1, 4, 5, 6), torch.randn(4, 3, 3, 2), torch.randn(6)
    for stride, padding, extra, dilation in itertools.product((1, 2, 3), *[range(3)] * 2, (1, 3)):
        if extra < max(stride, dilation):
            options = (stride, 2), (padding, 0), (extra, 1), 2, (dilation, 1)
            expected = F.conv_transpose2d(x, weight, bias, *options)
            torch.testing.assert_close(with_padded_input(x, weight, bias, *options), expected)


def test_taps_in_a_row_equal_dilation():
    x, bias = torch.randn(2, 4, 13), torch.randn(6)
    for taps, stride, padding, dilation in itertools.product((1, 2, 4), (1, 3), (0, 2), (2, 3)):
        weight = torch.randn(6, 2, taps)
        actual = without_dilation(x, weight, bias, stride, [padding] * 2, dilation, 2)
        torch.testing.assert_close(actual, F.conv1d(x, weight, bias, stride, padding, dilation, 2))


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        pytest.param(nn.ConvTranspose2d(2, 3, 3, 2, 0, 1), (1, 2, 4, 5), id="no padding"),
        pytest.param(nn.ConvTranspose1d(2, 4, 3, 4, 1, 2, 2), (1, 2, 5), id="beyond the padding"),
        pytest.param(nn.ConvTranspose3d(2, 2, 3, 2, 1, 1), (1, 2, 3, 4, 5), id="3-D"),
        pytest.param(nn.ConvTranspose2d(3, 2, 3, padding=1), (3, 4, 5), id="no batch"),
    ],
)
def test_a_transposed_convolution_that_stock_gets_wrong_is_delegated_and_right(model, shape):
    x = torch.randn(shape)
    assert stock_fails(model, x)
    assert assert_delegated(model, x).mil_operators.count("conv_transpose") == 1


def test_a_grouped_and_dilated_convolution_loses_its_dilation():
    model = side_by_side(
        nn.Conv1d(4, 2, 3, 2, 1, dilation=2, groups=2),
        nn.Conv1d(4, 4, 2, padding="same", dilation=3, groups=2),
    )
    x, dynamic = torch.randn(2, 4, 11), {2: (9, 99)}
    assert breaches_on_stock(model, x) == {("grouped-dilated-conv1d", "violation")}
    lowered = assert_delegated(model, x, torch.randn(2, 4, 14), dynamic=dynamic)
    assert rules_of(lowered) == ["undilate-grouped-convolution"] * 2


def test_a_depthwise_one_is_only_a_notice():
    model = nn.Conv1d(4, 4, 3, dilation=2, groups=4)
    assert breaches_on_stock(model, torch.randn(1, 4, 9)) == {("grouped-dilated-conv1d", "notice")}


def test_other_convolutions_are_left_alone():
    model = side_by_side(
        nn.Conv1d(4, 2, 3, dilation=2),
        nn.Conv1d(4, 2, 3, groups=2),
        nn.ConvTranspose1d(4, 2, 3, 2, 1, output_padding=1),
    )
    assert_as_on_stock(model, torch.randn(1, 4, 9))
