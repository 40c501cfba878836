"""Every row of the kernel table, run in channels_last on the runtime."""

import functools

import executorch.kernels.quantized  # noqa: F401  Registers the out variants of quantize.
import pytest
import torch
from dimorder_harness import BEFORE_1_6, NCHW, NDHWC, NHWC, Calls, Pte, export, image, last, lower
from executorch.exir import EdgeCompileConfig
from torch import nn
from torch.nn import functional

from core_dimorder import to_edge_transform_and_lower
from core_dimorder.layout import kernels

aten, quantized = torch.ops.aten, torch.ops.quantized_decomposed
QPARAMS = (0.05, 3, -128, 127, torch.int8)
ROWS = sorted(kernels.ELEMENTWISE, key=lambda row: row.__name__)


def call_row(row, x, y, i, j, mask):
    """Call an elementwise row on operands of the kinds that its schema asks for."""
    op, name = row._op, row._op._opname
    special = {
        aten.where.self: lambda: op(mask, x, y),
        aten.clamp.default: lambda: op(x, 0.3, 0.6),
        aten.clamp.Tensor: lambda: op(x, y, y + y),
        aten.div.Tensor_mode: lambda: op(x, y, rounding_mode="floor"),
        aten.pow.Scalar: lambda: op(1.5, x),
        aten.acosh.default: lambda: op(x.exp()),
        quantized.quantize_per_tensor.default: lambda: op(x, *QPARAMS),
        quantized.dequantize_per_tensor.default: lambda: op(i, *QPARAMS),
    }
    if op in special:
        return special[op]()
    is_integer = name.startswith(("bitwise", "logical")) or name in ("eq", "ne")
    a, b, scalar = (i, j, 1) if is_integer else (x - y if name in SIGNED else x, y, 0.4)
    required = [arg for arg in op._schema.arguments if not arg.has_default_value()]
    if len(required) == 1:
        return op(a)
    return op(a, b if str(required[1].type) == "Tensor" else scalar)


SIGNED = {"abs", "ceil", "elu", "floor", "hardtanh", "leaky_relu", "relu", "round", "sign", "trunc"}


@functools.cache
def run_all_rows(shape):
    torch.manual_seed(0)
    floats = [last(torch.rand(shape) * 0.9 + 0.05) for _ in range(2)]
    integers = [last(torch.randint(0, 3, shape, dtype=torch.int8)) for _ in range(2)]
    inputs = (*floats, *integers, last(torch.rand(shape) > 0.5))
    model = Calls(lambda *operands: [call_row(row, *operands) for row in ROWS])
    config = EdgeCompileConfig(preserve_ops=[aten.logit.default, aten.elu.default])
    # Eager makes the result of `pow.Scalar` contiguous, so a fixed output would take a copy.
    program = export(model, *inputs)
    edge = to_edge_transform_and_lower(program, compile_config=config, free_outputs=True)
    producers = [node.target for node in edge.exported_program().graph.output_node().args[0]]
    pte = Pte(edge)
    return pte, producers, pte.load()(*inputs), model(*inputs)


@pytest.mark.parametrize("shape", [(2, 3, 5, 7), (2, 3, 4, 5, 6)], ids=["4d", "5d"])
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.__name__)
def test_an_elementwise_row_is_right_with_no_copy(row, shape):
    pte, producers, actual, expected = run_all_rows(shape)
    index = ROWS.index(row)
    assert producers[index] == row
    assert pte.dim_orders("outputs")[index] == (NHWC if len(shape) == 4 else NDHWC)
    assert pte.copies == 0
    torch.testing.assert_close(actual[index], expected[index], atol=1e-5, rtol=1e-4)


SPATIAL = {
    "convolution": lambda: nn.Conv2d(4, 6, 3, stride=(2, 1), padding=1, dilation=(1, 2), groups=2),
    "transposed convolution": lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2),
    "max pool": lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True, return_indices=True),
    "nearest": lambda: nn.Upsample(size=(9, 11)),
    "bilinear": lambda: nn.Upsample(size=(9, 11), mode="bilinear"),
    "bilinear, aligned": lambda: nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
}
if not BEFORE_1_6:
    SPATIAL |= {
        "pad": lambda: nn.ConstantPad2d((1, 2, 0, 3), 0.5),
        "pad of the width": lambda: nn.ConstantPad1d((2, 1), -1.0),
        "pad of every axis": lambda: nn.ConstantPad3d((1, 0, 2, 1, 1, 2), 0.0),
        "pad of the batch": lambda: Calls(lambda x: functional.pad(x, (0, 0, 0, 0, 0, 0, 1, 2))),
    }


@pytest.mark.parametrize("batch", [1, 2])
def test_every_spatial_row_is_right_with_no_copy(batch):
    layers = [make() for make in SPATIAL.values()]
    model = Calls(lambda *given: [layer(given[-1]) for layer in given[:-1]], *layers)
    x = image(batch, 4, 6, 7)
    edge = to_edge_transform_and_lower(export(last(model), x))
    assert {node.target for node in edge.exported_program().graph.nodes} >= kernels.SPATIAL
    pte = Pte(edge)
    assert pte.copies == 0
    assert set(pte.dim_orders("outputs")) == {NHWC}
    pte.assert_matches(model, (x,))


@pytest.mark.parametrize("layer", ["convolution", "transposed convolution"])
def test_a_convolution_gives_channels_last_from_a_contiguous_image(layer):
    model, x = last(SPATIAL[layer]()), torch.randn(2, 4, 6, 7)
    pte = lower(model, x)
    assert (pte.copies, pte.dim_orders("outputs")) == (int(BEFORE_1_6), [NHWC])
    pte.assert_matches(model, (x,))


@pytest.mark.skipif(BEFORE_1_6, reason="ExecuTorch 1.5 has no kernel for it")
def test_a_3d_convolution_reads_channels_last_with_no_copy():
    model, x = last(nn.Conv3d(4, 6, 2, padding=1, groups=2)), image(2, 4, 3, 5, 6)
    pte = lower(model, x)
    assert (pte.copies, pte.dim_orders("outputs")) == (0, [NDHWC])
    pte.assert_matches(model, (x,))


@pytest.mark.parametrize("row", sorted(row.__name__ for row in kernels.REDUCTIONS))
@pytest.mark.parametrize("shape", [(2, 3, 5, 7), (2, 3, 4, 5, 6)], ids=["4d", "5d"])
def test_a_reduction_row_reads_channels_last_with_no_copy(row, shape):
    reductions = {
        "aten.mean.default": lambda x: x.mean(),
        "aten.var.correction": lambda x: (x.var(1), x.var((2, 3), keepdim=True), x.var(0)),
    }
    model, x = Calls(reductions[row]), image(*shape)
    pte = lower(model, x, free_outputs=True)
    assert pte.copies == 0
    pte.assert_matches(model, (x,))


def test_a_cast_changes_layout_at_no_extra_cost():
    model = Calls(lambda x: x.float().softmax(1).to(torch.half, memory_format=torch.channels_last))
    x = last(torch.randint(0, 9, (2, 3, 5, 7), dtype=torch.uint8))
    pte = lower(model, x)
    assert pte.kernels == ["_to_dim_order_copy", "_softmax", "_to_dim_order_copy"]
    assert (pte.edge.findings, pte.dim_orders("outputs")) == ([], [NHWC])
    pte.assert_matches(model, (x,), atol=1e-3)


def test_a_row_that_broadcasts_gets_contiguous_tensors():
    model, inputs = Calls(torch.mul), (image(2, 3, 5, 7), image(2, 3, 1, 7))
    pte = lower(model, *inputs, free_outputs=True)
    assert pte.dim_orders("outputs") == [NCHW]
    copies = [finding for finding in pte.edge.findings if finding.kind == "copy"]
    assert ["cannot broadcast" in finding.reason for finding in copies] == [True, True]
    pte.assert_matches(model, inputs)


def test_a_custom_operator_gets_contiguous_tensors():
    @torch.library.custom_op("dimorder_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    program = export(Calls(lambda x: twice(functional.relu(x))), image())
    edge = to_edge_transform_and_lower(program)
    (call,) = [node for node in edge.exported_program().graph.nodes if "twice" in node.name]
    assert call.args[0].meta["val"].is_contiguous()
    assert {finding.operator for finding in edge.findings} == {"dimorder_test.twice.default"}
