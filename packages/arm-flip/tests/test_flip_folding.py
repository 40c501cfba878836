"""Flips cancel, vanish and fold into weights, and the numbers stay those of eager."""

import pytest
import torch
import torch.nn.functional as F
from arm_lowering import Calls, conv
from arm_models import batch_norm, random_model
from torch import nn

from arm_flip import RULES
from arm_flip.rules import fold_flips
from core_dimorder import apply_rules
from core_dimorder.graph.axes import symmetries


def flips_in(model):
    nodes = model.graph.find_nodes(op="call_function", target=torch.ops.aten.flip.default)
    return [sorted(dim % node.meta["val"].dim() for dim in node.args[1]) for node in nodes]


def fold(model, x, *, as_module=False, **options):
    """Apply the rules, check the numbers and the caller's model, and return the result."""
    program = torch.export.export(model, (x,), **options)
    original = program.module() if as_module else program
    expected, graph = model(x.clone()), str(original.graph)
    result, findings = apply_rules(original, RULES)
    actual = (result if as_module else result.module())(x.clone())
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model(x.clone()), expected)
    assert str(original.graph) == graph
    assert apply_rules(result, RULES)[1] == []
    return result, findings


def with_parts(function):
    torch.manual_seed(0)
    return Calls(
        function,
        a=conv(4, 4),
        b=conv(4, 4),
        grouped=conv(4, 4, groups=2),
        strided=conv(4, 4, stride=2),
        norm=batch_norm(4),
        fc=nn.Linear(8, 8),
        mean=torch.randn(4),
        mask=torch.randn(7, 8),
    )


def written_after_the_flip(m, x):
    y = m.a(x)
    return y.flip(1).flip(1).mul_(2) + y


# Each function of a (1, 4, 7, 8) tensor, and the axes of the flips that must remain.
CASES = {
    "double": (lambda m, x: x.flip(2, 3).flip(-1), [[2]]),
    "across elementwise": (lambda m, x: (x.flip(3).sigmoid() * m.mask + x.flip(3)).flip(3), []),
    "across a transpose": (lambda m, x: x.flip(2).transpose(2, 3).flip(3), []),
    "across a flatten": (lambda m, x: x.flip(2, 3).flatten(2).flip(2), []),
    "into a reduction": (lambda m, x: x.flip(1, 2, 3).relu().mean((2, 3)), [[1]]),
    "not into argmax": (lambda m, x: x.flip(3).argmax(3), [[3]]),
    "not across a scan": (lambda m, x: x.flip(3).cumsum(3).flip(3), [[3], [3]]),
    "of a constant": (lambda m, x: x + m.mask.flip(0) * m.mask, []),
    "into the next layer": (lambda m, x: m.a(x.flip(1)), []),
    "into the last layer": (lambda m, x: m.norm(m.a(x)).relu_().flip(1), []),
    "normalised": (lambda m, x: m.a((x.flip(1) / 255).sub_(m.mean[:, None, None])), []),
    "into a linear layer": (lambda m, x: m.fc(x.flip(3)).flip(3), []),
    "through groups": (lambda m, x: m.b(m.grouped(x.flip(1))), []),
    "not into groups alone": (lambda m, x: m.grouped(x.flip(1)), [[1]]),
    "mirrored": (lambda m, x: m.b(m.a(x.flip(2, 3)).relu()).flip(2, 3), []),
    "mirrored where even": (lambda m, x: m.strided(x.flip(2, 3)).flip(2, 3), [[3], [3]]),
    "not mirrored for nothing": (lambda m, x: m.b(m.a(x).flip(3)), [[3]]),
    "shared weight": (lambda m, x: m.a(x) + m.a(x.flip(1)) + m.a(x.flip(3)).flip(3), []),
    "flip is an output too": (lambda m, x: (y := x.flip(1), m.a(y)), [[1]]),
    "source is an output too": (lambda m, x: (y := m.a(x), y.flip(1)), [[1]]),
    "weight changes each run": (lambda m, x: F.linear(x.flip(3), x[0, 0]), [[3]]),
    "one value in two roles": (lambda m, x: F.linear(y := x[0, 0].flip(0), y).flip(0), [[0], [0]]),
    "written after the flip": (written_after_the_flip, []),
}


@pytest.mark.parametrize("as_module", [False, True], ids=["program", "module"])
@pytest.mark.parametrize(("function", "remaining"), CASES.values(), ids=CASES)
def test_a_flip_goes_exactly_where_it_can(function, remaining, as_module):
    result, _ = fold(with_parts(function), torch.randn(1, 4, 7, 8), as_module=as_module)
    assert flips_in(result) == remaining


def test_a_finding_says_where_the_flip_went():
    def forward(m, x):
        return m.a(x.flip(1)).flip(2).flip(2).flip(3).sum(3)

    _, findings = fold(with_parts(forward), torch.randn(1, 4, 7, 8))
    assert [finding.reason for finding in findings] == [
        "removed on axis 1: it is folded into the constants of its neighbours",
        "removed on axis 2: it cancels against another flip",
        "removed on axis 3: the result is the same without it",
    ]
    assert {(finding.file, finding.line) for finding in findings} == {
        (__file__, forward.__code__.co_firstlineno + 1)
    }


@pytest.mark.parametrize("equal_copy", [False, True])
def test_a_large_shared_weight_is_not_doubled(equal_copy):
    a = conv(96, 96)
    b = conv(96, 96) if equal_copy else a
    b.load_state_dict(a.state_dict())
    model = Calls(lambda m, x: m.a(x) + m.b(x.flip(3)).flip(3), a=a, b=b)
    result, findings = apply_rules(torch.export.export(model, (torch.randn(1, 96, 4, 4),)), RULES)
    assert flips_in(result) == [[3], [3]]
    assert all("max_growth" in finding.reason for finding in findings)


def test_a_mutated_buffer_is_not_reversed():
    def forward(m, x):
        m.total.add_(x)
        return (x.flip(0) * m.total).flip(0)

    program = torch.export.export(Calls(forward, total=torch.zeros(3)), (torch.ones(3),))
    assert flips_in(apply_rules(program, RULES)[0]) == [[0], [0]]


def test_symbolic_sizes_allow_only_what_holds_for_every_size():
    def forward(m, x):
        y = m.a(x.flip(1, 2))
        return y.flip(2) * y.shape[2], m.strided(x.flip(2)).flip(2)

    model, height = with_parts(forward), torch.export.Dim("height", min=5, max=20)
    result, _ = fold(model, torch.randn(1, 4, 7, 8), dynamic_shapes=(({2: height},),))
    assert flips_in(result) == [[2], [2]]
    x = torch.randn(1, 4, 10, 8)
    torch.testing.assert_close(result.module()(x), model(x))


@pytest.mark.parametrize("end", [lambda y: y, lambda y: y.sum(3)], ids=["blocked", "in a loop"])
def test_flips_that_cannot_fold_take_linear_work(end, monkeypatch):
    def steps_for(count):
        def forward(m, x):
            y = x.flip(3)
            for _ in range(count):
                y = y + y.tanh().flip(3)
            return end(y)

        program, steps = torch.export.export(Calls(forward), (torch.ones(1, 2, 3, 4),)), []
        monkeypatch.setattr(fold_flips, "symmetries", lambda n: steps.append(0) or symmetries(n))
        assert len(flips_in(apply_rules(program, RULES)[0])) >= count
        return len(steps)

    assert steps_for(50) < 12 * steps_for(5)


def check_random_graphs(seeds):
    folded = 0
    for seed in seeds:
        _, findings = fold(random_model(seed), torch.randn(2, 4, 4, 4), as_module=seed % 2)
        folded += any(finding.rule == "fold-flip" for finding in findings)
    assert folded > len(seeds) / 2, "too few graphs had a flip to fold for this to test much"


def test_random_graphs_match_eager():
    check_random_graphs(range(60))


@pytest.mark.sweep
def test_many_more_random_graphs_match_eager():
    check_random_graphs(range(60, 460))
