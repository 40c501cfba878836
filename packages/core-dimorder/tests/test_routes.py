"""Each way to combine our entry point and partitioner with stock's gives a right program."""

import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from dimorder_harness import Calls, Pte, export, note_if_stock_works
from executorch import exir
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer
from executorch.exir.backend.test.op_partitioner_demo import AddMulPartitionerDemo
from torch import nn
from xnnpack_lowering import StockPartitioner, error, lower, norm, quantize, rewrites

import core_dimorder
from core_dimorder.xnnpack import XnnpackPartitioner


def conv():
    return nn.Conv2d(4, 4, 3, padding=1)


def resized(layer, x):
    return F.interpolate(layer(x), scale_factor=1.5, mode="bilinear")


def shared_weight(layer, x):
    return layer(x) + F.conv_transpose2d(x, layer.weight, padding=1)


FAULTS = {
    "softmax": lambda: Calls(lambda layer, x: layer(x).softmax(-1), conv()),
    "resize": lambda: Calls(resized, conv()),
    "shared_weight": lambda: Calls(shared_weight, conv()),
    "norm": lambda: nn.Sequential(nn.ConvTranspose2d(4, 8, 2, 2, groups=2), norm(8)),
    "clone": lambda: Calls(lambda layer, x: (h := layer(x), h.clone()), conv()),
}


@contextlib.contextmanager
def warnings_caught():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda text: any(text in str(each.message) for each in caught)


def convolutions_on_cpu(pte):
    return [kernel for kernel in pte.kernels if kernel == "convolution"]


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.sample(3)
def test_to_backend_leaves_a_fault_on_the_cpu_and_warns(name):
    model, x, partitioner = FAULTS[name](), torch.randn(1, 4, 7, 9), XnnpackPartitioner()
    with pytest.warns(UserWarning, match="rules of XnnpackPartitioner did not run"):
        pte = Pte(exir.to_edge(export(model, x)).to_backend(partitioner))
    pte.assert_matches(model, [x])
    assert pte.delegates
    if name not in ("resize", "clone"):  # `to_edge` takes a resize apart.
        assert any("stays off XNNPACK" in finding.reason for finding in partitioner.findings)


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.sample(3)
def test_our_entry_point_keeps_stocks_partitioner_from_its_faults(name):
    model, x = FAULTS[name](), torch.randn(1, 4, 7, 9)
    note_if_stock_works(model, x, target="xnnpack")
    partitioner = StockPartitioner()
    with warnings_caught() as warned:
        edge = core_dimorder.to_edge_transform_and_lower(export(model, x), None, [partitioner])
    pte = Pte(edge)
    pte.assert_matches(model, [x])
    assert not convolutions_on_cpu(pte)
    assert name != "norm" or warned("core_dimorder.xnnpack.XnnpackPartitioner")


def test_stocks_partitioner_gives_stocks_bytes_where_it_has_no_fault():
    model, x = (
        nn.Sequential(conv(), nn.Upsample(scale_factor=2, mode="bilinear")),
        torch.ones(1, 4, 4, 4),
    )
    ours, stock = (
        entry.to_edge_transform_and_lower(export(model, x), None, [StockPartitioner()])
        for entry in (core_dimorder, exir)
    )
    assert ours.to_executorch().buffer == stock.to_executorch().buffer


def test_an_int8_program_is_right_without_the_rules():
    model = Calls(lambda layer, x: F.pad(layer(x), (1, 1, 1, 1)).exp(), conv())
    x = torch.randn(1, 4, 7, 9)
    quantized = quantize(model, x, quantizer=XNNPACKQuantizer())
    with warnings_caught():
        edge = exir.to_edge(torch.export.export(quantized, (x,))).to_backend(XnnpackPartitioner())
    assert error(Pte(edge).load(), quantized, x) < 0.01


@pytest.mark.parametrize("entry", [exir, core_dimorder], ids=["stock", "ours"])
def test_a_fallback_makes_no_operators_for_the_first_backend(entry):
    from core_dimorder import RulePartitioner

    class First(RulePartitioner, AddMulPartitionerDemo):
        pass

    def forward(layer, x):
        return resized(layer, x.roll(1, 3)).softmax(-1)

    model, x, fallback = Calls(forward, conv()), torch.randn(1, 4, 7, 9), XnnpackPartitioner()
    edge = entry.to_edge_transform_and_lower(export(model, x), None, [First(), fallback])
    assert not rewrites(fallback.findings)
    assert any("another backend comes first" in each.reason for each in fallback.findings)
    assert "XnnpackBackend" in {each.id for each in Pte(edge).plan().delegates}
    unlowered = export(model, x)
    assert rewrites(XnnpackPartitioner().rewrite(unlowered)[1])


@pytest.mark.parametrize("entry", [exir, core_dimorder], ids=lambda entry: entry.__name__)
@pytest.mark.parametrize("equation", ["nchw->ncwh", "nchw->nchw"])
@pytest.mark.sample(2)
def test_a_write_reaches_the_view_that_an_einsum_gives(entry, equation):
    def forward(x):
        y = x.tanh()
        view = torch.einsum(equation, y)
        y.add_(1.0)
        view.mul_(2.0)
        return view + 1.0, y + 1.0

    model, x = Calls(forward), torch.randn(1, 2, 3, 3)
    assert error(lower(model, x, entry=entry.to_edge_transform_and_lower).load(), model, x) < 1e-6
    stock = lower(model, x, partitioner=StockPartitioner())
    assert error(stock.load(), model, x) > 0.1, "stock has since caught up"
