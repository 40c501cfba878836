"""The drop-in takes what stock takes, and changes none of it."""

import copy

import pytest
import torch
from dimorder_harness import NCHW, NHWC, PARTITIONERS, Calls, Pte, export, image, last
from executorch import exir
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import ExportPass
from executorch.exir.pass_manager import ExportedProgramPassManager, PassManager
from executorch.exir.passes import MemoryPlanningPass
from executorch.runtime import Runtime
from torch import nn

from core_dimorder import to_edge_transform_and_lower


class ReluToFlip(ExportPass):
    """Swaps a kernel that is safe in channels_last for one that is silently wrong in it."""

    def call_operator(self, op, args, kwargs, meta):
        if op == ops.edge.aten.relu.default:
            return super().call_operator(ops.edge.aten.flip.default, (args[0], [1]), {}, meta)
        return super().call_operator(op, args, kwargs, meta)


def network():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Softmax(1), nn.Conv2d(4, 2, 1))


def edit_in_place(program):
    edge = to_edge_transform_and_lower(program)
    graph = edge.exported_program().graph
    (relu,) = graph.find_nodes(op="call_function", target=ops.edge.aten.relu.default)
    with graph.inserting_after(relu):
        flip = graph.call_function(ops.edge.aten.flip.default, (relu.args[0], [1]))
    relu.replace_all_uses_with(flip, propagate_meta=True)
    return Pte(edge)


ROUTES = {
    "edit in place": edit_in_place,
    "list": lambda p: Pte(to_edge_transform_and_lower(p, [ReluToFlip()])),
    "dict": lambda p: Pte(to_edge_transform_and_lower(p, {"forward": [ReluToFlip()]})),
    "manager": lambda p: Pte(to_edge_transform_and_lower(p, PassManager([ReluToFlip()]))),
    "program manager": lambda p: Pte(
        to_edge_transform_and_lower(
            p, ExportedProgramPassManager([ReluToFlip()]), [XnnpackPartitioner()]
        )
    ),
    "transform": lambda p: Pte(to_edge_transform_and_lower(p).transform([ReluToFlip()])),
    "backend config": lambda p: Pte(
        to_edge_transform_and_lower(p), ExecutorchBackendConfig(passes=[ReluToFlip()])
    ),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.sample(4)
def test_the_users_pass_applies_and_its_result_is_laid_out(route):
    x = image()
    pte = ROUTES[route](export(nn.ReLU(), x))
    assert pte.dim_orders("inputs") == pte.dim_orders("outputs") == [NHWC]
    assert [finding.kind for finding in pte.edge.findings] == ["copy", "copy"]
    pte.assert_matches(Calls(lambda x: x.flip(1)), (x,))


def test_a_layout_that_the_users_pass_asks_for_is_declared():
    class ReluToChannelsLast(ExportPass):
        def call_operator(self, op, args, kwargs, meta):
            result = super().call_operator(op, args, kwargs, meta)
            to_layout = ops.edge.dim_order_ops._to_dim_order_copy.default
            return super().call_operator(to_layout, (result,), {"dim_order": list(NHWC)}, meta)

    model, x = Calls(lambda x: x.relu().flip(1)), torch.randn(2, 3, 5, 7)
    pte = Pte(to_edge_transform_and_lower(export(model, x), [ReluToChannelsLast()]))
    assert (pte.copies, pte.dim_orders("outputs")) == (1, [NHWC])
    pte.assert_matches(model, (x,))


def test_to_backend_on_the_result_works_and_leaves_that_result_usable():
    model, x = last(network()).eval(), image()
    edge = to_edge_transform_and_lower(export(model, x))
    delegated = Pte(edge.to_backend(XnnpackPartitioner()).transform([ExportPass()]))
    assert isinstance(delegated.edge, exir.EdgeProgramManager)
    assert (delegated.delegates, delegated.copies) == (2, 0)
    for pte in (delegated, Pte(edge)):
        assert pte.dim_orders("inputs") == [NHWC]
        pte.assert_matches(model, (x,))


def test_each_method_has_its_own_layouts_and_partitioner():
    model, x = network().eval(), image()
    programs = {"plain": export(model, x.contiguous()), "last": export(model, x)}
    edge = to_edge_transform_and_lower(
        programs, partitioner={"last": [XnnpackPartitioner()]}, constant_methods={"classes": 2}
    )
    pte = Pte(edge)
    assert edge.config_methods == {"classes"}
    assert [pte.dim_orders("inputs", name) for name in programs] == [[NCHW], [NHWC]]
    assert [len(pte.plan(name).delegates) for name in programs] == [0, 2]
    for name in programs:
        pte.assert_matches(model, (x,), method=name)


class PteAndWeights(Pte):
    def __init__(self, edge, folder):
        super().__init__(edge, ExecutorchBackendConfig(external_constants=True))
        self.path = folder / "model.pte"
        self.path.write_bytes(self.program.buffer)
        self.program.write_tensor_data_to_file(folder)

    def open(self):
        (weights,) = self.path.parent.glob("*.ptd")
        return Runtime.get().load_program(self.path, data_path=weights)


def test_methods_that_share_a_weights_file_each_find_their_own_layout(tmp_path):
    """Such a file has one tensor for each name, whichever methods read it."""
    x, c, d = image(), image(), image()
    methods = {
        "last": (Calls(lambda c, d, x: x + c, c, d), x),
        "plain": (Calls(lambda c, d, x: x + c, c, d), x.contiguous()),
        "both_of_c": (Calls(lambda c, d, x: (x + c, c.cumsum(1)), c, d), x),
        "both_of_d": (Calls(lambda c, d, x: (x + d, d.cumsum(1)), c, d), x),
    }
    edge = to_edge_transform_and_lower({name: export(*pair) for name, pair in methods.items()})
    pte = PteAndWeights(edge, tmp_path)
    for name, (model, example) in methods.items():
        pte.assert_matches(model, (example,), method=name)


@pytest.mark.parametrize("target", PARTITIONERS)
def test_layouts_survive_skip_dim_order(target):
    model, x = last(network()).eval(), image()
    edge = to_edge_transform_and_lower(
        export(model, x),
        partitioner=PARTITIONERS[target](),
        compile_config=EdgeCompileConfig(_skip_dim_order=True),
    )
    pte = Pte(edge.transform([ExportPass()]))
    assert pte.dim_orders("inputs") == [NHWC]
    pte.assert_matches(model, (x,))


def test_the_users_backend_config_applies():
    def update(index, x):
        return x.clone().index_put_((index,), torch.ones(1, 3, 5, 7)), x.relu()

    model, x = Calls(update, torch.tensor([1])), image()
    config = ExecutorchBackendConfig(
        memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False), run_reinplace_pass=True
    )
    pte = Pte(to_edge_transform_and_lower(export(model, x)), config)
    plan = pte.plan()
    assert plan.values[plan.inputs[0]].val.allocation_info is None
    assert config.passes == []
    pte.assert_matches(model, (x,))


@pytest.mark.parametrize("writes", [1, 2])
def test_the_result_of_an_in_place_write_outlives_the_tensors_made_after_it(writes):
    def update(index, x):
        y = x.sin()
        for value in range(writes):
            y = y.index_put((index - value,), torch.full((1, 3, 5, 7), float(value)))
        return x.relu().exp().flip(2), y, y.flip(3)

    model, x = Calls(update, torch.tensor([1])), image()
    config = ExecutorchBackendConfig(run_reinplace_pass=True)
    pte = Pte(to_edge_transform_and_lower(export(model, x)), config)
    assert pte.kernels.count("index_put_") == writes
    pte.assert_matches(model, (x,))


def test_an_etrecord_is_made_on_request():
    program = export(last(network()), image())
    edge = to_edge_transform_and_lower(
        program, None, [XnnpackPartitioner()], generate_etrecord=True
    )
    assert edge.to_executorch().get_etrecord().edge_dialect_program is not None


def test_the_users_model_program_and_config_are_unchanged():
    def snapshot():
        values = [str(node.meta.get("val")) for node in program.graph.nodes]
        inputs = program.graph.find_nodes(op="placeholder")
        tensors = [*model.parameters(), *program.state_dict.values()]
        strides = [t.stride() for t in (*tensors, *(node.meta["val"] for node in inputs))]
        return str(program), values, strides, copy.copy(vars(config))

    model, config = last(nn.Sequential(network(), nn.Linear(5, 2))), EdgeCompileConfig()
    program = export(model, image())
    before = snapshot()
    to_edge_transform_and_lower(program, None, [XnnpackPartitioner()], None, config).to_executorch()
    assert snapshot() == before


@pytest.mark.parametrize("target", PARTITIONERS)
def test_a_contiguous_program_comes_out_as_stock_makes_it(target):
    def forward(body, norm, x):
        tokens = norm(body(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2).clone()
        return nn.functional.adaptive_avg_pool2d(tokens, 1).flatten(1)

    program = export(Calls(forward, network(), nn.LayerNorm(2)), torch.randn(2, 3, 5, 7))
    ours = to_edge_transform_and_lower(program, partitioner=PARTITIONERS[target]())
    stock = exir.to_edge_transform_and_lower(program, partitioner=PARTITIONERS[target]())
    assert ours.findings == []
    assert ours.to_executorch().buffer == stock.to_executorch().buffer


def test_bad_arguments_name_their_cause():
    with pytest.raises(TypeError, match="'forward' is a ReLU, not an ExportedProgram"):
        to_edge_transform_and_lower(nn.ReLU())
    with pytest.raises(TypeError, match="put this one in a list"):
        to_edge_transform_and_lower(export(nn.ReLU(), image()), partitioner=XnnpackPartitioner())
