"""From `DecomposeFlipPass` through `FlipVisitor` to numbers on the TOSA reference model."""

import pytest
import torch
from arm_lowering import (
    FP,
    INT,
    U55,
    U65,
    U85,
    VGF_FP,
    VGF_INT,
    Calls,
    lower,
    make_quantizer,
    quantize,
)
from executorch.backends.arm._passes import arm_pass_manager
from executorch.exir import EdgeCompileConfig, to_edge

from arm_flip import DecomposeFlipPass, FlipVisitor


def flips(dims):
    return Calls(lambda m, x: x.flip(dims))


@pytest.fixture
def visits(monkeypatch):
    """The axis of each call to the real `FlipVisitor`."""
    axes, define_node = [], FlipVisitor.define_node

    def recording(self, node, *rest):
        axes.append(node.args[1])
        define_node(self, node, *rest)

    monkeypatch.setattr(FlipVisitor, "define_node", recording)
    return axes


@pytest.mark.parametrize("target", [FP, INT])
@pytest.mark.parametrize(
    ("shape", "dims"),
    [((7,), [0]), ((5, 7), [-1]), ((3, 5, 7), [0, -1]), ((2, 3, 5, 7), [3, 1, 2, 0])],
    ids=str,
)
@pytest.mark.sample(3)
def test_each_axis_is_one_reverse(shape, dims, target, visits):
    x = torch.randn(shape)
    lowered = lower(flips(dims), (x,), target)
    assert lowered.is_whole
    assert lowered.tosa_operators["REVERSE"] == len(dims)
    assert sorted(visits) == sorted(dim % len(shape) for dim in dims)
    lowered.assert_matches(x)


@pytest.mark.parametrize("target", [FP, U55])
def test_no_axes_emit_no_reverse(target):
    x = torch.randn(2, 3)
    lowered = lower(Calls(lambda m, x: x.sigmoid().flip([]) + x), (x,), target)
    assert lowered.is_whole
    assert lowered.tosa_operators["REVERSE"] == 0
    lowered.assert_matches(x, steps=1)


@pytest.mark.parametrize(
    ("dtype", "target"),
    [
        (torch.float16, FP),
        (torch.bfloat16, f"{FP}+bf16"),
        (torch.float8_e4m3fn, f"{FP}+fp8e4m3"),
        (torch.float8_e5m2, f"{FP}+fp8e5m2"),
        (torch.bool, FP),
        (torch.int8, FP),
        (torch.bool, U85),
        (torch.int8, INT),
        (torch.int32, U85),
    ],
    ids=str,
)
@pytest.mark.sample(4)
def test_each_type_is_moved_bit_for_bit(dtype, target, visits):
    values = torch.randn(2, 3, 4, 5) * (2**28 if dtype == torch.int32 else 30)
    x = values > 0 if dtype == torch.bool else values.to(dtype)
    # The Edge verifier knows no 8-bit floats, with stock's partitioner either.
    config = EdgeCompileConfig(_check_ir_validity=dtype.itemsize > 1 or not dtype.is_floating_point)
    lowered = lower(flips([1, 3]), (x,), target, quantizer=None, compile_config=config)
    assert lowered.is_whole
    assert len(visits) == lowered.tosa_operators["REVERSE"] > 0
    assert torch.equal(lowered(x).double(), x.double().flip(1, 3))


@pytest.mark.parametrize("target", [INT, U55, U85])
@pytest.mark.sample(1)
def test_16_bit_activations_are_moved_bit_for_bit(target):
    x = torch.randn(1, 4, 6, 10)
    lowered = lower(flips([1, 3]), (x,), target, quantizer=make_quantizer(target, bits=16))
    assert lowered.is_whole
    assert any(torch.int16 in node.args for node in lowered.reference.graph.nodes)
    lowered.assert_matches(x)


@pytest.mark.parametrize("target", [U85, VGF_FP, VGF_INT])
@pytest.mark.sample(1)
def test_the_other_backends_reach_our_visitor(target, visits):
    x = torch.randn(1, 4, 6, 10)
    lowered = lower(flips([1, -1]), (x,), target)
    assert lowered.is_whole
    assert len(visits) == lowered.tosa_operators["REVERSE"] == 2
    lowered.assert_matches(x)


@pytest.mark.parametrize(
    ("target", "shape", "dims", "reverses"),
    [
        (U55, (7,), [0], 1),
        (U55, (1, 4, 6, 10), [3], 1),
        (U55, (2, 3, 1, 7), [1, 3], 1),
        (U65, (2, 3, 4, 5, 6), [0, 1, 3], 2),
    ],
    ids=str,
)
@pytest.mark.sample(2)
def test_u55_gets_a_form_that_it_accepts_with_adjacent_axes_merged(target, shape, dims, reverses):
    x = torch.randn(shape)
    assert lower(flips(dims), (x,), target, stock=True).cpu_operators == ["aten.flip.default"]
    lowered = lower(flips(dims), (x,), target)
    assert lowered.is_whole
    assert lowered.tosa_operators["REVERSE"] == reverses
    lowered.assert_matches(x)


def test_a_stock_lowering_in_the_same_process_stays_stock(visits):
    model, inputs = flips([1, 2]), (torch.randn(1, 4, 6, 10),)
    arm_pass_manager.clear_registered_pass_insertions()
    before = lower(model, inputs, U85, stock=True)
    lower(model, inputs, U85)
    assert visits
    visits.clear()
    after = lower(model, inputs, U85, stock=True)
    assert not visits
    assert after.tosa == before.tosa


def calls(module):
    nodes = [node for node in module.graph.nodes if node.op == "call_function"]
    return [(node.target.__name__.split(".")[-2], *node.args[1:]) for node in nodes]


@pytest.mark.parametrize("dims", [[], [1], [2, 0, -2]], ids=str)
def test_the_pass_leaves_one_flip_for_each_axis(dims):
    x = torch.randn(2, 3, 4)
    edge = to_edge(torch.export.export(Calls(lambda m, x: -x.flip(dims)), (x,)))
    program = edge.transform([DecomposeFlipPass()]).exported_program()
    assert calls(program) == [*(("flip", [dim]) for dim in dims), ("neg",)]
    assert torch.equal(program.module()(x), -x.flip(dims))


@pytest.mark.parametrize("edge", [False, True], ids=["ATen", "Edge"])
def test_the_pass_shares_the_quantization_parameters(edge):
    x = torch.randn(2, 3)
    quantized = quantize(flips([0, 1]), (x,), make_quantizer(INT))
    program = torch.export.export(quantized, (x,))
    program = to_edge(program).exported_program() if edge else program
    result = DecomposeFlipPass()(program.graph_module).graph_module
    pair = calls(program)[:2]
    assert calls(result) == [*pair, ("flip", [0]), *pair, ("flip", [1]), *pair]
    assert torch.equal(result(x)[0], quantized(x))
