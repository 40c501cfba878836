"""A buffer that a method writes: its first value, and who sees the write."""

import pytest
import torch
import torch.nn.functional as F
from dimorder_harness import Calls, Pte, export, fails, lower_on_stock
from executorch import exir
from executorch.exir.passes import MemoryPlanningPass
from torch import nn
from xnnpack_lowering import StockPartitioner

import core_dimorder
from core_dimorder.xnnpack import XnnpackPartitioner

SHAPE = (1, 4, 16, 16)
ROUTES = {
    "ours": (core_dimorder, lambda: [XnnpackPartitioner()]),
    "stock_entry": (exir, lambda: [XnnpackPartitioner()]),
    "stock_partitioner": (core_dimorder, lambda: [StockPartitioner()]),
    "portable": (core_dimorder, list),
}


def lower(programs, route, config=None):
    entry, partitioners = ROUTES[route]
    return Pte(entry.to_edge_transform_and_lower(programs, partitioner=partitioners()), config)


def frames():
    return [[torch.randn(SHAPE)] for _ in range(3)]


def smooth(layer, level, x):
    level.copy_(0.75 * level + 0.25 * x)
    return layer(x - level)


def smooth_features(layer, level, x):
    level.mul_(0.75).add_(0.25 * layer(x))
    return x - level


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("forward", [smooth, smooth_features])
@pytest.mark.sample(2, per="forward")
def test_a_buffer_starts_with_its_value_with_or_without_gradients(forward, route):
    model, runs = Calls(forward, nn.Conv2d(4, 4, 1), torch.rand(SHAPE)), frames()
    lower(export(model, *runs[0]), route).assert_matches(model, *runs)
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("forward", [smooth, smooth_features])
def test_stock_loses_that_state(forward):
    model, runs = Calls(forward, nn.Conv2d(4, 4, 1), torch.rand(SHAPE)), frames()
    assert fails(lambda: lower_on_stock(model, *runs[0]).assert_matches(model, *runs))


def test_a_buffer_of_zeros_adds_no_bytes():
    model, x = Calls(smooth, nn.Conv2d(4, 4, 1), torch.zeros(SHAPE)), torch.randn(SHAPE)
    ours, stock = lower(export(model, x), "portable"), lower_on_stock(model, x)
    assert len(ours.program.buffer) == len(stock.program.buffer)


def set_gain(layer, gain, x):
    gain.copy_(x.mean((2, 3), keepdim=True) + 2)
    return x + 1


READERS = {
    "scale": lambda layer, gain, x: layer(x) * gain,
    "shift": lambda layer, gain, x: layer(x - gain),
    "weight": lambda layer, gain, x: F.conv2d(layer(x), gain),
}


@pytest.mark.parametrize(
    ("reader", "route"),
    [
        ("scale", "stock_entry"),
        ("shift", "stock_entry"),
        ("scale", "ours"),
        ("weight", "ours"),
        ("weight", "stock_partitioner"),
    ],
)
def test_a_delegate_reads_what_a_later_method_writes(reader, route):
    layer, gain, x = nn.Conv2d(4, 4, 1), torch.full((1, 4, 1, 1), 3.0), torch.randn(SHAPE)
    read, write = Calls(READERS[reader], layer, gain), Calls(set_gain, layer, gain)
    planning = MemoryPlanningPass(share_mutable_buffers=True)
    config = exir.ExecutorchBackendConfig(memory_planning_pass=planning)
    pte = lower({"forward": export(read, x), "write": export(write, x)}, route, config)
    assert pte.delegates

    loaded = pte.open()  # Its methods share their memory.
    run, update = map(loaded.load_method, ("forward", "write"))
    if route != "stock_entry":
        torch.testing.assert_close(run.execute([x])[0], read(x))
    update.execute([x])
    write(x)
    torch.testing.assert_close(run.execute([x])[0], read(x))
