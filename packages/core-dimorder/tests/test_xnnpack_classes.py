"""The two classes: stock's arguments, rules of the user's, and what the caller relies on."""

import copy
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from dimorder_harness import Calls, export, last
from executorch.backends.xnnpack.partition.config.gemm_configs import ConvolutionConfig
from executorch.backends.xnnpack.partition.config.xnnpack_config import ConfigPrecisionType
from torch import nn
from xnnpack_lowering import StockPartitioner, StockQuantizer, int8_config, quantize, rewrites

from core_dimorder import Rewrite, Rule
from core_dimorder.xnnpack import XnnpackPartitioner, XNNPACKQuantizer

X = torch.randn(1, 3, 4, 4)
NEGATION = Rule(
    "negation",
    {torch.ops.aten.neg.default},
    lambda node, _: Rewrite("a product", {node: partial(torch.mul, node.args[0], -1.0)}),
)


def decoder():
    layers = nn.Conv2d(3, 4, 1), nn.Upsample(scale_factor=2), nn.Conv2d(4, 8, 3, padding=1)
    return nn.Sequential(*layers, Calls(torch.neg))


def test_the_classes_are_stocks_and_take_rules_of_the_users():
    partitioner, quantizer = (
        XnnpackPartitioner(rules=[NEGATION]),
        XNNPACKQuantizer(rules=[NEGATION]),
    )
    assert isinstance(partitioner, StockPartitioner)
    assert isinstance(quantizer, StockQuantizer)
    partitioner.transform_for_pre_decomposition(export(decoder(), X))
    quantizer.set_global(int8_config()).transform_for_annotation(export(decoder(), X).module())
    assert rewrites(partitioner.findings) == {"upsampling", "negation"}
    assert rewrites(quantizer.findings) == {"negation"}


@pytest.mark.parametrize(
    ("options", "x", "reason"),
    [
        ({"per_op_mode": True}, X, "per_op_mode"),
        ({"configs": [ConvolutionConfig]}, X, "`configs`"),
        ({"config_precisions": ConfigPrecisionType.DYNAMIC_QUANT}, X, "`config_precisions`"),
        ({"force_non_static_weights_for_f32_linear": True}, X, "weights may change"),
        ({}, last(X), "core_dimorder.to_edge_transform_and_lower"),
    ],
)
def test_the_rules_for_speed_stand_back_where_they_could_lose(options, x, reason):
    _, findings = XnnpackPartitioner(rules=[NEGATION], **options).rewrite(export(decoder(), x))
    assert rewrites(findings) == {"negation"}
    assert (findings[-1].kind, reason in findings[-1].reason) == ("notice", True)


def test_the_callers_program_is_left_unchanged():
    program = export(decoder(), X)
    graph, state = str(program.graph), copy.deepcopy(program.state_dict)
    XnnpackPartitioner().transform_for_pre_decomposition(program)
    assert str(program.graph) == graph
    torch.testing.assert_close(program.state_dict, state, atol=0, rtol=0)


@pytest.mark.parametrize(
    "configure",
    [
        lambda q: q.set_global(int8_config(is_qat=True)),
        lambda q: q.set_global(int8_config(is_dynamic=True, is_per_channel=True)),
        lambda q: q.set_operator_type(torch.ops.aten.conv2d.default, int8_config()),
        lambda q: q.set_global(int8_config()).set_filter_function(lambda n: "conv2d" in n.name),
    ],
    ids=["training", "dynamic", "by operator", "by filter"],
)
def test_layers_stay_if_they_will_be_trained_or_are_picked_out(configure):
    model = decoder()
    prepared = configure(XNNPACKQuantizer()).transform_for_annotation(export(model, X).module())
    assert dict(prepared.named_parameters()).keys() == dict(model.named_parameters()).keys()


def test_a_pad_keeps_the_scale_of_its_operand():
    def scales(quantizer):
        model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReflectionPad2d(-1), nn.Conv2d(4, 4, 1))
        bright_border = F.pad(torch.rand(1, 3, 2, 2), (1, 1, 1, 1), value=10)
        graph = quantize(model, bright_border, quantizer=quantizer).graph
        (pad,) = graph.find_nodes(op="call_function", target=torch.ops.aten.pad.default)
        return {node.args[1] for node in (pad.args[0], *pad.users)}

    torch.manual_seed(0)
    assert len(scales(XNNPACKQuantizer())) == 1
    assert len(scales(StockQuantizer())) == 2


def test_the_example_writes_a_checked_pte(tmp_path, capsys):
    script = Path(__file__).parents[3] / "examples" / "xnnpack.py"
    if not script.exists():
        pytest.skip("the examples are not part of the source distribution")
    example = runpy.run_path(str(script))
    layers = torch.nn.Sequential(decoder(), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    frame = torch.randint(256, (1, 480, 640, 3), dtype=torch.uint8)
    example["main"](example["Classifier"](layers), frame, tmp_path / "model.pte")
    assert (tmp_path / "model.pte").stat().st_size > 0
    assert "folded into the first convolution" in capsys.readouterr().out
