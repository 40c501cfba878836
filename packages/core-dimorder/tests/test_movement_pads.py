"""Pads as slices and concats, against `F.pad`."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from core_dimorder.movement.pads import Pad, Toolbox, by_slices

aten = torch.ops.aten

MODES = ("constant", "reflect", "replicate", "circular")
TOOLBOXES = (
    Toolbox(),
    Toolbox(max_concat=2),
    Toolbox(flips=True, max_copies=1, max_concat=5),
    Toolbox(pads_axis=lambda x, mode, axis, width: axis == -2),
)


def widths(mode, size):
    """Every (before, after) that PyTorch accepts on an axis, up to twice its size."""
    for before, after in itertools.product(range(1 - size, 2 * size), repeat=2):
        kept = size + min(before, 0) + min(after, 0)
        most = {"reflect": size - 1, "circular": kept}.get(mode, 2 * size)
        if kept > 0 and max(before, after) <= most:
            yield before, after


@pytest.mark.parametrize("tools", TOOLBOXES)
@pytest.mark.parametrize("mode", MODES)
def test_slices_and_concats_equal_the_pad(mode, tools):
    x, value = torch.arange(24.0).view(1, 2, 3, 4), 7 if mode == "constant" else None
    others = [itertools.cycle(widths(mode, size)) for size in (3, 2)]
    for pairs, axes in itertools.product(zip(widths(mode, 4), *others, strict=False), (1, 2, 3)):
        amounts, sample = sum(pairs[:axes], ()), x[0] if axes == 1 else x
        expected = F.pad(sample, amounts, mode, value)
        assert torch.equal(by_slices(sample, amounts, mode, value, tools), expected), amounts


@pytest.mark.parametrize("mode", MODES[1:])
def test_a_backend_without_tools_gets_only_slices_and_short_concats(mode):
    tools = Toolbox(max_concat=4)
    graph = make_fx(lambda x: by_slices(x, (6, 5), mode, tools=tools))(torch.rand(1, 2, 8)).graph
    calls = [node for node in graph.nodes if node.op == "call_function"]
    assert {node.target for node in calls} == {aten.slice.Tensor, aten.cat.default}
    assert max(len(node.args[0]) for node in calls if node.target is aten.cat.default) <= 4
    assert sum(node.meta["val"].shape[-1] >= 8 for node in calls) == 1


def test_a_circular_pad_wider_than_what_a_crop_leaves_keeps_wrapping():
    x = torch.arange(4)
    assert by_slices(x, (-2, 3), "circular").tolist() == [2, 3, 2, 3, 2]
    assert by_slices(x, (3, -2), "circular").tolist() == [1, 0, 1, 0, 1]


def test_every_spelling_has_one_description():
    def model(x):
        return aten.replication_pad2d(x, [0, 0, 1, 2]), aten._pad_enum(x, [0, 0, 1, 2], 1), x.neg()

    graph = make_fx(model, pre_dispatch=True, tracing_mode="fake")(torch.rand(1, 2, 3, 4)).graph
    described = [str(pad) for pad in map(Pad.of, graph.nodes) if pad]
    assert described == ["replicate padding on axis 2 of 4"] * 2
