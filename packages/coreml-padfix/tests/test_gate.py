"""What no rule can make legal runs on the CPU, and the user hears of it."""

import math

import pytest
import torch
import torch.nn.functional as F
from coreml_lowering import (
    FP32,
    IOS18,
    Model,
    assert_as_on_stock,
    checked,
    export,
    lower,
    specs,
    stock_fails,
)
from executorch.backends.apple.coreml import partition as stock
from executorch.exir import to_edge
from torch import nn

from core_dimorder import apply_rules, to_edge_transform_and_lower
from coreml_padfix import RULES, CoreMLPartitioner

RANK_6 = (1, 2, 2, 3, 4, 5)


def to_backend(programs, partitioner=None):
    partitioner = partitioner or CoreMLPartitioner(compile_specs=specs(**IOS18))
    return checked(to_edge(programs).to_backend(partitioner), partitioner)


@pytest.mark.parametrize(
    ("x", "arguments", "reason"),
    [
        (torch.rand(RANK_6), ((2, -1),), "only up to rank 5"),
        (torch.rand(1, 2, 4).bfloat16(), ((2, 1), "circular"), "no torch.bfloat16"),
        (torch.rand(1, 2, 4).bfloat16(), ((2, -1), "replicate"), "no torch.bfloat16"),
        (torch.arange(8).byte().view(1, 2, 4), ((2, 1), "reflect"), "no input of torch.uint8"),
        (torch.arange(4), ((2, 1), "constant", 2**40), "32 bits"),
        (torch.rand(2, 0), ((2, 1),), "no empty tensors"),
    ],
)
@pytest.mark.sample(3)
def test_a_refused_pad_runs_on_the_cpu_with_a_warning(x, arguments, reason):
    model = Model(lambda x: F.pad(x, *arguments))
    with pytest.warns(UserWarning, match=reason):
        lowered = lower(export(model, x))
    (finding,) = lowered.of_kind("refused")
    assert reason in finding.reason
    assert lowered.delegates == 0
    lowered.assert_matches(model, x, tolerance=0)


def test_a_refused_pad_is_an_error_when_the_full_graph_is_asked_for():
    program = export(lambda x: F.pad(x, (1, 1)), torch.rand(RANK_6))
    with pytest.raises(NotImplementedError, match=r"(?s)lower_full_graph=True.*rank 5"):
        lower(program, CoreMLPartitioner(lower_full_graph=True))


def test_the_full_graph_does_not_need_an_optional_rule():
    def model(x):
        y = x + 1
        y.view(2, 1, 1, 2, 1, 2).view(4, 2).mul_(2)
        return y

    lowered = lower(export(model, torch.randn(2, 4)), CoreMLPartitioner(lower_full_graph=True))
    assert [(f.rule, f.kind) for f in lowered.findings] == [("join-reshapes", "refused")]


def test_a_legal_pad_stays_native_beside_a_refused_one():
    def model(x):
        deep = F.pad(x.relu().view(1, 2, 2, 2, 2, 4).sin(), (1, 1)).sin()
        return F.pad(deep.view(1, 2, 8, 6), (1, 1, 1, 1), "reflect")

    x = torch.randn(1, 2, 8, 4)
    with pytest.warns(UserWarning, match="rank 5"):
        lowered = lower(export(model, x))
    assert lowered.on_cpu.count("aten.constant_pad_nd.default") == 1
    assert sorted(lowered.mil_operators) == ["pad", "relu"]
    lowered.assert_matches(model, x)


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (lambda x: F.pad(F.pad(x, (0, 3, -2, 0)), (0, 0, 1, 1)), torch.rand(3, 2, 4)),
        (lambda x: F.pad(x, (-1, 1), value=2**40), torch.arange(4)),
    ],
)
def test_no_piece_of_a_refused_pad_reaches_a_delegate(model, x):
    with pytest.warns(UserWarning, match="stays off Core ML"):
        lowered = lower(export(model, x))
    assert lowered.delegates == 0
    lowered.assert_matches(model, x, tolerance=0)


def test_no_empty_tensor_enters_or_leaves_a_delegate():
    def model(x):
        return F.pad(x.relu()[:, :0], (1, 1), value=2), x.sin()[:0]

    x = torch.randn(2, 4)
    with pytest.warns(UserWarning, match="no empty tensors"):
        lowered = lower(export(model, x))
    assert sorted(lowered.mil_operators) == ["relu", "sin"]
    lowered.assert_matches(model, x)


def test_no_delegate_gives_int8():
    model = Model(lambda x, conv: conv(x).argmax(1).to(torch.int8), nn.Conv2d(3, 5, 1))
    x = torch.randn(1, 3, 4, 4)
    lowered = lower(export(model, x), **FP32)
    assert lowered.on_cpu == ["dim_order_ops._to_dim_order_copy.default"]
    assert lowered.mil_operators == ["conv", "reduce_argmax"]
    lowered.assert_matches(model, x)


@pytest.mark.parametrize(
    ("pool", "reason"),
    [
        (lambda x: F.max_pool2d(x, 3, 2, return_indices=True), "gives no indices"),
        (lambda x: F.max_pool1d(x[0], 2, return_indices=True), "gives no indices"),
        (lambda x: F.max_pool2d(x, 2, 1, dilation=2), "has no dilation"),
    ],
)
def test_a_pooling_that_core_ml_lacks_stays_off_it_alone(pool, reason):
    model = Model(lambda x, conv: pool(F.max_pool2d(conv(x), 2, 1)), nn.Conv2d(3, 2, 1))
    x = torch.randn(1, 3, 7, 7)
    assert stock_fails(model, x)
    with pytest.warns(UserWarning, match=reason):
        lowered = lower(export(model, x), **FP32)
    assert len(lowered.of_kind("refused")) == 1
    assert {"conv", "max_pool"} <= set(lowered.mil_operators)
    lowered.assert_matches(model, x)


def test_an_empty_tensor_that_coremltools_drops_splits_nothing():
    assert_as_on_stock(
        lambda x: torch.cat([torch.tensor([]), x[:, :0], x], 1) + 1, torch.rand(2, 4)
    )


def test_an_amount_that_core_ml_cannot_compute_is_worked_out_on_the_cpu():
    def model(x):
        return F.pad(x.relu(), (0, math.ceil(x.shape[1] / 3 / 2))).sin()

    with pytest.warns(UserWarning, match="not integer arithmetic"):
        lowered = lower(export(model, torch.randn(2, 9), {1: (4, 99)}))
    assert lowered.mil_operators == ["relu"]
    lowered.assert_matches(model, torch.randn(2, 21))


def test_pads_in_control_flow_run_on_the_cpu_and_the_rest_stays_delegated():
    def model(x):
        return torch.cond(
            x.sum() > 0,
            lambda y: F.pad(y, (1,) * 6, "reflect"),
            lambda y: F.pad(y, (1,) * 6, "circular"),
            (F.pad(x, (1, 1, 1, 1, 0, 0), "reflect"),),
        )

    x = torch.rand(1, 2, 4, 4, 4)
    with pytest.warns(UserWarning, match="control flow"):
        lowered = lower(export(model, x))
    assert lowered.on_cpu == ["cond"]
    assert "pad" in lowered.mil_operators
    lowered.assert_matches(model, x)
    lowered.assert_matches(model, -x)


def test_an_amount_that_the_cpu_would_need_from_core_ml_is_a_clear_error():
    def model(x):
        padded = F.pad(x, (0, -x.shape[1] % 8))
        return padded.asinh()[:, : x.shape[1]]

    with pytest.raises(NotImplementedError, match="Export with static shapes"):
        lower(export(model, torch.randn(2, 9), {1: (4, 99)}))


@pytest.mark.parametrize(
    ("model", "x", "dynamic"),
    [
        (lambda x: F.pad(x, (1, 2), value=50257), torch.arange(4), None),
        (lambda x: F.pad(x.relu(), (0, x.shape[1] // 2)).sin(), torch.rand(2, 9), {1: (4, 99)}),
        (lambda x: F.avg_pool2d(x, 3, 1, [1]), torch.rand(1, 2, 4, 4), None),
        (nn.AvgPool2d(2), torch.rand(2, 4, 4), None),
        (nn.AvgPool2d(2, ceil_mode=True), torch.rand(1, 2, 3, 3), None),
        (lambda x: x // 1, torch.tensor([1.5, -0.25]), None),
        (lambda x: x @ torch.ones(2, 3, dtype=x.dtype), torch.arange(4).view(2, 2), None),
        (nn.GroupNorm(2, 4), torch.rand(1, 4, 2, 3, 3), None),
        (lambda x: 1 / x, torch.tensor([2**-10, 3.0]), None),
    ],
)
@pytest.mark.sample(4)
def test_to_backend_gates_what_the_rules_would_have_delegated(model, x, dynamic):
    program = export(model, x, dynamic)
    with pytest.warns(UserWarning, match="apply coreml_padfix.RULES"):
        gated = to_backend(program)
    assert gated.on_cpu
    gated.assert_matches(model, x)

    rewritten = to_backend(apply_rules(program, RULES)[0])
    assert rewritten.on_cpu == []
    rewritten.assert_matches(model, x, tolerance=5e-3)


def test_our_entry_point_gates_stocks_partitioner():
    def model(x):
        video = F.pad(x[None], (1,) * 6, "reflect")
        pooled = F.avg_pool2d(x.sin(), 2, ceil_mode=True)
        return video, pooled, x // 1, F.pixel_unshuffle(x[..., 1:, 1:], 2), F.pad(x, (1, -1))

    x, partitioner = torch.randn(1, 2, 5, 5), stock.CoreMLPartitioner()
    assert stock_fails(model, x)
    with pytest.warns(UserWarning, match="coreml_padfix's partitioner"):
        edge = to_edge_transform_and_lower(export(model, x), partitioner=[partitioner])
    lowered = checked(edge, edge)
    assert {"aten.avg_pool2d.default", "aten.div.Tensor_mode"} <= set(lowered.on_cpu)
    assert len(lowered.of_kind("refused")) == len(lowered.on_cpu)
    assert "sin" in lowered.mil_operators
    lowered.assert_matches(model, x)


def test_our_entry_point_leaves_stocks_partitioner_what_it_gets_right():
    program = export(nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect"), torch.rand(1, 2, 5, 5))
    edge = to_edge_transform_and_lower(program, partitioner=[stock.CoreMLPartitioner()])
    lowered = checked(edge, edge)
    assert (lowered.findings, lowered.on_cpu, lowered.mil_operators) == ([], [], ["pad", "conv"])


def test_to_backend_keeps_the_integers_of_a_decomposed_pad_exact():
    model, x = nn.ReplicationPad1d(2), torch.randint(2**30, (1, 2, 4))
    lowered = to_backend(export(model, x))
    assert lowered.on_cpu == []
    lowered.assert_matches(model, x)


def test_findings_cover_every_method_of_a_call_of_to_backend():
    program = export(lambda x: F.pad(x, (1, 1)), torch.arange(4))
    other = export(lambda x: F.pad(x, (1, 1)), torch.rand(RANK_6))
    partitioner = CoreMLPartitioner()
    with pytest.warns(UserWarning, match="stays off Core ML"):
        assert len(to_backend({"a": program, "b": other}, partitioner).findings) == 2
    # to_backend does not say where a model starts, so the next one's findings are added.
    with pytest.warns(UserWarning, match="stays off Core ML"):
        assert len(to_backend(program, partitioner).findings) == 3
