"""The rules see a model whole: one budget for its size, and every method's writes."""

import math

import pytest
import torch
import torch.nn.functional as F
from against_stock import assert_costs_no_more
from dimorder_harness import Calls, Pte, export
from executorch import exir
from executorch.exir.passes import MemoryPlanningPass
from torch import nn
from xnnpack_lowering import StockPartitioner, error, lower, rewrites

import core_dimorder
from core_dimorder.xnnpack import XnnpackPartitioner

ENTRIES = pytest.mark.parametrize("entry", [exir, core_dimorder], ids=["stock", "ours"])


def adapters(weight, up, down, x):
    return sum(F.linear(x * (i + 1), weight + up[i] @ down[i]) for i in range(3))


def tables(x):
    steps = torch.arange(200.0)
    for i in range(4):
        x = x + torch.cos(steps[:, None] * steps / (900 + i))
    return x


def unpacking(packed, x):
    return F.linear(x, torch.cat([packed // 16, packed % 16], 1).int().float() * 0.1)


LARGE = {
    "adapters": (Calls(adapters, *map(torch.randn, [(300, 300), (3, 300, 2), (3, 2, 300)])), [300]),
    "tables": (Calls(tables), [200]),
    "packed": (Calls(unpacking, torch.randint(256, (400, 400), dtype=torch.uint8)), [800]),
}


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.sample(2)
def test_the_program_stays_near_stocks_size(name):
    model, sizes = LARGE[name]
    x = torch.randn(1, *sizes)
    ours = lower(model, x, entry=core_dimorder.to_edge_transform_and_lower)
    assert_costs_no_more(ours.program, lower(model, x, partitioner=StockPartitioner()).program)
    reasons = [finding.reason for finding in ours.findings if finding.kind == "refused"]
    assert name == "packed" or any("max_growth" in reason for reason in reasons)
    assert error(ours.load(), model, x) < 1e-4


@pytest.mark.parametrize(("limit", "left"), [(0, 4), (400_000, 2), (math.inf, 0)])
def test_the_user_sets_the_limit(limit, left):
    partitioner = XnnpackPartitioner(max_growth=limit)
    program, _ = partitioner.rewrite(export(Calls(tables), torch.ones(200)))
    assert (
        len(program.graph.find_nodes(op="call_function", target=torch.ops.aten.cos.default)) == left
    )


@pytest.mark.parametrize("limit", [-1, "1MB", math.nan])
def test_a_limit_is_a_number_of_bytes(limit):
    with pytest.raises(ValueError, match="max_growth is a number of bytes"):
        XnnpackPartitioner(max_growth=limit)


def test_a_weight_that_another_method_keeps_is_not_stored_twice():
    conv, x = nn.Conv2d(2048, 2048, 7, padding=3, groups=2048), torch.randn(1, 2048, 2, 2)
    methods = {"fine": export(nn.Sequential(nn.BatchNorm2d(2048), conv), x)}

    def lowered(entry, partitioner):
        given = {name: [partitioner()] for name in methods}
        return entry.to_edge_transform_and_lower(methods, partitioner=given), given["fine"][0]

    assert "large-depthwise" in rewrites(lowered(core_dimorder, XnnpackPartitioner)[1].findings)
    methods["coarse"] = export(conv, x)
    ours, stock = lowered(core_dimorder, XnnpackPartitioner)[0], lowered(exir, StockPartitioner)[0]
    assert_costs_no_more(ours.to_executorch(), stock.to_executorch())


def remember(template, x):
    template.copy_(x[..., :3, :3].expand(4, 4, 3, 3))
    return x + 1


def compare(template, x):
    return F.conv2d(x, template.detach().flip(3) * 2)


@ENTRIES
@pytest.mark.parametrize("order", [(remember, compare), (compare, remember)], ids=["write", "read"])
@pytest.mark.sample(1, per="entry")
def test_a_method_sees_what_another_wrote(entry, order):
    template, x = torch.ones(4, 4, 3, 3), torch.randn(1, 4, 5, 5)
    methods = {each.__name__: export(Calls(each, template), x) for each in order}
    partitioner = XnnpackPartitioner()
    edge = entry.to_edge_transform_and_lower(methods, partitioner=[partitioner])
    planning = MemoryPlanningPass(share_mutable_buffers=True)
    pte = Pte(edge, exir.ExecutorchBackendConfig(memory_planning_pass=planning))

    assert any("write the buffer part0" in finding.reason for finding in partitioner.findings)
    loaded = pte.open()  # Its methods share their memory.
    write, read = map(loaded.load_method, ("remember", "compare"))
    write.execute([x])
    remember(template, x)
    torch.testing.assert_close(read.execute([x])[0], compare(template, x))


@pytest.mark.parametrize(
    ("entry", "options"), [(core_dimorder, {}), (exir, {"constant_buffers": True})]
)
def test_a_buffer_that_no_method_writes_is_folded(entry, options):
    model, x = Calls(compare, torch.randn(4, 4, 3, 3)), torch.randn(1, 4, 5, 5)
    partitioner = XnnpackPartitioner(**options)
    assert (
        lower(model, x, partitioner=partitioner, entry=entry.to_edge_transform_and_lower).kernels
        == []
    )


def test_an_index_table_is_left_for_a_later_method_to_write():
    def method(function):
        model = Calls(function, torch.zeros(2, 2, dtype=torch.long))
        model.register_buffer("part0", model.part0, persistent=False)
        return export(model, torch.ones(2))

    partitioner = XnnpackPartitioner()
    partitioner.transform_for_pre_decomposition(method(lambda table, x: x + table.t().exp()))
    partitioner.transform_for_pre_decomposition(method(lambda table, x: x + table.add_(1)))
    assert "fold-constants" not in rewrites(partitioner.findings)
    assert any("might write the buffer part0" in each.reason for each in partitioner.findings)
