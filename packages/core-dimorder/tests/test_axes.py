"""Every symmetry that the table claims is checked on real numbers, and every row is reached."""

import pytest
import torch
import torch.nn.functional as F
from dimorder_harness import Calls
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.fx import Interpreter
from torch.fx.node import map_arg

from core_dimorder.graph import is_flip, operator_of
from core_dimorder.graph.axes import _TABLE, symmetries

aten = torch.ops.aten
quantized = torch.ops.quantized_decomposed


def per_channel(x):
    settings = (x[0, :, 0, 0].abs() + 0.1, torch.arange(4), 1, -128, 127, torch.int8)
    return quantized.dequantize_per_channel(quantized.quantize_per_channel(x, *settings), *settings)


def per_tensor(x):
    settings = (0.1, 3, -128, 127, torch.int8)
    return quantized.dequantize_per_tensor(quantized.quantize_per_tensor(x, *settings), *settings)


def elementwise(x):
    row = torch.tensor([1.0, 2, 3, 4, 5, 6, 7, 8])
    y = torch.where(x > row, x * x[:, :, :1, :1], 0.5).to(torch.float64).to("cpu", torch.float32)
    y = aten._to_copy(aten.alias(y.detach()).to(device="cpu")).mT.contiguous()
    y = F.relu6(F.hardswish(F.hardswish(y), inplace=True), inplace=True)
    return F.dropout2d(F.dropout(F.dropout(y, training=False), 0.5, False, True), training=False)


def rearranging(x):
    return (
        x.permute(0, 2, 3, 1).transpose(-1, 1).movedim(1, 3).swapaxes(0, 2)[0, 0].t(),
        x.flatten(2).unflatten(1, (2, 2)).unsqueeze(2).squeeze().reshape(4, 2, 4, 12),
        (x.view(2, 2, 12, 8), aten._unsafe_view(x, (8, 48)), x.flip(1, -1)),
        (
            x[:, :1].expand(3, 2, 5, 6, 8),
            x.repeat(2, 1, 2, 1, 3),
            x[:, :, 1:5:2],
            x.narrow(3, 0, 2),
        ),
        (torch.cat([x, -x], -2), torch.concat([x, x]), torch.stack([x, -x], 2), x.cumsum(1)),
        (F.pad(x, (1, 1, 2, 0), "reflect"), F.pad(x, (2, 2, 1, 1), "circular")),
        aten.constant_pad_nd(x, (-1, -1, 0, 1, 1, 1)),
    )


def reducing(x):
    return (
        (x.sum(), x.sum((1, -1)), x.mean(2, True), x.prod(1), x.amax((0, 2)), x.amin(), x.max()),
        (x.min(), (x > 1).any(1), (x > -1).all(-1, True), x.var(3), x.std((2, 3), keepdim=True)),
        (x.logsumexp(1), torch.linalg.vector_norm(x, dim=2), x.softmax(1), x.log_softmax(-1)),
        (aten._softmax(x, 2, False), aten._log_softmax(x, 0, False)),
    )


def normalising(x):
    a, b, c, d = (x[0, :, 0, i].abs() + 0.1 for i in range(4))
    return (
        (F.batch_norm(x, a, b, c, d), F.group_norm(x, 2, a, b), F.instance_norm(x, weight=a)),
        (F.layer_norm(x, (6, 8), x[0, 0], x[0, 1]), F.prelu(x, a), F.prelu(x, a[:1])),
    )


def multiplying(x):
    w = x[0, 0]
    return (
        (F.linear(x, w, w[:, 0]), x @ w.t(), x @ x[:1, :1].mT),
        (torch.mm(w, x[1, 1].t()), torch.bmm(x[0], x[1].mT)),
    )


def windowed(x):
    line, volume = x[0], x[:, None]
    return (
        (F.max_pool1d(line, 2), F.avg_pool1d(line, 3, 2), F.adaptive_avg_pool1d(line, 3)),
        (F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, (2, 3)), F.adaptive_avg_pool2d(x, (4, 3))),
        (F.max_pool3d(volume, 2), F.avg_pool3d(volume, 3), F.adaptive_avg_pool3d(volume, 3)),
        (F.interpolate(x, scale_factor=(2, 2.1)), F.interpolate(x, size=(9, 16))),
        F.interpolate(x, scale_factor=2, mode="bilinear"),
        (F.conv1d(line, x[1, :, :, :3]), F.conv_transpose1d(line, x[1].transpose(0, 1), stride=2)),
        (F.conv2d(x, x[..., :2, :3], padding="same"), F.conv2d(x[0], x[..., :2], padding="valid")),
        (F.conv3d(volume, volume[..., :2, :2, :2]), F.conv_transpose3d(volume, volume[:1])),
        F.conv_transpose2d(x, x[0, :, :, :6].reshape(4, 4, 3, 3), None, 2, 1, (0, 1), groups=2),
        aten.convolution(x, x[..., :3, :3], None, [2, 1], [1, 1], [1, 1], False, [0, 0], 1),
    )


SAMPLES = [
    per_channel,
    per_tensor,
    elementwise,
    rearranging,
    reducing,
    normalising,
    multiplying,
    windowed,
]


def check_symmetries(model, x):
    """Reverse each symmetry's operands, and compare. Returns the nodes that had a symmetry."""
    module = torch.export.export(model, (x,)).module(check_guards=False)
    values, checked = {}, []

    class Recorder(Interpreter):
        def run_node(self, node):
            result = super().run_node(node)
            values[node] = result.detach().clone() if torch.is_tensor(result) else result
            return result

    Recorder(module).run(x)
    for node in module.graph.nodes:
        for symmetry in filter(None, symmetries(node)):

            def reversed_value(value, symmetry=symmetry):
                return values[value].flip([axis for each, axis in symmetry if each is value])

            args, kwargs = map_arg((node.args, node.kwargs), reversed_value)
            if is_flip(node) and len(symmetry) == 1:  # The flip gives up that axis.
                ((_, axis),) = symmetry
                args = (args[0], [dim for dim in args[1] if dim % x.dim() != axis])
            result = node.target(*args, **kwargs)
            if result is not None:
                expected = reversed_value(node)
                torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4, msg=str(node))
            checked.append(node)
    return checked


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_every_row_of_the_table_holds():
    torch.manual_seed(0)
    reached = set()
    for sample in SAMPLES:
        model = Calls(sample)
        for node in check_symmetries(model, torch.randn(2, 4, 6, 8)):
            reached |= {operator_of(node), operator_of(node).overloadpacket}
    # `sym_size` appears only with dynamic shapes, which the tests of the rules cover.
    assert set(_TABLE) - reached == {aten.sym_size}


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(
    size=st.integers(7, 10),
    kernel=st.integers(1, 4),
    stride=st.integers(1, 3),
    padding=st.integers(0, 2),
    dilation=st.integers(1, 2),
    groups=st.sampled_from([1, 2, 4]),
    ceil=st.booleans(),
)
def test_windows_are_mirrored_only_where_that_is_exact(
    size, kernel, stride, padding, dilation, groups, ceil
):
    torch.manual_seed(0)
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    pool = (kernel, stride, min(padding, kernel // 2))
    model = Calls(
        lambda a, b, c, d, x: (a(x), b(x), c(x), d(x)),
        nn.Conv2d(4, 8, kernel, **geometry),
        nn.ConvTranspose2d(4, 8, kernel, output_padding=(stride - 1, 0), **geometry),
        nn.MaxPool2d(*pool, dilation, ceil_mode=ceil),
        nn.AvgPool2d(*pool, ceil_mode=ceil),
    )
    assert check_symmetries(model, torch.randn(2, 4, size, size + 1))
