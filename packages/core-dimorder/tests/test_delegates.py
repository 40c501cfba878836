"""A delegate receives only layouts that it reads correctly."""

import executorch.kernels.quantized  # noqa: F401  Registers the out variants of quantize.
import pytest
import torch
from dimorder_harness import (
    NCHW,
    NDHWC,
    NHWC,
    Calls,
    Pte,
    export,
    image,
    last,
    lower,
    lower_on_stock,
    note_if_stock_works,
)
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.canonical_partitioners.all_node_partitioner import AllNodePartitioner
from executorch.exir.lowered_backend_module import get_lowered_submodules
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from core_dimorder import to_edge_transform_and_lower


def network():
    return last(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 1))).eval()


def test_xnnpack_takes_and_gives_channels_last_with_nothing_on_the_cpu():
    model, x = network(), image()
    pte = lower(model, x, target="xnnpack")
    assert (pte.delegates, pte.kernels) == (1, [])
    assert pte.dim_orders("inputs") == pte.dim_orders("outputs") == [NHWC]
    pte.assert_matches(model, (x,))
    note_if_stock_works(model, x, target="xnnpack")


def test_an_input_that_is_also_returned_enters_xnnpack_without_a_copy():
    model, x = Calls(lambda layers, x: (layers(x), x), network()), image()
    pte = lower(model, x, target="xnnpack")
    assert (pte.delegates, pte.kernels) == (1, [])
    assert pte.dim_orders("outputs") == [NHWC, NHWC]
    pte.assert_matches(model, (x,))


def test_a_copy_never_becomes_an_xnnpack_delegate_of_its_own():
    pte = lower(Calls(lambda x: x.flip(1)), image(), target="xnnpack")
    assert (pte.delegates, pte.copies) == (0, 2)


def test_an_elementwise_xnnpack_delegate_runs_in_any_layout():
    model = Calls(lambda x, y: torch.where(x > 0, y, (x * 0.3 + y).sigmoid()))
    inputs = (image(2, 3, 4, 5, 6), image(2, 3, 4, 5, 6))
    pte = lower(model, *inputs, target="xnnpack")
    assert (pte.delegates, pte.copies, pte.dim_orders("outputs")) == (1, 0, [NDHWC])
    pte.assert_matches(model, inputs)


XNNPACK_TRAPS = {
    "a softmax over W after a convolution": lambda body, x: body(x).softmax(-1),
    "clones of an input": lambda body, x: x.clone().clone(),
    "one result in both layouts": lambda body, x: (y := body(x), y.contiguous(), y.flip(1), x),
}


@pytest.mark.parametrize("trap", XNNPACK_TRAPS)
def test_xnnpack_is_kept_from_its_own_layout_faults(trap):
    model, x = Calls(XNNPACK_TRAPS[trap], network()), image()
    lower(model, x, target="xnnpack").assert_matches(model, (x,))
    if trap != "clones of an input":  # Stock trips over these only when they are contiguous.
        note_if_stock_works(model, x, target="xnnpack")


DOUBLED_OUTPUTS = {
    "a value and its clone": lambda y: (y, y.clone()),
    "two clones": lambda y: (y.clone(), y.clone()),
    "a chain of clones": lambda y: (y, (z := y.clone()), z.clone().clone()),
    "a clone that the delegate reads too": lambda y: (y.cumsum(1), (z := y.clone()), z.sigmoid()),
}


@pytest.mark.parametrize("form", DOUBLED_OUTPUTS)
def test_a_value_and_its_clones_can_all_leave_an_xnnpack_delegate(form):
    model, x = Calls(lambda x: DOUBLED_OUTPUTS[form](x.tanh())), torch.randn(2, 3, 5, 7)
    pte = lower(model, x, target="xnnpack")
    pte.assert_matches(model, (x,))
    assert pte.delegates == 1
    assert not {"tanh", "sigmoid"} & set(pte.kernels)
    note_if_stock_works(model, x, target="xnnpack")


@pytest.mark.parametrize(
    "results",
    [lambda y: (y.clone(), y.sigmoid()), lambda y: (y, y.to(torch.float32, copy=True))],
    ids=["a clone alone", "a copy that XNNPACK keeps"],
)
def test_other_copies_leave_an_xnnpack_delegate_as_on_stock(results):
    model, x = Calls(lambda x: results(x.tanh())), torch.randn(2, 3, 5, 7)
    ours, stock = (how(model, x, target="xnnpack") for how in (lower, lower_on_stock))
    assert ours.program.buffer == stock.program.buffer


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_int8_on_xnnpack_matches_the_quantized_module(dynamic):
    model = Calls(lambda body, x: (y := body(x), (y * 9).softmax(-1)), network())
    x = image(1, 3, 8, 9)
    config = get_symmetric_quantization_config(is_per_channel=True, is_dynamic=dynamic)
    prepared = prepare_pt2e(export(model, x).module(), XNNPACKQuantizer().set_global(config))
    prepared(x)
    quantized = convert_pt2e(prepared)
    program = torch.export.export(quantized, (x,))
    pte = Pte(to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]))
    assert pte.delegates == 1
    assert (pte.dim_orders("inputs"), pte.dim_orders("outputs")) == ([NHWC], [NHWC, NCHW])
    torch.testing.assert_close(pte.load()(x), list(quantized(x)), atol=0.03, rtol=0)


class CopiesBytesBackend(BackendDetails):
    """A backend that we know nothing of."""

    @staticmethod
    def preprocess(edge_program, compile_specs):
        return PreprocessResult(b"payload")


def takes_every_node():
    return AllNodePartitioner("CopiesBytesBackend", [])


def core_ml():
    pytest.importorskip("coremltools")
    from executorch.backends.apple.coreml.partition import CoreMLPartitioner

    return CoreMLPartitioner(lower_full_graph=True)


@pytest.mark.parametrize("later", [False, True], ids=["at once", "to_backend"])
@pytest.mark.parametrize("make", [takes_every_node, core_ml])
def test_any_other_backend_gets_contiguous_tensors_with_the_copies_outside(make, later):
    model = Calls(lambda body, x: body(last(x.contiguous())), network())
    program = export(model, image())
    if later:
        edge = to_edge_transform_and_lower(program).to_backend(make())
    else:
        edge = to_edge_transform_and_lower(program, partitioner=[make()])
    ((_, lowered, call),) = get_lowered_submodules(edge.exported_program().graph_module)
    inside = [node.meta.get("val") for node in lowered.original_module.graph.nodes]
    assert all(value.is_contiguous() for value in inside if isinstance(value, torch.Tensor))
    assert call.args[1].meta["val"].is_contiguous()
    assert [finding.module for finding in edge.findings] == ["part0.0", "part0.2"]
    pte = Pte(edge)
    assert pte.kernels == ["_to_dim_order_copy"] * 2
    assert pte.dim_orders("inputs") == pte.dim_orders("outputs") == [NHWC]


def test_an_arm_delegate_is_lowered_for_the_layouts_that_it_is_called_with():
    """lowerbench's tests check the numbers of such a program, on the TOSA reference model."""
    pytest.importorskip("tosa_serializer")
    from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
    from executorch.backends.arm.tosa.partitioner import TOSAPartitioner

    partitioner = TOSAPartitioner(TosaCompileSpec("TOSA-1.0+FP"))
    edge = to_edge_transform_and_lower(export(network(), image()), partitioner=[partitioner])
    ((_, lowered, _),) = get_lowered_submodules(edge.exported_program().graph_module)
    graph = lowered.original_module.graph
    ends = [graph.find_nodes(op="placeholder")[-1], *graph.output_node().args[0]]
    assert [node.meta["val"].dim_order() for node in ends] == [NHWC, NHWC]
    pte = Pte(edge)
    assert pte.kernels == []
    assert pte.dim_orders("inputs") == pte.dim_orders("outputs") == [NHWC]


def test_a_second_backend_does_not_see_what_xnnpack_was_given():
    model = Calls(lambda body, x: (body(x), x.cumsum(1)), network())
    edge = to_edge_transform_and_lower(
        export(model, image()), partitioner=[XnnpackPartitioner(), takes_every_node()]
    )
    modules = [m for _, m, _ in get_lowered_submodules(edge.exported_program().graph_module)]
    (other,) = [module for module in modules if module.backend_id == "CopiesBytesBackend"]
    placeholders = other.original_module.graph.find_nodes(op="placeholder")
    assert all(node.meta["val"].is_contiguous() for node in placeholders)


def test_a_custom_operators_own_layout_is_refused_at_a_delegate():
    @torch.library.custom_op("dimorder_test::to_nhwc", mutates_args=())
    def to_nhwc(x: torch.Tensor) -> torch.Tensor:
        return x.clone(memory_format=torch.channels_last)

    to_nhwc.register_fake(lambda x: torch.empty_like(x, memory_format=torch.channels_last))
    with pytest.raises(ValueError, match=r"to_nhwc.default\n.*XnnpackBackend may misread"):
        lower(Calls(lambda x: to_nhwc(x).softmax(-1)), torch.randn(2, 3, 5, 7), target="xnnpack")
