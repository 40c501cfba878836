"""The driver drops a wrong rewrite, keeps the right ones, and takes no rounding for a fault."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from test_rules import Calls, call, calls_of, capture  # noqa: F401
from torch import nn
from torch.export import Dim, export

from core_dimorder import Rewrite, Rule, apply_rules, optional

aten = torch.ops.aten
DROPPED = "the rewrite by rule 'test-rule' was dropped"


def rewriting(operator, function, **options):
    def check(node, context):
        return Rewrite("rewritten", {node: partial(function, *node.args)}, **options)

    return Rule("test-rule", {operator}, check)


def kinds(findings):
    return sorted(finding.kind for finding in findings)


def one_row_off(x):
    return torch.cat([x[:7] * -1, x[7:8] * -1.01, x[8:] * -1])


RIGHT = rewriting(aten.abs.default, lambda x: torch.maximum(x, x * -1))
WRONG = {
    "one part in a thousand": lambda x: x * -1.001,
    "one row": one_row_off,
    "a NaN": lambda x: x * -1 + (x - 2).clamp(max=0.1).mul(-1).sqrt() * 0,
}


@pytest.mark.parametrize("wrong", WRONG.values(), ids=WRONG)
def test_a_wrong_rewrite_is_dropped_and_those_beside_it_stay(capture, wrong):  # noqa: F811
    def forward(m, x):
        y = -x.abs()
        return (y * 3).abs()

    x = torch.randn(200, 50)
    with pytest.warns(UserWarning, match=DROPPED) as caught:
        result, findings = apply_rules(
            capture(Calls(forward), x), [RIGHT, rewriting(aten.neg.default, wrong)]
        )
    assert torch.equal(call(result, x), forward(None, x))
    assert not calls_of(result, aten.abs.default)
    assert kinds(findings) == ["refused", "rewritten", "rewritten"]
    refusal = findings[-1]
    assert (refusal.operator, refusal.file) == ("aten.neg.default", __file__)
    assert refusal.line == forward.__code__.co_firstlineno + 1
    assert [str(each.message) for each in caught if DROPPED in str(each.message)] == [str(refusal)]


def test_a_rule_is_dropped_only_where_it_is_wrong():
    def forward(m, x):
        for step in range(40):
            x = (x + 0.1).clamp(-9 if step in (5, 6, 31) else 0) - 0.2
        return x

    def forward_all(m, x):
        return [forward(m, x), *((x + step).clamp(-9 if step == 2 else 0) for step in range(9))]

    x = torch.randn(500)
    rule = rewriting(aten.clamp.default, lambda x, least: x.relu())
    with pytest.warns(UserWarning, match=DROPPED):
        result, _ = apply_rules(export(Calls(forward_all), (x,)), [rule])
    assert all(map(torch.equal, call(result, x), forward_all(None, x)))
    assert {node.args[1] for node in calls_of(result, aten.clamp.default)} == {-9}


def test_small_scores_are_checked_beside_large_boxes():
    model = Calls(lambda m, x: torch.cat([x.repeat(4, 1) * 20, -x.sigmoid()]))
    rule = rewriting(aten.neg.default, lambda x: x * -1.01)
    with pytest.warns(UserWarning, match=DROPPED):
        apply_rules(export(model, (torch.ones(1, 100),)), [rule])


@pytest.mark.parametrize("target", ["buffer", "input"])
def test_a_write_is_checked_and_reaches_nothing_of_the_callers(capture, target):  # noqa: F811
    def forward(m, x):
        (m.state if target == "buffer" else x).copy_(-x)
        return m.norm(torch.ones(2, 3))

    model = Calls(forward, norm=nn.BatchNorm1d(3))
    model.register_buffer("state", torch.zeros(3))
    captured = capture(model, torch.ones(3))
    state = {name: value.clone() for name, value in model.state_dict().items()}
    seed = torch.get_rng_state()
    with pytest.warns(UserWarning, match="what is written to"):
        apply_rules(captured, [rewriting(aten.neg.default, lambda x: x * 2)])
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())
    assert torch.equal(seed, torch.get_rng_state())


@pytest.mark.parametrize("size", [Dim("n", max=64), Dim("n", max=8), 2 * Dim("n"), Dim.AUTO])
def test_a_size_that_is_taken_for_fixed_is_caught(capture, size):  # noqa: F811
    model = Calls(lambda m, x: x.mean())
    captured = capture(model, torch.ones(8, 3), dynamic_shapes=({0: size},))
    _, findings = apply_rules(captured, [rewriting(aten.mean.default, lambda x: x.mean(0).mean(0))])
    assert kinds(findings) == ["rewritten"]
    with pytest.warns(UserWarning, match=DROPPED):
        apply_rules(captured, [rewriting(aten.mean.default, lambda x: x.sum() / 24)])


@pytest.mark.parametrize("limit", [-1e9, 1e9])
def test_both_branches_are_checked(limit):
    model = Calls(lambda m, x: torch.cond(x.sum() > limit, torch.neg, torch.sin, (x,)))
    with pytest.warns(UserWarning, match=DROPPED):
        apply_rules(export(model, (torch.ones(4),)), [rewriting(aten.neg.default, torch.cos)])


@pytest.mark.parametrize(
    ("forward", "x"),
    [
        (lambda m, x: -x.log().sum(), torch.ones(50)),
        (lambda m, x: -m.table[x], torch.zeros(50, dtype=torch.int64)),
        (lambda m, x: -x.float(), torch.zeros(50, dtype=torch.uint8)),
        (lambda m, x: -x, torch.zeros(1, 5).expand(4, 5)),
    ],
    ids=["positive", "indices", "bytes", "expanded"],
)
def test_inputs_are_found_that_the_model_takes(forward, x):
    program = export(Calls(forward, table=torch.arange(1.0, 4)), (x,))
    with pytest.warns(UserWarning, match=DROPPED):
        apply_rules(program, [rewriting(aten.neg.default, lambda x: x * -1.001)])


def in_two_halves(x, weight):
    return x[:, :32] @ weight.T[:32] + x[:, 32:] @ weight.T[32:]


def quantized(x):
    grid = 0.002, 0, -128, 127, torch.int8
    ops = torch.ops.quantized_decomposed
    return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *grid), *grid)


@pytest.mark.parametrize(
    ("head", "dtype"),
    [
        (lambda y: y.argmax(1), torch.float32),
        (lambda y: y[:, :1] > y[:, 1:2], torch.float32),
        (lambda y: (y * 1000).round().int(), torch.float32),
        (lambda y: quantized(quantized((y * 100).sin() / 4).sum(1) / 8), torch.float32),
        (lambda y: (y[:, 0] - y[:, 1]) * 1e6, torch.float32),
        (lambda y: y, torch.float16),
    ],
    ids=["labels", "mask", "rounded", "int8", "cancelling", "float16"],
)
def test_another_order_of_sums_is_no_fault(head, dtype):
    torch.manual_seed(0)
    layer = nn.Linear(64, 16, bias=False).to(dtype)
    layer.weight.data[1:4] = layer.weight.data[0] + 1e-7 * torch.randn(3, 64)
    x = torch.randn(4000, 64, dtype=dtype)
    model = Calls(lambda m, x: head(m.layer(x)), layer=layer)
    program = export(model, (x,))
    result, findings = apply_rules(program, [rewriting(aten.linear.default, in_two_halves)])
    assert kinds(findings) == ["rewritten"]
    assert not torch.equal(call(result, x), model(x))


@pytest.mark.parametrize("head", [lambda y: y.argmax(1), quantized], ids=["labels", "int8"])
def test_a_fault_shows_through_labels_and_integers(head):
    program = export(Calls(lambda m, x: head(-x / 20)), (torch.ones(300, 16),))
    rule = rewriting(aten.neg.default, lambda x: torch.cat([x[:9], x[9:] * -1]))
    with pytest.warns(UserWarning, match=DROPPED):
        apply_rules(program, [rule])


def test_a_change_on_purpose_stays_and_the_rewrites_around_it_are_checked():
    x = torch.randn(50)
    program = export(Calls(lambda m, x: (-(-x).abs().sin()).abs()), (x,))
    cheaper = rewriting(aten.sin.default, torch.tanh, changes_values=True)
    with pytest.warns(UserWarning, match=DROPPED):
        result, findings = apply_rules(
            program, [RIGHT, cheaper, rewriting(aten.neg.default, lambda x: x * -2)]
        )
    assert torch.equal(call(result, x), x.abs().tanh())
    assert kinds(findings) == ["refused"] * 2 + ["rewritten"] * 3


def raises(*args):
    raise KeyError("no such thing")


@pytest.mark.parametrize(
    "rule", [Rule("test-rule", {aten.neg.default}, raises), rewriting(aten.neg.default, raises)]
)
def test_a_rule_that_raises_is_dropped_only_if_it_is_optional(capture, rule):  # noqa: F811
    x = torch.randn(5)
    captured = capture(Calls(lambda m, x: (-x.abs()).abs()), x)
    with pytest.warns(UserWarning, match="dropped: it raised KeyError"):
        result, findings = apply_rules(captured, [RIGHT, *optional(rule)])
    assert torch.equal(call(result, x), x.abs())
    assert kinds(findings) == ["refused", "rewritten", "rewritten"]
    with pytest.raises(RuntimeError, match="'test-rule' failed: KeyError"):
        apply_rules(captured, [rule])


@pytest.mark.parametrize("function", [torch.sin, raises])
def test_a_needed_rewrite_that_goes_wrong_ends_the_lowering(function):
    rules = optional(rewriting(aten.neg.default, function, is_needed=True))
    with pytest.raises(RuntimeError, match=r"(?s)'test-rule'.*(changes output 0|KeyError)"):
        apply_rules(export(Calls(lambda m, x: -x), (torch.ones(4),)), rules)


@torch.library.custom_op("driver_check::on_the_device", mutates_args=(), device_types="cuda")
def on_the_device(x: torch.Tensor) -> torch.Tensor:
    return x * -1


on_the_device.register_fake(torch.empty_like)


def never_ends(m, x):
    return -torch.while_loop(lambda y: y.sum() < 1e9, lambda y: (y * 0,), (x,))[0]


@pytest.mark.parametrize(
    ("forward", "function", "cause"),
    [
        (lambda m, x: -on_the_device(x), lambda x: x * -1, "on_the_device"),
        (lambda m, x: -x, on_the_device, "on_the_device"),
        (never_ends, lambda x: x * -1, "a loop has not ended"),
    ],
)
def test_a_graph_that_cannot_run_gets_a_notice(forward, function, cause):
    program = export(Calls(forward), (torch.ones(4),))
    _, findings = apply_rules(program, [rewriting(aten.neg.default, function)])
    assert kinds(findings) == ["notice", "rewritten"]
    assert cause in findings[-1].reason


def skips_the_sine(node, context):
    sine = node.args[0]
    return Rewrite("merged", {node: partial(lambda x: (x * -1).sin(), sine.args[0])})


def writes_the_operand(m, x):
    y = x * 2
    sine = y.sin()
    y.add_(1)
    return -sine, y


def writes_the_step(m, x):
    sine = (x * 2).sin()
    sine[0].zero_()
    return -sine


def writes_through_a_view(m, x):
    y = x * 2
    y.t().add_(1)
    return y


def writes_a_view_alone(m, x):
    return (x * 2).t().add_(1)


def leaves_a_reader(node, context):
    sine = node.args[0]
    flat = {sine: partial(lambda x: x.flatten().sin(), sine.args[0])}
    return Rewrite("flat", flat | {node: partial(lambda s: s.view(2, 2) * -1, sine)}, reshaped=flat)


MERGE = Rule("test-rule", {aten.neg.default}, skips_the_sine)
COPY = rewriting(aten.t.default, lambda x: torch.stack([x[:, 0], x[:, 1]]))
UNSOUND = [
    (writes_the_operand, MERGE, "written in place in between"),
    (writes_the_step, MERGE, "written in place in between"),
    (writes_through_a_view, COPY, "shares memory that is written"),
    (lambda m, x: (-(s := x.sin()), s + 1), replace(MERGE, check=leaves_a_reader), "still reads"),
]


@pytest.mark.parametrize(("forward", "rule", "reason"), UNSOUND)
def test_a_rewrite_that_breaks_the_structure_is_refused(capture, forward, rule, reason):  # noqa: F811
    captured = capture(Calls(forward), torch.ones(2, 2))
    _, (finding,) = apply_rules(captured, optional(rule))
    assert finding.kind == "refused"
    assert reason in finding.reason
    with pytest.warns(UserWarning, match=reason):
        apply_rules(captured, [rule])


@pytest.mark.parametrize(
    ("forward", "rule"),
    [(writes_a_view_alone, COPY), (lambda m, x: (-(x * 2).relu_().sin()).relu_(), MERGE)],
)
def test_a_write_that_is_not_in_the_way_refuses_nothing(forward, rule):
    _, findings = apply_rules(export(Calls(forward), (torch.ones(2, 2),)), [rule])
    assert kinds(findings) == ["rewritten"]
