"""`check` on programs that stock made, on programs made to break a rule, and on bad files."""

import coremltools as ct
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from coreml_lowering import IOS18, breaches_on_stock, export, lower_on_stock
from coremltools.converters.mil import Builder as mb
from executorch.backends.apple.coreml import partition as stock
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from executorch.exir import to_edge
from executorch.exir.lowered_backend_module import get_lowered_backend_modules
from torch import nn

from coreml_padfix import check

VIDEO = (1, 2, 4, 5, 6)


def with_payload(change):
    """A `.pte` whose one delegate holds `change(its payload)`."""
    edge = lower_on_stock(export(nn.ReLU(), torch.randn(2, 4))).edge
    (module,) = get_lowered_backend_modules(edge.exported_program().graph_module)
    module._processed_bytes = change(module.processed_bytes)
    return edge.to_executorch().buffer


def holding(function, edit=lambda block: None):
    """A `.pte` that holds a MIL program, with edits that coremltools would not let through."""
    program = mb.program(input_specs=[mb.TensorSpec((2, 4))])(function)
    model = ct.convert(program, pass_pipeline=ct.PassPipeline.EMPTY, skip_model_load=True)
    spec = model.get_spec()
    main = spec.mlProgram.functions["main"]
    edit(main.block_specializations[main.opset])
    model = ct.models.MLModel(spec, weights_dir=model.weights_dir, skip_model_load=True)
    payload = CoreMLBackend.preprocess_model(model, CoreMLBackend.MODEL_TYPE.MODEL).processed_bytes
    return with_payload(lambda _: payload)


def rules(pte):
    findings = check(pte)
    assert {finding.kind for finding in findings} == {"violation"}
    return [finding.rule for finding in findings]


@pytest.mark.parametrize(
    ("model", "shape", "rule"),
    [
        (nn.ReflectionPad3d(1), VIDEO, "pad-axes"),
        (nn.ReplicationPad3d((0, 0, 0, 0, 0, 1)), VIDEO, "pad-axes"),
        (nn.ReplicationPad1d((3, 0)), (1, 3, 2), "pad-size"),
        (lambda x: F.pad(F.pad(x, (3, 0), "reflect"), (0, 4), "reflect"), (1, 3, 4), "pad-size"),
    ],
)
def test_it_finds_what_stock_gets_wrong(model, shape, rule):
    assert rules(lower_on_stock(export(model, torch.randn(shape))).pte) == [rule]


@pytest.mark.parametrize(
    ("model", "shape", "breach"),
    [
        (nn.MaxPool1d(1, 2, ceil_mode=True), (1, 1, 4), ("output-shape", "violation")),
        (lambda x: x.argmax(1).to(torch.int8), (2, 4), ("argument-type", "violation")),
        (lambda x: x[:0].relu(), (2, 4), ("empty-tensor", "notice")),
    ],
)
def test_it_finds_a_result_that_the_runtime_cannot_take(model, shape, breach):
    assert breaches_on_stock(model, torch.randn(shape)) == {breach}


def test_it_finds_run_time_amounts_above_rank_1():
    def program(x):
        return mb.pad(x=x, pad=mb.cast(x=mb.reduce_max(x=x, axes=[0]), dtype="int32"))

    assert rules(holding(program)) == ["pad-run-time"]


def test_it_finds_a_negative_amount():
    def negate(block):
        (amounts,) = (op for op in block.operations if op.outputs[0].name == "amounts")
        amounts.attributes["val"].immediateValue.tensor.ints.values[0] = -1

    def program(x):
        return mb.pad(x=x, pad=mb.const(val=[1, 1], name="amounts"))

    assert rules(holding(program, negate)) == ["pad-negative"]


def test_it_finds_a_rank_above_5():
    def deepen(block):
        declared = block.operations[-1].outputs[0].type.tensorType
        declared.rank = 6
        declared.dimensions.add().constant.size = 1

    assert rules(holding(lambda x: mb.reshape(x=x, shape=[1, 1, 1, 2, 4]), deepen)) == ["rank"]


def test_it_looks_inside_branches():
    def program(x):
        def branch():
            return mb.pad(x=x, pad=np.int32([5, 0]), mode="replicate")

        positive = mb.greater(x=mb.reduce_sum(x=x), y=0.0)
        return mb.cond(pred=positive, _true_fn=branch, _false_fn=lambda: mb.pad(x=x, pad=[5, 0]))

    assert rules(holding(program)) == ["pad-size"]


def test_it_finds_a_number_that_leaves_a_delegate():
    program = export(lambda x: x.relu().view(2, x.shape[0], 2), torch.randn(3, 4), {0: (2, 9)})
    partitioner = stock.CoreMLPartitioner(skip_ops_for_coreml_delegation=["aten.view_copy.default"])
    pte = to_edge(program).to_backend(partitioner).to_executorch().buffer
    assert rules(pte) == ["tensor-arguments"]


def test_it_names_the_method_of_a_shared_model():
    x = torch.randn(VIDEO)
    programs = {"good": export(nn.ReLU(), x), "bad": export(nn.ReflectionPad3d(1), x)}
    (finding,) = check(lower_on_stock(programs, **IOS18).pte)
    assert finding.module == "bad, delegate 0"
    assert "reflect padding on axis 2 of 5" in finding.reason


def test_a_program_without_core_ml_is_clean():
    assert (
        check(to_edge(export(nn.ReflectionPad3d(1), torch.randn(VIDEO))).to_executorch().buffer)
        == []
    )


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda payload: payload.replace(b"egakcaplm.ledom", b"cledomlm.ledom"), "compiled model"),
        (lambda payload: b'CMJR{"key": "elsewhere"}', "outside the .pte"),
        (lambda payload: payload[:-40], "damaged"),
        (lambda payload: b"\xff" * (len(payload) // 2) + payload[len(payload) // 2 :], "damaged"),
    ],
)
def test_a_payload_that_cannot_be_read_is_never_clean(change, reason):
    (finding,) = check(with_payload(change))
    assert (finding.rule, finding.kind) == ("uninspected", "notice")
    assert reason in finding.reason


@pytest.mark.parametrize("delegated", [True, False])
def test_a_truncated_file_is_a_clear_error(delegated):
    program = export(nn.ReLU(), torch.randn(4))
    pte = lower_on_stock(program).pte if delegated else to_edge(program).to_executorch().buffer
    for length in (8, 40, len(pte) // 4, len(pte) // 2, len(pte) - 8):
        with pytest.raises(ValueError, match="truncated or damaged"):
            check(pte[:length])


@pytest.mark.parametrize("data", [b"", b"PK\x03\x04" + bytes(100)])
def test_another_kind_of_file_is_a_clear_error(data):
    with pytest.raises(ValueError, match=r"not a \.pte"):
        check(data)


def test_a_path_is_a_clear_error():
    with pytest.raises(TypeError, match="read_bytes"):
        check("model.pte")
