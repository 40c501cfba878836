"""The driver, exercised through small rules that only these tests use."""

from functools import partial

import pytest
import torch
from executorch.exir import to_edge
from torch import nn
from torch.export import Dim, export

from core_dimorder import Refusal, Rewrite, Rule, apply_rules

aten = torch.ops.aten


def rule_for(operator, check):
    return Rule("test-rule", {operator}, check)


def negate_by_subtraction(node, context):
    return Rewrite("negated by subtraction", {node: partial(lambda x: (x - x) - x, node.args[0])})


def drop_clone(node, context):
    return None if node.kwargs else Rewrite("dropped", {node: node.args[0]})


def fold_into_weight(node, context):
    """linear(x, w) * 2 -> linear(x, 2w)"""
    linear = node.args[0]
    weight = context.constant(linear.args[1])
    if weight is None:
        return Refusal("the weight changes between runs")
    doubled = nn.Parameter(weight * 2)
    return Rewrite("folded", {node: partial(nn.functional.linear, linear.args[0], doubled)})


NEGATE = rule_for(aten.neg.default, negate_by_subtraction)
DROP_CLONE = rule_for(aten.clone.default, drop_clone)
FOLD = rule_for(aten.mul.Tensor, fold_into_weight)


class Calls(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


@pytest.fixture(params=["program", "module"])
def capture(request):
    def run(model, *inputs, **options):
        program = export(model, inputs, **options)
        return program if request.param == "program" else program.module()

    return run


def call(model, *inputs):
    return (model if isinstance(model, nn.Module) else model.module())(*inputs)


def calls_of(model, operator):
    root = getattr(model, "graph_module", model)
    graphs = [module.graph for module in root.modules() if isinstance(module, torch.fx.GraphModule)]
    return [node for graph in graphs for node in graph.nodes if node.target == operator]


def test_a_rewrite_keeps_the_numbers_and_leaves_the_original_alone(capture):
    x = torch.randn(2, 3)
    original = capture(Calls(lambda m, x: -x), x)
    before = str(original.graph)
    result, findings = apply_rules(original, [NEGATE])
    assert not calls_of(result, aten.neg.default)
    assert torch.equal(call(result, x), -x)
    assert [finding.kind for finding in findings] == ["rewritten"]
    assert str(original.graph) == before
    assert apply_rules(result, [NEGATE])[1] == []


class Negates(nn.Module):
    def forward(self, x):
        return -x


def test_a_finding_and_the_new_nodes_point_at_the_users_line(capture):
    original = capture(Calls(lambda m, x: m.inner(x), inner=Negates()), torch.randn(3))
    result, (finding,) = apply_rules(original, [NEGATE])
    line = Negates.forward.__code__.co_firstlineno + 1
    assert (finding.file, finding.line, finding.module) == (__file__, line, "inner")
    assert str(finding) == (
        f"test_rules.py:{line}  inner  aten.neg.default\n  negated by subtraction"
    )
    (old,) = calls_of(original, aten.neg.default)
    for new in calls_of(result, aten.sub.Tensor):
        assert new.meta["nn_module_stack"] == old.meta["nn_module_stack"]
        assert new.meta["val"].shape == (3,)


def test_a_new_weight_replaces_the_old_one_and_stays_trainable(capture):
    model = Calls(lambda m, x: m.fc(x) * 2, fc=nn.Linear(3, 4, bias=False))
    x = torch.randn(2, 3)
    original = capture(model, x)
    result, _ = apply_rules(original, [FOLD])
    torch.testing.assert_close(call(result, x), model(x))
    (weight,) = result.parameters()
    assert weight.requires_grad
    assert torch.equal(weight, model.fc.weight * 2)
    assert [name for name, _ in original.named_parameters()] == ["fc.weight"]


@pytest.mark.parametrize("kind", [torch.Tensor.detach, nn.Parameter])
def test_a_part_of_a_tensor_is_stored_alone(capture, kind):
    """ExecuTorch 1.5.1 gives XNNPACK a constant's storage from its start."""
    part = kind(torch.tensor([1.0, 1.0, -1.0, -1.0])[2:])
    by_product = rule_for(
        aten.neg.default,
        lambda node, _: Rewrite("", {node: partial(torch.mul, node.args[0], part)}),
    )
    result, _ = apply_rules(capture(Calls(lambda m, x: -x), torch.randn(2)), [by_product])
    (stored,) = *result.parameters(), *result.buffers(), *getattr(result, "constants", {}).values()
    assert (type(stored), stored.requires_grad) == (type(part), part.requires_grad)
    assert torch.empty(0).set_(stored.untyped_storage()).tolist() == [-1, -1]


@pytest.mark.parametrize("functional", [False, True])
def test_a_mutated_buffer_is_no_constant(functional):
    def forward(m, x):
        y = nn.functional.linear(x, m.state) * 2
        m.state[0].add_(1)
        return y

    program = export(Calls(forward, state=nn.Buffer(torch.ones(4, 3))), (torch.randn(2, 3),))
    _, findings = apply_rules(program.run_decompositions({}) if functional else program, [FOLD])
    assert [(f.kind, f.reason) for f in findings] == [
        ("refused", "the weight changes between runs")
    ]


def test_what_is_computed_from_literals_is_constant(capture):
    def forward(m, x):
        return nn.functional.linear(x, torch.tensor([[1.0, 2, 3]]) + torch.arange(3)) * 2

    model, x = Calls(forward), torch.randn(2, 3)
    result, _ = apply_rules(capture(model, x), [FOLD])
    torch.testing.assert_close(call(result, x), model(x))
    assert not calls_of(result, aten.arange.default)


def test_rules_reach_control_flow_and_autocast(capture):
    def forward(m, x):
        with torch.autocast("cpu", enabled=False):
            x = -x
        return torch.cond(x.sum() > 0, lambda t: -t, lambda t: t.clone(), (x,))

    model, x = Calls(forward), torch.ones(3)
    result, findings = apply_rules(capture(model, x), [NEGATE, DROP_CLONE])
    assert len(findings) == 3
    assert not calls_of(result, aten.neg.default)
    for sign in (1, -1):
        assert torch.equal(call(result, sign * x), model(sign * x))


def test_a_removed_copy_does_not_expose_its_input_to_a_later_write(capture):
    model = Calls(lambda m, x: x.clone().view(-1).add_(1) + x.view(-1))
    x = torch.zeros(2, 3)
    result, _ = apply_rules(capture(model, x), [DROP_CLONE])
    assert torch.equal(call(result, x), torch.ones(6))
    assert not x.any()


def test_a_replacement_keeps_the_strides_that_a_later_view_needs(capture):
    def transposed(x):
        return (0 - x.t().contiguous()).t()

    rule = rule_for(aten.neg.default, lambda n, _: Rewrite("", {n: partial(transposed, n.args[0])}))
    x = torch.randn(2, 3)
    result, _ = apply_rules(capture(Calls(lambda m, x: (-x).view(6)), x), [rule])
    assert torch.equal(call(result, x), -x.view(6))


def test_symbolic_sizes_stay_symbolic(capture):
    def rotate(x, shift):
        return torch.cat([x.narrow(0, x.shape[0] - shift, shift), x[: x.shape[0] - shift]])

    rule = rule_for(
        aten.roll.default, lambda n, _: Rewrite("", {n: partial(rotate, n.args[0], n.args[1][0])})
    )
    model = Calls(lambda m, x: x.roll(2, 0))
    original = capture(model, torch.randn(6), dynamic_shapes=({0: Dim("n", min=4, max=20)},))
    result, _ = apply_rules(original, [rule])
    x = torch.randn(11)
    assert torch.equal(call(result, x), model(x))


def test_an_operator_with_several_results_can_be_replaced(capture):
    rule = rule_for(
        aten.aminmax.default,
        lambda n, _: Rewrite("", {n: partial(lambda x: (x.amin(), x.amax()), n.args[0])}),
    )
    x = torch.randn(5)
    result, _ = apply_rules(capture(Calls(lambda m, x: tuple(x.aminmax())), x), [rule])
    assert not calls_of(result, aten.aminmax.default)
    assert tuple(call(result, x)) == tuple(x.aminmax())


def test_a_rule_sees_its_target():
    rule = rule_for(aten.neg.default, lambda _, context: Refusal(f"not on {context.target}"))
    _, (finding,) = apply_rules(export(Negates(), (torch.ones(1),)), [rule], target="U55")
    assert finding.reason == "not on U55"


@pytest.mark.parametrize(
    ("replacement", "message"),
    [(torch.neg, "never stops rewriting"), (torch.sum, r"in place of torch.float32 \(3,\)")],
)
def test_a_faulty_rule_is_named(replacement, message):
    rule = rule_for(aten.neg.default, lambda n, _: Rewrite("", {n: partial(replacement, *n.args)}))
    with pytest.raises(RuntimeError, match=f"'test-rule'.*{message}"):
        apply_rules(export(Negates(), (torch.ones(3),)), [rule])


def test_a_model_that_is_not_an_aten_graph_is_refused():
    with pytest.raises(TypeError, match=r"torch\.export\.export"):
        apply_rules(Negates(), [NEGATE])
    edge = to_edge(export(Negates(), (torch.ones(3),))).exported_program()
    with pytest.raises(ValueError, match="before to_edge"):
        apply_rules(edge, [NEGATE])


def test_one_user_of_a_shared_constant_can_be_given_another(capture):
    def negate_addend(node, context):
        addend = context.constant(node.args[1])
        if addend.min() < 0:
            return None
        return Rewrite("", {}, constants={(node, node.args[1]): -addend}, changes_values=True)

    model = Calls(lambda m, x: (x * m.step).add_(m.step), step=nn.Buffer(torch.full((3,), 2.0)))
    original = capture(model, torch.ones(3))
    result, _ = apply_rules(original, [rule_for(aten.add_.Tensor, negate_addend)])
    assert torch.equal(call(result, torch.ones(3)), torch.zeros(3))
    assert [node.name for node in calls_of(result, aten.add_.Tensor)] == ["add_"]


def test_new_nodes_can_take_their_provenance_from_another_node(capture):
    def fuse(node, context):
        (user,) = node.users
        return Rewrite("", {user: partial(torch.abs, node.args[0])}, origin=node)

    original = capture(Calls(lambda m, x: m.inner(x).abs(), inner=Negates()), torch.randn(3))
    result, _ = apply_rules(original, [rule_for(aten.neg.default, fuse)])
    (old,), (new,) = calls_of(original, aten.neg.default), calls_of(result, aten.abs.default)
    assert new.meta["nn_module_stack"] == old.meta["nn_module_stack"]


def test_a_branch_never_comes_to_return_a_view_of_its_input():
    def forward(m, x):
        return torch.cond(
            x.sum() > 0, lambda t: t.view(2, 2).clone(), lambda t: -t.view(2, 2), (x,)
        )

    result, _ = apply_rules(export(Calls(forward), (torch.ones(4),)), [DROP_CLONE])
    assert torch.equal(call(result.run_decompositions({}), torch.ones(4)), torch.ones(2, 2))


def test_a_packet_stands_for_its_overloads_and_a_name_is_refused():
    program = export(Negates(), (torch.ones(3),))
    assert len(apply_rules(program, [rule_for(aten.neg, negate_by_subtraction)])[1]) == 1
    with pytest.raises(TypeError, match=r"'test-rule' lists 'neg', which is not an operator"):
        apply_rules(program, [rule_for("neg", negate_by_subtraction)])


@pytest.mark.parametrize("check", [lambda node, _: node.args[9], lambda node, _: "rewritten"])
def test_a_fault_in_a_check_names_the_rule_and_the_node(check):
    with pytest.raises(RuntimeError, match=r"(?s)'test-rule' failed.*aten.neg.default.*node neg"):
        apply_rules(export(Negates(), (torch.ones(3),)), [rule_for(aten.neg.default, check)])


def stack_columns(node, context):
    return Rewrite("stacked", {node: partial(lambda x: torch.stack(x.unbind(1)), node.args[0])})


AFTER_A_PERMUTE = {
    "nothing": lambda y: y,
    "a view that needs its strides": lambda y: y.sin().t().view(6),
    "a read of its memory": lambda y: y.sin().as_strided((6,), (1,)),
    "a write to a copy of what follows": lambda y: (z := y.sin()).contiguous().add_(1) + z,
    "an in-place activation": lambda y: y.sin().relu_(),
}


@pytest.mark.parametrize("after", AFTER_A_PERMUTE)
def test_a_permute_can_be_replaced_by_a_contiguous_result(capture, after):
    model, x = Calls(lambda m, x: AFTER_A_PERMUTE[after](x.permute(1, 0))), torch.randn(2, 3)
    result, findings = apply_rules(capture(model, x), [rule_for(aten.permute, stack_columns)])
    assert len(findings) == 1
    torch.testing.assert_close(call(result, x), model(x), check_stride=True)


def test_a_replaced_permute_leaves_no_permute_where_strides_do_not_matter():
    program = export(Calls(lambda m, x: x.permute(1, 0).sin()), (torch.randn(2, 3),))
    rule = rule_for(aten.permute, stack_columns)
    result, _ = apply_rules(program, [rule], keep_output_strides=False)
    assert not calls_of(result, aten.permute.default)


UNDECLARED_VIEWS = {
    "type_as": lambda y: y.type_as(y),
    "einsum": lambda y: torch.einsum("ij->ji", y),
    "atleast_2d": torch.atleast_2d,
    "broadcast_tensors": lambda y: torch.broadcast_tensors(y, y)[0],
    "alpha_dropout": lambda y: torch.alpha_dropout(y, 0.5, False),
    "sum_to_size": lambda y: y.sum_to_size(2, 3),
}


@pytest.mark.parametrize("view", UNDECLARED_VIEWS)
def test_a_write_is_seen_through_a_view_that_no_schema_declares(capture, view):
    model = Calls(lambda m, x: UNDECLARED_VIEWS[view](x.clone()).add_(1).sum() + x)
    x = torch.zeros(2, 3)
    result, _ = apply_rules(capture(model, x), [DROP_CLONE])
    assert torch.equal(call(result, x), torch.full((2, 3), 6.0))
    assert not x.any()


def test_each_step_of_a_constant_is_computed_once():
    def forward(m, x):
        weight = m.weight
        for _ in range(60):  # 2 ** 60 paths lead back to the buffer.
            weight = torch.maximum(weight, weight.abs())
        return nn.functional.linear(x, weight) * 2

    model, x = Calls(forward, weight=nn.Buffer(torch.randn(4, 3))), torch.randn(2, 3)
    result, _ = apply_rules(export(model, (x,)), [FOLD])
    assert not calls_of(result, aten.maximum.default)
    torch.testing.assert_close(call(result, x), model(x))


def test_a_layer_in_a_sequential_is_placed_by_its_module_path():
    program = export(nn.Sequential(nn.Tanh(), nn.ReLU()), (torch.ones(3),))
    _, (finding,) = apply_rules(program, [rule_for(aten.relu, lambda *_: Refusal("no"))])
    assert str(finding) == "1  aten.relu.default\n  no"


def test_a_rule_can_tell_a_branch_from_an_autocast_region():
    def forward(m, x):
        with torch.autocast("cpu", enabled=False):
            x = -x
        return torch.cond(x.sum() > 0, lambda t: -t, lambda t: t.clone(), (x,))

    rule = rule_for(aten.neg, lambda node, context: Refusal(str(context.in_control_flow(node))))
    _, findings = apply_rules(export(Calls(forward), (torch.ones(3),)), [rule])
    assert [finding.reason for finding in findings] == ["False", "True"]
