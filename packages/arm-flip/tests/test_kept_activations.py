"""A ReLU survives when its result shares a range with signed values."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from arm_lowering import (
    INT,
    U55,
    Calls,
    conv,
    lower,
    lower_on_stock,
    make_quantizer,
    quantize,
    to_backend,
)
from arm_models import batch_norm
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e

import core_dimorder

X = torch.randn(1, 4, 4, 6, generator=torch.Generator().manual_seed(0))


def with_layers(function):
    torch.manual_seed(0)
    up, norm = nn.ConvTranspose2d(4, 4, 1), batch_norm(4)
    return Calls(function, a=conv(4, 4), b=conv(4, 4), up=up, norm=norm, fc=nn.Linear(6, 6))


def decoder(m, x):
    return torch.cat([x, m.a(x).relu()], 1)


def other_kinds(m, x):
    return (
        torch.cat([F.hardtanh_(m.norm(m.a(x)), 0.0, 6.0).transpose(1, 2), x], 3),
        torch.stack([m.up(x).relu_(), m.fc(x).relu(), x]),
        F.pad(m.b(x + 1).relu(), (1, 1), value=-2.0),
    )


def is_right(lowered):
    try:
        lowered.assert_matches(X, steps=1)
    except AssertionError as error:
        if "not close" not in str(error):
            raise
        return False
    return lowered.is_whole


def test_the_partitioner_alone_keeps_it_at_no_cost():
    quantized = quantize(with_layers(decoder), (X,), make_quantizer(U55, stock=True))
    fixed = lower(quantized, (X,), U55, quantizer=None)
    assert is_right(fixed)
    stock = lower_on_stock(quantized, (X,), U55, quantizer=None)
    if stock and is_right(stock):
        warnings.warn("stock now keeps this activation", stacklevel=1)
    if stock and stock.is_whole:
        assert fixed.cycles <= 1.02 * stock.cycles


def test_the_partitioner_alone_keeps_every_kind():
    lowered = lower(with_layers(other_kinds), (X,), INT, quantizer=make_quantizer(INT, stock=True))
    assert is_right(lowered)
    assert [finding.rule for finding in lowered.findings].count("keep-activation") == 4


@pytest.mark.parametrize(
    ("function", "kept", "composable"),
    [
        (decoder, 1, True),
        pytest.param(other_kinds, 4, True, marks=pytest.mark.sweep),
        pytest.param(other_kinds, 4, False, marks=pytest.mark.sweep),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_quantizer_keeps_it_for_stocks_partitioner(function, kept, composable):
    quantizer = make_quantizer(INT, use_composable_quantizer=composable)
    lowered = lower(with_layers(function), (X,), INT, stock=True, quantizer=quantizer)
    lowered.assert_matches(X, steps=1)
    assert lowered.tosa_operators["CLAMP"] >= kept


def test_our_entry_point_keeps_it_with_stocks_quantizer_and_partitioner():
    using = core_dimorder.to_edge_transform_and_lower
    assert is_right(lower(with_layers(decoder), (X,), INT, stock=True, using=using))


def test_a_training_checkpoint_from_stock_loads():
    stock, ours = (make_quantizer(U55, stock=each, qat=True) for each in (True, False))
    saved, resumed = (
        prepare_qat_pt2e(torch.export.export(with_layers(decoder), (X,)).module(), quantizer)
        for quantizer in (stock, ours)
    )
    assert list(resumed.state_dict()) == list(saved.state_dict())


@pytest.mark.sweep
def test_it_is_kept_in_training_with_16_bits():
    model = with_layers(lambda m, x: torch.cat([x, m.norm(m.a(x)).relu()], 1)).train()
    quantizer = make_quantizer(INT, bits=16, qat=True)
    lowered = lower(quantize(model, (X,), quantizer, lambda m: m(X)), (X,), INT, quantizer=None)
    assert lowered.is_whole
    assert lowered(X)[:, 4:].min() == 0


def test_a_relu6_that_cannot_saturate_stays_on_the_npu():
    model = with_layers(lambda m, x: torch.cat([x * 9, F.hardtanh(m.a(x * 9), 0.0, 6.0)], 1))
    assert is_right(lower(model, (X,), INT))


def test_to_backend_which_runs_no_rules_keeps_it_too():
    quantizer = make_quantizer(INT, stock=True)
    assert is_right(lower(with_layers(decoder), (X,), INT, quantizer=quantizer, using=to_backend))


def test_a_relu_that_saturation_does_replace_is_left_to_stock():
    model = with_layers(lambda m, x: torch.cat([m.a(x).relu(), F.hardtanh(m.b(x), 0.0, 6.0)], 1))
    stock, fixed = (quantize(model, (X,), make_quantizer(INT, stock=s)) for s in (True, False))
    assert fixed.code == stock.code
    assert "CLAMP" not in lower(fixed, (X,), INT, quantizer=None).tosa_operators
