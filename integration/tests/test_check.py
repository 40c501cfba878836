"""`lowerbench check`, on programs that stock ExecuTorch made without lowerbench."""

import importlib
import json
from importlib import resources

import bench_models
import jsonschema
import pytest
import reduction_models
import torch
from bench_command import SAMPLE, lowerbench, member, run
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes.quantize_io_pass import QuantizeInputs, QuantizeOutputs
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from lowerbench import targets
from lowerbench.settings import Settings


def built(name):
    """The model as lowerbench builds it."""
    torch.manual_seed(0)
    module, inputs, *shapes = bench_models.MODELS[name]()
    return module, inputs if isinstance(inputs, tuple) else (inputs,), *shapes


def exported(module, inputs, shapes=None):
    return torch.export.export(module.eval(), inputs, dynamic_shapes=shapes)


def saved(folder, program, *partitioners, config=None, **options):
    edge = to_edge_transform_and_lower(program, partitioner=list(partitioners), **options)
    (path := folder / "my net.pte").write_bytes(edge.to_executorch(config).buffer)
    return path


def check(path, *arguments, latency=False):
    """Forked from this process, so that the tests pay for torch's import once."""
    importlib.import_module("lowerbench.runs.checker")
    folder = path.parent / "checked"
    options = [] if latency else ["--no-latency"]
    finished = lowerbench("check", path, *arguments, *options, "-o", folder)
    finished.folder = folder
    return finished


def outcome(finished):
    return finished.code, finished.report["results"][0]["status"]


def cause(finished):
    return finished.report["results"][0]["failure"]["cause"]


def warnings_of(finished):
    return {found["rule"] for result in finished.report["results"] for found in result["findings"]}


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("split"), exported(*built("split")), XnnpackPartitioner())


def test_alone_it_describes_loads_and_times_the_file(split):
    finished = check(split, latency=True)
    assert outcome(finished) == (0, "unverified")
    text = " ".join(finished.out.split())
    for words in (
        "float32 [1, 3, 8, 6]",
        "XnnpackBackend: 2 calls",
        "aten::topk.values",
        "planned",
    ):
        assert words in text
    (result,) = finished.report["results"]
    assert (result["target"], result["latency"]["kind"]) == ("xnnpack", "measured")
    assert "aten.topk" in [one["operator"] for one in result["profile"]["operators"]]
    assert (result["findings"], result["cost"]["pte_bytes"]) == ([], split.stat().st_size)
    schema = (resources.files("lowerbench.report") / "report.schema.json").read_text()
    jsonschema.validate(finished.report, json.loads(schema))
    assert "aten::topk.values" in (finished.folder / "report.html").read_text()
    for gate, code in (("--max-delegates=2", 0), ("--max-delegates=1", 1), ("--min-coverage=1", 1)):
        assert lowerbench("show", finished.folder, gate).code == code


def test_with_its_model_it_is_ok_and_with_other_weights_it_is_not(split):
    finished = check(split, member("split"))
    assert outcome(finished) == (0, "ok")
    assert finished.report["results"][0]["accuracy"]["samples"] == 3
    assert outcome(check(split, member("retrained"))) == (1, "mismatch")


def test_a_model_with_other_inputs_gets_one_line(split):
    message = check(split, member("split"), "--input-shape=1x3x9x6").error()
    assert "takes (float32 [1, 3, 8, 6]), and this (float32 [1, 3, 9, 6])" in message
    assert "uint8" in check(split, member("camera")).error()
    assert "one model" in check(split, member("*")).error()


@pytest.mark.parametrize("share", [0.01, 0.3, 0.7, 0.99])
@pytest.mark.parametrize("is_inline", [False, True])
def test_a_file_that_is_cut_short_gets_one_line(split, tmp_path, share, is_inline):
    whole = split.read_bytes()
    if is_inline:  # With no segment, there is no header that gives the length.
        whole = saved(tmp_path, exported(torch.nn.Tanh(), (torch.ones(3),))).read_bytes()
    (cut := tmp_path / "cut.pte").write_bytes(whole[: max(9, int(share * len(whole)))])
    assert "cut short" in check(cut).error()
    assert not (tmp_path / "checked" / "report.json").exists()


def test_what_is_no_pte_gets_one_line_and_a_pte_is_sent_to_check(split, tmp_path):
    (tmp_path / "empty.pte").touch()
    assert "is empty" in check(tmp_path / "empty.pte").error()
    assert "does not exist" in lowerbench("check", tmp_path / "x" / "missing.pte").error()
    assert "is no .pte" in lowerbench("check", SAMPLE).error()
    assert "needs the MODEL" in check(split, "--min-eager-sqnr=20").error()
    for command in ("show", "run"):
        assert "`lowerbench check`" in lowerbench(command, split).error()


def test_a_damaged_delegate_is_a_result(split, tmp_path):
    whole = bytearray(split.read_bytes())
    start = whole.index(b"XN0") + 8
    whole[start : start + 200] = b"\xff" * 200
    (path := tmp_path / "damaged.pte").write_bytes(whole)
    assert outcome(check(path)) == (1, "load_failed")


def test_stocks_faults_are_named_without_a_model(tmp_path):
    image = torch.rand(reduction_models.IMAGE)
    for model, inputs, delegates, rule in (
        (reduction_models.SoftmaxOverWidth(), image, True, "softmax-in-nhwc"),
        (reduction_models.TiedWeight(), image, True, "unshare-weight"),
        (bench_models.Stateful(), torch.rand(4, 6), False, "initial-state"),
    ):
        partitioners = [XnnpackPartitioner()] * delegates
        finished = check(saved(tmp_path, exported(model, (inputs,)), *partitioners))
        assert (finished.code, warnings_of(finished)) == (0, {rule}), "stock has caught up"
    # The last one writes to its input and to its state.
    assert outcome(check(tmp_path / "my net.pte", member("stateful"))) == (0, "ok")


def test_a_kernel_that_refuses_its_layout_fails_and_our_program_gets_no_warning(tmp_path):
    finished = check(saved(tmp_path, exported(*built("channels_last"))))
    assert outcome(finished) == (1, "run_failed"), "stock has caught up"
    assert warnings_of(finished) == {"dim-order"}
    assert "python -m core_dimorder" in finished.out
    ours = run(tmp_path, member("plain"), "--channels-last", "--no-stock").result("plain")
    # The file says how its input is laid out, so the flag is not needed again.
    finished = check(tmp_path / ours["pte"], member("plain"))
    assert (*outcome(finished), warnings_of(finished)) == (0, "ok", set())


def test_every_method_is_checked_and_one_is_compared(tmp_path):
    programs = {"encode": exported(*built("plain")), "rank": exported(*built("dynamic"))}
    path = saved(tmp_path, programs, constant_methods={"get_side": 8})
    assert "encode, rank" in check(path, member("dynamic")).error()
    finished = check(path, member("dynamic"), "--method=rank")
    rank, encode = finished.report["results"]
    assert (finished.code, rank["status"], encode["status"]) == (0, "ok", "unverified")
    assert len(rank["accuracy"]["other_sizes"]) == 2
    assert "get_side() = 8" in finished.out
    # This one was exported for a single size.
    assert outcome(check(path, member("dynamic"), "--method=encode")) == (0, "ok")


def test_weights_in_another_file_are_no_failure(tmp_path):
    config = ExecutorchBackendConfig(external_constants=True)
    finished = check(saved(tmp_path, exported(*built("plain")), config=config))
    assert (*outcome(finished), ".ptd" in cause(finished)) == (0, "unverified", True)


def in_int8(name):
    """Calibrated on its one example, as scripts often do."""
    module, inputs = built(name)
    quantizer = targets.BY_NAME["xnnpack-int8"].open(Settings()).quantizer(fixed=False)
    observed = prepare_pt2e(exported(module, inputs).module(), quantizer)
    observed(*inputs)
    return torch.export.export(convert_pt2e(observed), inputs)


@pytest.mark.targets("xnnpack-int8")
def test_a_quantized_file_is_held_to_a_stated_limit_that_the_flag_replaces(tmp_path, target):
    path = saved(tmp_path, in_int8("plain"), XnnpackPartitioner())
    finished = check(path, member("plain"))
    assert (*outcome(finished), finished.report["results"][0]["target"]) == (0, "ok", target)
    assert "9.5 dB" in finished.out
    assert outcome(check(path, member("plain"), "--min-eager-sqnr=70")) == (1, "mismatch")
    assert outcome(check(path, member("flip"))) == (1, "mismatch")
    assert outcome(check(path, member("flip"), "--min-eager-sqnr=-20")) == (0, "ok")


@pytest.mark.sweep
@pytest.mark.targets("xnnpack-int8")
def test_int8_inputs_and_outputs_need_their_scales_in_the_file(tmp_path, target):
    passes = (lambda edge: QuantizeInputs(edge, [0]), lambda edge: QuantizeOutputs(edge, [0]))
    edge = to_edge_transform_and_lower(in_int8("plain"))
    edge = edge.transform([make(edge) for make in passes]).to_backend(XnnpackPartitioner())
    (path := tmp_path / "int8.pte").write_bytes(edge.to_executorch().buffer)
    assert outcome(check(path, member("plain"))) == (0, "ok")
    ours = run(tmp_path, member("plain"), "--int8-io", "--no-stock", targets=[target])
    finished = check(tmp_path / ours.result("plain", target)["pte"], member("plain"))
    assert (*outcome(finished), "no scales" in cause(finished)) == (1, "unverified", True)


@pytest.mark.targets("coreml")
def test_core_ml_gets_its_load_rules_and_the_evaluator(tmp_path, target):
    partitioner = targets.BY_NAME[target].open(Settings()).partitioner
    illegal = check(saved(tmp_path, exported(*built("depth_pad")), partitioner(fixed=False)))
    assert (*outcome(illegal), warnings_of(illegal)) == (1, "load_failed", {"pad-axes"})
    both = partitioner(fixed=False), XnnpackPartitioner()
    both[0].skip_ops_for_coreml_delegation = ["aten.relu.default"]
    finished = check(saved(tmp_path, exported(*built("plain")), *both), member("plain"))
    assert outcome(finished) == (0, "ok")
    (result,) = finished.report["results"]
    assert result["delegation"]["backends"] == ["CoreMLBackend", "XnnpackBackend", "CoreMLBackend"]
    assert result["accuracy"]["precision"] == "fp16"


@pytest.mark.targets("ethos-u55")
def test_an_ethos_u_program_has_its_memory_and_is_unverified(tmp_path, target):
    made = run(tmp_path, member("plain"), "--no-stock", targets=[target]).result("plain", target)
    alone = check(tmp_path / made["pte"])
    assert outcome(alone) == (0, "unverified")
    assert alone.report["results"][0]["memory"] == made["memory"]
    compared = check(tmp_path / made["pte"], member("plain"))
    assert (*outcome(compared), "command stream" in cause(compared)) == (1, "unverified", True)
