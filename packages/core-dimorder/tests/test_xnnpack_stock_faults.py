"""Models that stock gets wrong on XNNPACK, or cannot lower or load."""

import copy
import warnings
from functools import partial

import executorch.kernels.quantized  # noqa: F401  Registers the out variants of quantize.
import pytest
import torch
import torch.nn.functional as F
from dimorder_harness import Calls, export, fails, note_if_stock_works
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e
from xnnpack_lowering import (
    StockPartitioner,
    StockQuantizer,
    error,
    lower,
    norm,
    quantize,
    rewrites,
)

import core_dimorder
from core_dimorder.xnnpack import XNNPACKQuantizer

X = torch.randn(1, 3, 6, 8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("factor", [1.5, 1.37])
def test_a_scale_factor_that_gives_no_whole_size_is_kept(factor):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Upsample(scale_factor=factor, mode="bilinear"))
    x = torch.randn(1, 3, 7, 9)
    pte = lower(model, x)
    assert pte.kernels == ["upsample_bilinear2d"]
    assert error(pte.load(), model, x) < 1e-5
    note_if_stock_works(model, x, target="xnnpack")


@pytest.mark.parametrize("pooling", [nn.MaxPool2d(2), nn.AvgPool2d(2, count_include_pad=False)])
def test_a_pooling_without_a_batch_axis_lowers(pooling):
    model, x = nn.Sequential(nn.ReLU(), pooling), torch.randn(3, 6, 8)
    pte = lower(model, x)
    assert (pte.delegates, len(pte.kernels)) == (1, 1)
    assert error(pte.load(), model, x) < 1e-5
    note_if_stock_works(model, x, target="xnnpack")


def test_a_batch_norm_after_a_grouped_transposed_convolution_lowers_and_quantizes():
    model = nn.Sequential(nn.ConvTranspose2d(4, 6, 2, 2, groups=2), norm(6)).eval()
    x = torch.randn(1, 4, 3, 3)
    pte = lower(model, x)
    assert (pte.delegates, pte.kernels) == (1, [])
    assert error(pte.load(), model, x) < 1e-5
    note_if_stock_works(model, x, target="xnnpack")
    quantizer = XNNPACKQuantizer()
    assert error(core_dimorder.prepare_pt2e(export(model, x).module(), quantizer), model, x) < 1e-5
    assert rewrites(quantizer.findings) == {"fold-norm"}


def assert_only_our_prepare_is_right(model, x):
    ours, stock = (
        prepare(export(copy.deepcopy(model), x).module(), XNNPACKQuantizer())
        for prepare in (core_dimorder.prepare_pt2e, prepare_pt2e)
    )
    assert error(stock, model, x) > 0.01, "torchao has since caught up"
    assert error(ours, model, x) < 1e-5


@pytest.mark.parametrize("calls", [2, 3])
def test_each_call_of_a_layer_keeps_the_bias_of_its_norm(calls):
    layers = nn.Sequential(nn.Conv2d(4, 6, 3, groups=2, bias=False), norm(6))
    model = Calls(lambda net, x: sum(net(x * n) for n in range(1, calls + 1)), layers).eval()
    assert_only_our_prepare_is_right(model, torch.randn(1, 4, 5, 5))


def test_a_norm_changes_no_other_reader_of_its_convolution():
    model = Calls(lambda conv, norm, x: norm(y := conv(x)) + y, nn.Conv2d(4, 6, 3), norm(6)).eval()
    assert_only_our_prepare_is_right(model, torch.randn(1, 4, 5, 5))


def test_a_folded_norm_reads_its_operand_before_a_later_write():
    def forward(layers, x):
        y = x * 2.0
        z = layers[0](y)
        return y.add_(1.0), layers[1](z)

    model = Calls(forward, nn.Sequential(nn.ConvTranspose2d(4, 6, 2, 2, groups=2), norm(6))).eval()
    x = torch.randn(1, 4, 3, 3)
    pte = lower(model, x)
    assert rewrites(pte.findings) == {"fold-norm"}
    assert error(pte.load(), model, x) < 1e-5


def test_a_softmax_over_the_width_is_not_taken_over_the_channels():
    model = Calls(lambda conv, x: conv(x).softmax(-1), nn.Conv2d(3, 4, 1))
    assert error(lower(model, X).load(), model, X) < 1e-5
    note_if_stock_works(model, X, target="xnnpack")


@pytest.mark.parametrize("amounts", [(0, 0, 1, 2), (0, 0)])
def test_a_pad_between_an_int8_operator_and_a_float_one_loads(amounts):
    model = Calls(lambda conv, x: F.pad(conv(x), amounts)[:, :, :3].sin(), nn.Conv2d(3, 4, 1))
    model = quantize(model, X, quantizer=StockQuantizer())
    pte = lower(model, X)
    assert (pte.delegates, pte.kernels) == (1, [])
    assert error(pte.load(), model, X) < 1e-2
    if not fails(lambda: lower(model, X, partitioner=StockPartitioner()).load()):
        warnings.warn("Stock gets this right, as ExecuTorch 1.5 does.", stacklevel=1)


@pytest.mark.parametrize(
    "move",
    [lambda x: x.float().reshape(1, 4, 8, 1), lambda x: F.max_pool2d(x.contiguous(), (1, 2))],
    ids=["reshape", "pooling"],
)
def test_a_move_between_two_int8_scales_loads(move):
    """The quantizer shares no scale across a step that later vanishes."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 4, 1), Calls(lambda x: move(x[:, :, :1])), nn.Conv2d(4, 2, 1)
    )
    quantized = quantize(model, X, quantizer=StockQuantizer())
    pte = lower(quantized, X)
    assert (pte.delegates, pte.kernels, rewrites(pte.findings)) == (1, [], {"two-scales"})
    assert error(pte.load(), quantized, X) < 1e-2
    assert fails(lambda: lower(quantized, X, partitioner=StockPartitioner()).load())


def test_a_move_at_one_int8_scale_is_left_alone():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(48, 2))
    assert not lower(quantize(model, X, quantizer=StockQuantizer()), X).findings


@pytest.mark.parametrize("make", [partial(nn.Conv2d, 4, 4, 1), partial(nn.Linear, 4, 4)])
def test_an_int8_layer_that_is_called_twice_is_right(make):
    torch.manual_seed(0)
    layer, x = make(), torch.randn(1, 4, 6, 4)
    model = quantize(Calls(lambda f, x: f(f(x) * 3), layer), x, quantizer=StockQuantizer())

    def check(pte):
        torch.testing.assert_close(pte.load()(x)[0], model(x), atol=0.05, rtol=0)

    check(ours := lower(model, x))
    assert "unshare-bias" in rewrites(ours.findings)
    if not fails(lambda: check(lower(model, x, partitioner=StockPartitioner()))):
        warnings.warn("Stock has caught up: it now keeps a shared bias right.", stacklevel=1)


@pytest.mark.parametrize(
    "results",
    [lambda y: (y, y.clone()), lambda y: (y, (z := y.clone()), z.clone(), z.sigmoid())],
    ids=["a clone", "clones with a reader"],
)
def test_a_value_that_a_rule_brings_into_a_delegate_can_leave_it_with_its_clones(results):
    model = Calls(lambda conv, x: results(conv(x).roll(1, 3)), nn.Conv2d(3, 4, 1))
    pte = lower(model, X)
    assert "roll" in rewrites(pte.findings)
    assert set(pte.kernels) <= {"_clone_dim_order"}
    assert error(pte.load(), model, X) < 1e-5
