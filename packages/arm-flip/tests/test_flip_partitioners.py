"""Where a flip ends up, what the user is told, and that the classes stand in for stock's."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from arm_lowering import (
    FP,
    INT,
    STOCK_PARTITIONERS,
    U55,
    U85,
    VGF_INT,
    Calls,
    between_convolutions,
    conv,
    family,
    lower,
    lower_on_stock,
    make_partitioner,
    make_quantizer,
    quantize,
    to_backend,
)
from executorch.backends.arm import quantizer as stock_quantizers
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from torch.fx.passes.operator_support import OperatorSupportBase

import core_dimorder


def refusals(lowered, rule=None):
    return [f.reason for f in lowered.findings if f.kind == "refused" and rule in (None, f.rule)]


def run_on_the_runtime(lowered, x):
    program = Runtime.get().load_program(lowered.edge.to_executorch().buffer)
    return program.load_method("forward").execute([x])[0]


@pytest.mark.parametrize(
    ("dtype", "scale", "target", "reason"),
    [
        (torch.uint8, 200, U85, "has no uint8 type"),
        (torch.bool, 2, U55, "Ethos-U55 and U65 have no bool type"),
        (torch.int32, 2**18, U55, "reverse only int8 and int16"),
        (torch.bfloat16, 9, FP, "has no bfloat16 type"),
        (torch.float64, 9, FP, "has no float64 type"),
        (torch.int16, 2**14, FP, "rounds beyond 2,048"),
        (torch.int32, 2**30, FP, "rounds beyond 16,777,216"),
        (torch.int64, 2**40, INT, "has no int64 type"),
    ],
    ids=str,
)
@pytest.mark.sample(4)
def test_a_flip_that_would_be_inexact_runs_on_the_cpu(dtype, scale, target, reason):
    x = (torch.rand(2, 3, 4, dtype=torch.float64) * scale).long().to(dtype)
    model = Calls(lambda m, x: x.rot90(1, (1, 2)).contiguous() if scale > 2**20 else x.flip(1))
    lowered = lower(model, (x,), target)
    assert "aten.flip.default" in lowered.cpu_operators
    (refusal,) = refusals(lowered, rule="delegate-flip")
    assert refusal.startswith("stays on the CPU")
    assert reason in refusal
    assert torch.equal(run_on_the_runtime(lowered, x), model(x))


@pytest.mark.parametrize(("dtype", "target"), [(torch.int32, FP), (torch.int64, INT)], ids=str)
def test_stock_gets_large_integers_wrong(dtype, target):
    x = torch.tensor([torch.iinfo(dtype).max - 200, 1], dtype=dtype)
    lowered = lower(Calls(lambda m, x: x.flip(0)), (x,), target, stock=True)
    assert lowered(x).tolist() != x.flip(0).tolist()


def test_flipped_indices_are_still_narrowed_and_delegated():
    model = Calls(lambda m, x: m.table(x.flip(1)), table=torch.nn.Embedding(9, 4))
    x = torch.randint(9, (2, 5))
    lowered = lower(model, (x,), INT)
    assert not refusals(lowered)
    lowered.assert_matches(x)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_an_index_of_integers_is_delegated_as_on_stock(dtype):
    def forward(m, x):
        return x[:, m.some] + x[:, m.backwards]

    indices = {"some": torch.tensor([0, 2, 3]).int(), "backwards": torch.tensor([2, 1, 0]).int()}
    model, x = Calls(forward, **indices), torch.randint(9, (2, 6), dtype=dtype)
    stock, fixed = (lower(model, (x,), U55, stock=stock) for stock in (True, False))
    assert fixed.calls == stock.calls
    assert fixed.delegates == 1
    assert fixed(x).tolist() == model(x).tolist()


def test_a_roll_that_would_round_is_left_as_it_is():
    x = torch.arange(6, dtype=torch.int32) + 2**24
    lowered = lower(Calls(lambda m, x: x.roll(1, 0)), (x,), FP)
    assert "rounds beyond" in refusals(lowered)[0]


def test_a_float_flip_on_an_integer_target_runs_on_the_cpu():
    x = torch.randn(2, 3)
    lowered = lower(Calls(lambda m, x: x.flip(1)), (x,), U55, quantizer=None)
    assert "it is not quantized" in refusals(lowered)[0]
    assert torch.equal(run_on_the_runtime(lowered, x), x.flip(1))


class NoFlips(OperatorSupportBase):
    def is_node_supported(self, submodules, node):
        return "aten.flip" not in str(node.target)


@pytest.mark.parametrize("target", [FP, U55])
def test_the_users_checks_have_the_last_word(target):
    x = torch.randn(1, 8, 6, 10)
    lowered = lower(between_convolutions(lambda x: x.flip(2, 3)), (x,), target, checks=[NoFlips()])
    assert (lowered.delegates, lowered.cpu_operators) == (2, ["aten.flip.default"])
    assert refusals(lowered) == ["stays on the CPU: Rejected by NoFlips"]
    assert b"arm_flip" not in lowered.edge.to_executorch().buffer
    lowered.assert_matches(x, steps=1)


def test_a_model_that_is_only_an_idle_flip_needs_no_delegate():
    x = torch.randn(1, 3)
    lowered = lower(Calls(lambda m, x: x.flip(0)), (x,), FP)
    assert lowered.calls == []
    assert torch.equal(run_on_the_runtime(lowered, x), x)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.sample(1)
def test_the_cores_entry_point_works_too(memory_format):
    model = between_convolutions(lambda x: x.rot90(1, (2, 3))).to(memory_format=memory_format)
    x = torch.randn(1, 8, 6, 10).to(memory_format=memory_format)
    lowered = lower(model, (x,), U55, using=core_dimorder.to_edge_transform_and_lower)
    assert lowered.delegates == 1
    assert all("dim_order" in name for name in lowered.cpu_operators)
    assert "delegate-flip" in [finding.rule for finding in lowered.findings]
    lowered.assert_matches(x, steps=1)


@pytest.mark.parametrize("dims", [[3], [0], [0, 1, 3]], ids=str)
@pytest.mark.sample(1)
def test_to_backend_which_runs_no_rules_keeps_flips_on_u55(dims):
    x, quantizer = torch.randn(1, 4, 6, 10), make_quantizer(U55, stock=True)
    lowered = lower(
        Calls(lambda m, x: x.flip(dims)), (x,), U55, quantizer=quantizer, using=to_backend
    )
    assert lowered.is_whole
    lowered.assert_matches(x)


def test_a_flip_inside_delegated_control_flow_is_lowered():
    def forward(m, x, positive):
        return torch.cond(positive, lambda t: t.fliplr() + t, lambda t: t.flip(0, 1) * t, (x,))

    x = torch.randn(3, 4)
    lowered = lower(Calls(forward), (x, torch.tensor([True])), f"{FP}+cf")
    assert lowered.tosa_operators["REVERSE"] == 3
    assert not refusals(lowered)


@pytest.mark.parametrize("target", [FP, U85])
def test_a_symbolic_size_lowers_wherever_it_does_with_stock(target):
    model, x = Calls(lambda m, x: x.flip(0, 1)), torch.randn(4, 5)
    shapes = torch.export.ShapesCollection()
    shapes[x] = {0: torch.export.Dim("n", min=2, max=9)}
    stock, fixed = (
        lower(model, (x,), target, stock=stock, dynamic_shapes=shapes) for stock in (True, False)
    )
    assert fixed.calls == stock.calls
    assert fixed.tosa_operators == stock.tosa_operators


def test_findings_cover_every_method_of_the_latest_model():
    def export(function):
        return torch.export.export(Calls(lambda m, x: function(x) + x), (torch.randn(3, 3),))

    partitioner = make_partitioner(FP)
    methods = {"first": export(torch.fliplr), "second": export(lambda x: x.flip([]))}
    graphs = [str(program.graph) for program in methods.values()]
    to_edge_transform_and_lower(methods, partitioner=[partitioner])
    assert [f.rule for f in partitioner.findings] == ["flip-alias", "idle-flip", "delegate-flip"]
    assert all(finding.line for finding in partitioner.findings)
    assert [str(program.graph) for program in methods.values()] == graphs

    partitioner.transform_for_pre_decomposition(methods["first"])  # A lowering that got no further.
    to_edge_transform_and_lower(export(torch.neg), partitioner=[partitioner])
    assert partitioner.findings == []


def test_a_model_without_flips_is_lowered_as_stock_lowers_it():
    model, inputs = (
        Calls(lambda m, x: m.conv(x)[:, [0, 2]], conv=conv()),
        (torch.randn(1, 8, 4, 4),),
    )
    stock, fixed = (lower(model, inputs, U85, stock=stock) for stock in (True, False))
    assert fixed.tosa == stock.tosa
    assert fixed.findings == []


@pytest.mark.parametrize("target", [INT, U55, VGF_INT])
def test_each_class_is_an_instance_of_stocks(target):
    partitioner, quantizer = make_partitioner(target), make_quantizer(target)
    assert isinstance(partitioner, STOCK_PARTITIONERS[family(target)])
    assert isinstance(quantizer, getattr(stock_quantizers, f"{family(target)}Quantizer"))
    assert partitioner.delegation_spec == make_partitioner(target, stock=True).delegation_spec
    assert partitioner.findings == quantizer.findings == []


def test_a_users_rule_runs_beside_ours():
    def check(node, context):
        flip = partial(torch.fliplr, node.args[0])
        return core_dimorder.Rewrite("as a flip", {node: flip}, changes_values=True)

    rules = [core_dimorder.Rule("mine", [torch.ops.aten.neg], check)]
    model, inputs = Calls(lambda m, x: -x), (torch.randn(2, 3),)
    quantizer, partitioner = make_quantizer(INT, rules=rules), make_partitioner(FP, rules=rules)
    quantize(model, inputs, quantizer)
    to_edge_transform_and_lower(torch.export.export(model, inputs), partitioner=[partitioner])
    assert [f.rule for f in quantizer.findings] == ["mine", "flip-alias"]
    assert [f.rule for f in partitioner.findings] == ["mine", "flip-alias", "delegate-flip"]


def test_the_harness_tells_a_failure_of_stock_from_its_own():
    model, inputs = Calls(lambda m, x: torch.linalg.inv(x)), (torch.eye(2),)
    assert lower_on_stock(model, inputs, FP) is None  # It has no Edge operator.
    with pytest.raises(TypeError, match="misspelt"):
        lower_on_stock(model, inputs, FP, misspelt=True)
    with pytest.raises(AttributeError, match="absent"):
        lower_on_stock(Calls(lambda m, x: m.absent(x)), inputs, FP)


def test_a_hook_that_upstream_has_removed_is_named(monkeypatch):
    monkeypatch.delattr(STOCK_PARTITIONERS["TOSA"], "_create_operator_support")
    with pytest.raises(RuntimeError, match=r"TOSAPartitioner\._create_operator_support"):
        make_partitioner(U55)


def test_importing_the_package_registers_nothing():
    script = """
import arm_flip, torch
from executorch.backends.arm._passes import arm_pass_manager
from executorch.backends.arm.operators.node_visitor import get_node_visitors
from executorch.backends.arm.tosa import TosaSpecification
visitors = get_node_visitors(TosaSpecification.create_from_string("TOSA-1.0+INT"))
assert not any(isinstance(visitor, arm_flip.FlipVisitor) for visitor in visitors.values())
assert not arm_pass_manager._registered_pass_insertions
assert not hasattr(torch.ops.arm_flip, "reverse")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
