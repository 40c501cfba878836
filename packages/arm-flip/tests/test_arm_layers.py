"""Pads, pixel shuffles, norms, 3-D convolutions and constants, from a model to Vela."""

import math

import pytest
import torch
import torch.nn.functional as F
from arm_lowering import (
    FP,
    U55,
    U85,
    Calls,
    compile_spec,
    conv,
    lower,
    lower_on_stock,
    make_partitioner,
    make_quantizer,
    quantize,
    stock_and_fixed,
    to_backend,
)
from executorch.exir import to_edge_transform_and_lower
from torch import nn

from arm_flip import EthosUPartitioner
from core_dimorder.versions import installed


def test_a_reflect_pad_costs_less_and_its_findings_say_how_much():
    torch.manual_seed(0)
    model = Calls(
        lambda m, x: m.b(F.pad(m.a(x).relu(), (1, 1, 1, 1), "reflect")),
        a=conv(3, 16),
        b=conv(16, 16, padding=0),
    )
    stock, fixed = stock_and_fixed(model, x := torch.randn(1, 3, 32, 32), U55)
    assert fixed.is_whole
    assert torch.equal(fixed(x), stock(x))
    # ExecuTorch 1.5.1 pins Vela 5.1, for which a copy through a convolution is not chosen.
    assert fixed.cycles <= (0.6 if installed().release >= (1, 6) else 0.7) * stock.cycles
    assert fixed.sram_kib <= 1.1 * stock.sram_kib
    promised = sum(finding.cycles for finding in fixed.findings)
    assert promised == pytest.approx(stock.cycles - fixed.cycles, rel=0.03)
    layout = next(finding for finding in fixed.findings if finding.rule == "layout")
    assert (layout.operator, layout.kind) == ("aten.pad.default", "rewritten")


def test_the_faster_operators_count_against_the_budget_for_size():
    """A transpose of few channels is faster as a convolution, which has weights."""
    model, x = conv(3, 3, 1).eval(), torch.randn(1, 3, 32, 32)
    program = torch.export.export(quantize(model, (x,), make_quantizer(U85, stock=True)), (x,))
    partitioners = [make_partitioner(U85, max_growth=limit) for limit in (0, None)]
    tight, usual, stock = (
        len(to_edge_transform_and_lower(program, partitioner=[each]).to_executorch().buffer)
        for each in (*partitioners, make_partitioner(U85, stock=True))
    )
    assert tight <= stock < usual
    assert any("max_growth" in finding.reason for finding in partitioners[0].findings)


def test_pixel_shuffles_cost_nothing_in_16_bits_and_under_to_backend():
    torch.manual_seed(0)
    model = nn.Sequential(
        conv(3, 32), nn.PixelShuffle(2), conv(8, 8), nn.PixelUnshuffle(2), conv(32, 8)
    )
    x = torch.randn(1, 3, 16, 16)

    stock, fixed = stock_and_fixed(model, x, U85, bits=16, using=to_backend)
    assert fixed.is_whole
    assert torch.equal(fixed(x), stock(x))
    assert fixed.cycles <= 0.3 * stock.cycles


def test_3d_convolutions_stay_on_u55():
    torch.manual_seed(0)
    first = nn.Conv3d(2, 4, 3, (2, 1, 1), 1, padding_mode="replicate")
    model = nn.Sequential(first, nn.ReLU(), nn.Conv3d(4, 4, 3, padding=1, groups=2))
    stock, fixed = stock_and_fixed(model, x := torch.randn(1, 2, 4, 6, 6), U55)
    assert stock.cpu_operators.count("aten.convolution.default") == 2
    assert fixed.is_whole
    assert "CONV3D" not in fixed.tosa_operators
    fixed.assert_matches(x, steps=1)


def test_instance_norm_stays_on_the_npu_and_is_right_for_other_images_too():
    torch.manual_seed(0)
    model = nn.InstanceNorm2d(4, affine=True)
    nn.init.normal_(model.weight), nn.init.normal_(model.bias)
    model = nn.Sequential(conv(4, 4, 1), model, nn.ReLU(), nn.MaxPool2d(1))
    stock, fixed = stock_and_fixed(model, x := torch.randn(1, 4, 12, 10), U55)
    assert not stock.is_whole
    assert fixed.is_whole
    fixed.assert_matches(x, steps=1)
    fixed.assert_matches(0.3 * torch.randn_like(x) + 1, steps=2)


def blur(m, x):
    """Its kernel is computed on every call, from a tensor that is made in `forward`."""
    taps = torch.exp(-((torch.arange(5) - 2) ** 2) / (2 * torch.tensor([1.5]) ** 2))
    return F.conv2d(x, (taps / taps.sum()).expand(3, 1, 1, 5), padding=(0, 2), groups=3)


@pytest.mark.parametrize("stock_quantizer", [False, True], ids=["our quantizer", "stock's"])
def test_a_kernel_that_is_computed_from_constants_is_folded(stock_quantizer):
    model, x = Calls(blur), torch.randn(1, 3, 8, 8)
    if stock_quantizer:
        stock = lower_on_stock(model, (x,), U55)
        assert stock is None or not stock.is_whole, "stock has since caught up"
    fixed = lower(model, (x,), U55, quantizer=make_quantizer(U55, stock=stock_quantizer))
    assert fixed.is_whole
    torch.testing.assert_close(fixed(x), model(x), atol=0.05, rtol=0)


def test_on_tosa_a_pad_loses_its_transposes_and_a_norm_leaves_the_cpu():
    model = nn.Sequential(conv(), nn.InstanceNorm2d(8), conv(padding_mode="circular")).eval()
    fixed = lower(model, (x := torch.randn(1, 8, 6, 10),), FP)
    assert fixed.is_whole
    assert fixed.tosa_operators["TRANSPOSE"] == 2
    assert any("fewer elements" in finding.reason for finding in fixed.findings)
    fixed.assert_matches(x)


def test_work_stays_on_the_cpu_if_the_npu_would_need_too_much_scratch():
    spec = compile_spec(U55)
    if not hasattr(spec, "max_scratch_size"):
        pytest.skip("this ExecuTorch has no limit on the scratch")
    x = torch.randn(1, 4, 16, 16)
    model = Calls(lambda m, x: F.max_pool2d(x.flip(3)[..., :2, :], 1))
    program = torch.export.export(quantize(model, (x,), make_quantizer(U55, stock=True)), (x,))
    spec.max_scratch_size = x.numel() * 3 // 2
    partitioner = EthosUPartitioner(spec)
    to_edge_transform_and_lower(program, partitioner=[partitioner])
    assert [(f.rule, f.kind) for f in partitioner.findings if f.kind == "refused"] == [
        ("memory-limit", "refused"),
        ("delegate-flip", "refused"),
    ]


@pytest.mark.parametrize("growth", [-0.1, math.nan, "10%", None])
def test_a_bad_limit_on_sram_is_named(growth):
    with pytest.raises(ValueError, match="max_sram_growth is a share"):
        EthosUPartitioner(compile_spec(U55), max_sram_growth=growth)


@pytest.mark.parametrize("using", [to_edge_transform_and_lower, to_backend])
@pytest.mark.sample(1)
def test_an_argument_that_export_dropped_is_put_back(using):
    model = Calls(lambda m, x: (F.hardtanh(m.a(x), 0, 1), F.hardtanh(x)), a=conv(2, 2, 1))
    x = 2 * torch.randn(1, 2, 4, 4)
    assert lower_on_stock(model, (x,), U55, using=using) is None, "stock has since caught up"
    fixed = lower(model, (x,), U55, using=using)
    assert fixed.is_whole
    fixed.assert_matches(x, steps=1)


def test_a_grouped_transposed_convolution_stays_on_the_npu():
    torch.manual_seed(0)
    model, x = nn.ConvTranspose2d(4, 8, 2, 2, groups=2), torch.randn(1, 4, 3, 5)
    with pytest.raises(RuntimeError, match="size of tensor"):
        quantize(model, (x,), make_quantizer(U55, stock=True))
    fixed = lower(model, (x,), U55)
    assert fixed.is_whole
    assert (fixed(x) - model(x)).norm() < 0.03 * model(x).norm()


def test_a_concat_of_many_tensors_keeps_to_tosas_level():
    model = Calls(lambda m, x: torch.cat([x, x + 1] * 35, 1))
    fixed = lower(model, (x := torch.randn(1, 2, 3),), FP)
    assert fixed.tosa_operators["CONCAT"] == 3
    fixed.assert_matches(x)


def test_a_dump_has_its_delegates_tag_in_its_name(tmp_path):
    x = torch.randn(3, 4, 5)
    quantized = quantize(Calls(lambda m, x: x.flip(0)), (x,), make_quantizer(U85))
    partitioner = make_partitioner(U85, dump_to=str(tmp_path))
    to_edge_transform_and_lower(torch.export.export(quantized, (x,)), partitioner=[partitioner])
    assert list(tmp_path.glob("output_tag0_*.tosa"))
