"""core-dimorder: latency on XNNPACK, and the pass's share of lowering time."""

import statistics
import time

import pytest
import torch
from dimorder_harness import Pte, export, last, lower, lower_on_stock
from dimorder_models import MODELS, build
from executorch import exir
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
from executorch.runtime import Runtime
from torch import nn

from core_dimorder import to_edge_transform_and_lower, xnnpack
from core_dimorder.graph.drafts import ProgramDraft
from core_dimorder.layout.boundary import as_recorded
from core_dimorder.layout.contiguous import make_contiguous
from core_dimorder.layout.eager import eager_outputs
from core_dimorder.layout.placement import place_in_graph, place_in_program
from core_dimorder.rules.values import Reference
from lowerbench.models import zoo


def cpu_seconds(function, *args, **kwargs):
    start = time.process_time()
    result = function(*args, **kwargs)
    return time.process_time() - start, result


@pytest.mark.parametrize("name", MODELS)
def test_latency_in_channels_last_over_stocks_contiguous(name, benchmark, figure):
    _unsafe_reset_threadpool(1)
    model, x = build(name)
    stock = lower_on_stock(model, x, target="xnnpack")
    model = model.to(memory_format=torch.channels_last)
    fixed = lower(model, last(x), target="xnnpack")
    fixed.assert_matches(model, (last(x),), atol=2e-3, rtol=1e-3)
    assert fixed.delegates <= stock.delegates

    def load(pte):
        return Runtime.get().load_program(pte.program.buffer).load_method("forward")

    sides = [(load(stock), [x]), (load(fixed), [last(x)])]
    ratios = []

    def stock_fixed_fixed_stock():
        a, b, c, d = (cpu_seconds(m.execute, inputs)[0] for m, inputs in sides + sides[::-1])
        ratios.append((b + c) / (a + d))

    benchmark.pedantic(stock_fixed_fixed_stock, rounds=15, warmup_rounds=1)
    ratio = statistics.median(ratios[1:])
    figure(f"XNNPACK latency, fixed over stock: {name}", ratio, kind="measured", target="<= 1.02")


class Block(nn.Module):
    """All but the last operator could run in either layout, so the cut spans the whole graph."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        y = self.second(self.first(x).relu())
        return (x + y).relu() * y.flip(1)


def blocks(count):
    return nn.Sequential(*(Block() for _ in range(count))), torch.randn(1, 4, 8, 8)


GRAPHS = {
    "ResNet-50": lambda: build("resnet50"),
    "175 operators": lambda: blocks(25),
    "1,750 operators": lambda: blocks(250),
}


@pytest.mark.parametrize(
    ("graph", "target"), [("ResNet-50", "xnnpack"), *((graph, "portable") for graph in GRAPHS)]
)
def test_the_pass_over_stocks_lowering_time(graph, target, benchmark, figure):
    """Each step of the pass is timed by itself: the difference of two lowerings is mostly noise."""
    model, x = GRAPHS[graph]()
    program = export(model.to(memory_format=torch.channels_last), last(x))
    boundary = as_recorded(program)
    partitioner = [XnnpackPartitioner()] if target == "xnnpack" else []
    Pte(to_edge_transform_and_lower(export(Block(), last(torch.randn(1, 4, 8, 8)))))

    contiguous = make_contiguous(program)
    to_edge, edge = cpu_seconds(exir.to_edge_transform_and_lower, contiguous, None, partitioner)

    def the_pass():
        eager_outputs(program)
        copy = make_contiguous(program)
        if partitioner:
            ProgramDraft(copy).finish()  # The copy that XNNPACK's partitioner is given.
        placed, _ = place_in_program(edge.exported_program(), boundary)
        place_in_graph(placed.graph_module, boundary, 0)  # As `to_executorch` does.

    times = []
    benchmark.pedantic(lambda: times.append(cpu_seconds(the_pass)[0]), rounds=3)
    stock = to_edge + cpu_seconds(edge.to_executorch)[0]
    label = f"{graph}, {target}"
    ours = statistics.median(times)
    figure(f"layout pass over stock: {label}", ours / stock, kind="measured", target="<= 0.10")
    figure(f"layout pass, CPU seconds: {label}", ours, kind="measured")


@pytest.mark.parametrize("name", zoo.MODELS)
def test_the_drivers_check_over_the_time_of_lowering(name, benchmark, figure):
    model = zoo.load(name)
    program = make_contiguous(torch.export.export(model.module.eval(), model.example.args))
    partitioner = xnnpack.XnnpackPartitioner()
    rewritten, findings = partitioner.rewrite(program)
    whole, _ = cpu_seconds(lambda: Pte(to_edge_transform_and_lower(program, None, [partitioner])))

    def check():
        before = Reference(
            program.graph_module, ProgramDraft(program, in_place=True).state_by_name()
        )
        assert before.difference(ProgramDraft(rewritten, in_place=True)) is None

    is_checked = any(finding.kind == "rewritten" for finding in findings)
    seconds, _ = benchmark.pedantic(cpu_seconds, (check,))
    share = is_checked * seconds / whole
    figure(f"check over lowering: {name}", share, kind="measured", target="<= 0.10")
