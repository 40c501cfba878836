"""The search for a small case, and the cases that are cut, without any lowering."""

import math
import random

import bench_models
import pytest
import torch
from torch import nn

from lowerbench import targets
from lowerbench.models import loading
from lowerbench.models.model import Call, evaluate
from lowerbench.models.sources import Source
from lowerbench.reduction import search
from lowerbench.reduction.case import Author
from lowerbench.reduction.outcome import Request
from lowerbench.reduction.pieces import Cut, Cutter
from lowerbench.settings import Settings


def searched(size, is_failing):
    """What the search keeps of `size` items, and the length of each of its tries."""
    kept = []

    def fails(items):
        yield len(items)
        return is_failing(set(items))

    def both_steps():
        kept.extend((yield from search.pick((yield from search.halve(range(size), fails)), fails)))

    tries = list(both_steps())
    return kept, tries


@pytest.mark.parametrize("size", [3, 40, 175, 5000])
def test_neighbours_are_found_in_a_logarithmic_number_of_ever_smaller_tries(size):
    generator = random.Random(0)
    for _ in range(30):
        first = generator.randrange(size - 2)
        needed = {first, first + generator.randrange(3)}
        kept, tries = searched(size, needed.issubset)
        assert kept == sorted(needed)
        assert len(tries) <= 3 * math.log2(size) + 4
        assert sum(tries) <= 3 * size + 30


def test_distant_operators_are_found_and_the_first_of_two_faults_wins():
    assert searched(1000, {3, 500, 990}.issubset)[0] == [3, 500, 990]
    assert searched(1000, lambda items: {20, 21} <= items or 700 in items)[0] == [20, 21]


def test_an_error_that_builds_up_keeps_its_stretch_and_costs_no_linear_search():
    kept, tries = searched(1000, set(range(100, 800)).issubset)
    assert kept == list(range(100, 800))
    assert len(tries) <= (search.MOST_PICKED + 1) * (math.log2(1000) + 1)


class Awkward(nn.Module):
    """Tied weights, tuples, writes in place and through views, constants, and a grad mode."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
        self.second.weight = self.first.weight

    @torch.no_grad()
    def forward(self, x):
        y = self.first(x).relu_()
        y[:, 0] = -x[:, 1]
        top, where = y.topk(2)
        ramp = torch.arange(6, device=x.device).to(torch.float32)
        y = self.second(y + ramp).masked_fill(x > 1, -math.inf)
        with torch.autocast("cpu", torch.bfloat16):
            narrow = x @ x.T
        return y.exp(), top * where, narrow


class Counting(nn.Module):
    def forward(self, x):
        count = (x > 0).sum().item()
        torch._check(count >= 1)
        torch._check(count <= 6)
        return x.narrow(0, 0, count).reshape(-1, 1) * 2


class Folding(nn.Module):
    def forward(self, x):
        rows, columns = x.shape
        return (x + 1).reshape(rows * columns // 2, 2).sum(1) / rows


def quantized():
    q = torch.ops.quantized_decomposed

    def rounded(x):
        grid = 0.05, 0, -128, 127, torch.int8
        return q.dequantize_per_tensor(q.quantize_per_tensor(x, *grid), *grid)

    return bench_models.of(lambda model, x: rounded(rounded(model.first(rounded(x))).relu()))()


PROGRAMS = {
    "awkward": lambda: (Awkward(), (torch.randn(4, 6),)),
    "counting": lambda: (Counting(), (torch.tensor([1.0, -1, 2, 3, -2, 0]),)),
    "folding": lambda: (Folding(), (torch.randn(5, 4),), ({0: torch.export.Dim("n", max=9)},)),
    "quantized": quantized,
    "stateful": lambda: (bench_models.Stateful(), (torch.randn(4, 6),)),
    **{name: bench_models.MODELS[name] for name in ("branching", "channels_last", "split")},
}


class Cases:
    def __init__(self, name, folder):
        torch.manual_seed(0)
        self.module, inputs, *dynamic = PROGRAMS[name]()
        self.call = Call(inputs, {})
        self.cutter = Cutter(
            torch.export.export(self.module, inputs, None, dynamic_shapes=(*dynamic, None)[0])
        )
        source = Source("script", folder / 'a """\nmodel.py')
        request = Request(source, targets.BY_NAME["portable"], "stock", Settings())
        self.author = Author(self.cutter, request, Settings())
        self.path = folder / "case.py"

    def load(self, operators):
        self.path.write_text(self.author.write(Cut(operators, self.call), "wrong\nraise"))
        return loading.load(Source("script", self.path), Settings())


def is_among(tensor, others):
    return any(tensor.dtype == other.dtype and torch.equal(tensor, other) for other in others)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_case_of_all_operators_computes_what_the_model_does(tmp_path, name):
    cases = Cases(name, tmp_path)
    model = cases.load(cases.cutter.operators)
    program = torch.export.export(model.module, *model.example, dynamic_shapes=model.dynamic_shapes)
    (expected,) = evaluate(cases.module, [cases.call])
    (actual,) = evaluate(program.module(), [model.example])
    # A case gives its outputs in the order in which it computes them.
    assert len(actual) == len(expected)
    assert all(is_among(output, actual) for output in expected)
    assert "lowerbench" not in cases.path.read_text().partition("import")[2]


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_tail_stands_alone_and_gets_the_real_values(tmp_path, name):
    cases = Cases(name, tmp_path)
    (expected,) = evaluate(cases.module, [cases.call])
    for first in range(1, len(cases.cutter.operators)):
        model = cases.load(cases.cutter.operators[first:])
        (actual,) = evaluate(model.module, [model.example])
        assert is_among(actual[-1], expected), cases.path.read_text()


def test_a_case_keeps_dynamic_sizes_layouts_and_quantization(tmp_path):
    folding = Cases("folding", tmp_path)
    model = folding.load(folding.cutter.operators[1:])
    program = torch.export.export(model.module, *model.example, dynamic_shapes=model.dynamic_shapes)
    assert {bounds.upper for bounds in program.range_constraints.values()} == {9}

    layouts = Cases("channels_last", tmp_path)
    (maps,) = layouts.load(layouts.cutter.operators[1:2]).example.args
    assert maps.is_contiguous(memory_format=torch.channels_last)

    rounded = Cases("quantized", tmp_path)
    rounded.load(rounded.cutter.operators[-1:])
    assert rounded.path.read_text().count("= torch.ops.quantized_decomposed.") == 4
