"""Every target, end to end, on the real toolchains."""

import inspect
import json
from importlib import resources

import bench_models
import jsonschema
import pytest
import torch
from bench_command import assert_findings_hold, lowerbench, member, run
from executorch.runtime import Runtime

from lowerbench import targets
from lowerbench.execution.relay import Relay
from lowerbench.execution.runtime import bind
from lowerbench.inspection.pte import Pte
from lowerbench.settings import Settings

DELEGATING = [entry.name for entry in targets.CATALOGUE if entry.name != "portable"]
ETHOS_U = ("ethos-u55", "ethos-u65", "ethos-u85")
# Arm's lowerings are slow, and its targets share most of their code. The zoo compares them all.
WITH_STOCK = ("portable", "xnnpack", "xnnpack-int8", "coreml", "ethos-u55")


@pytest.fixture(scope="module")
def runs():
    return {}


@pytest.fixture
def bench(runs, tmp_path_factory, target):
    if target not in runs:
        # Its progress would come before that of the run.
        list(targets.BY_NAME[target].open(Settings()).set_up())
        options = [] if target in WITH_STOCK else ["--no-stock"]
        models = "zoo:espcn", member("split")
        folder = tmp_path_factory.mktemp(f"on {target}")
        runs[target] = run(folder, *models, *options, targets=[target], latency=True)
    return runs[target]


def assert_no_worse_than_stock(finished, model, target):
    stock, fixed = (finished.result(model, target, variant) for variant in ("stock", "fixed"))
    if finished.stock_fails(model, target):
        return
    assert fixed["status"] == "ok", (model, fixed["failure"])
    was, now = stock["delegation"], fixed["delegation"]
    on_cpu = [side["operators"] - side["delegated_operators"] for side in (was, now)]
    assert on_cpu[1] <= on_cpu[0], (model, now["fallbacks"])
    assert now["macs"] - now["delegated_macs"] <= was["macs"] - was["delegated_macs"], model
    assert now["delegates"] <= was["delegates"] or not was["delegates"], model


def test_a_channels_last_zoo_model_matches_eager(bench, target):
    result = bench.result("zoo:espcn", target)
    assert result["status"] == "ok", result["failure"]
    assert_findings_hold(result)
    assert result["accuracy"]["samples"] == 3
    assert result["accuracy"]["eager"]["sqnr_db"] > 20
    assert (result["accuracy"]["quantized"] is not None) == targets.BY_NAME[target].quantized
    assert (bench.folder / result["pte"]).stat().st_size == result["cost"]["pte_bytes"]
    assert result["cost"]["planned_bytes"] >= 3 * 64 * 96 * 4
    delegation = result["delegation"]
    assert delegation["macs"] == 32 * 48 * (3 * 64 * 25 + 64 * 32 * 9 + 32 * 12 * 9)
    assert delegation["delegated_macs"] == (0 if target == "portable" else delegation["macs"])
    if target in WITH_STOCK:
        assert_no_worse_than_stock(bench, "zoo:espcn", target)


def test_the_report_obeys_its_schema_and_the_table_fits(bench, target):
    schema = (resources.files("lowerbench.report") / "report.schema.json").read_text()
    jsonschema.validate(bench.report, json.loads(schema))
    assert bench.code == 0
    assert bench.report["complete"]
    assert bench.report["versions"]["torch"] in torch.__version__
    assert max(map(len, bench.out.splitlines())) <= 100
    assert any(line.split()[:3] == [target, "fixed", "ok"] for line in bench.out.splitlines())
    assert all(
        line.startswith(("[", "importing", "exporting", "timing")) or line.endswith(" s so far")
        for line in bench.err.splitlines()
    )


@pytest.mark.targets(*DELEGATING)
def test_an_operator_on_the_cpu_has_a_place_a_reason_and_a_cost(bench, target):
    result = bench.result("split", target)
    assert result["status"] == "ok", result["failure"]
    delegation = result["delegation"]
    delegated = [stretch["delegated"] for stretch in delegation["stretches"]]
    assert delegated[:3] == [True, False, True]
    assert delegation["delegates"] == sum(delegated)
    operator, words = ("aten.add", "alpha") if target == "coreml" else ("aten.topk", "")
    (fallback,) = (f for f in delegation["fallbacks"] if f["operator"] == operator)
    lines, first = inspect.getsourcelines(bench_models.Ranking)
    assert fallback["file"].endswith("bench_models.py")
    assert operator.removeprefix("aten.") in lines[fallback["line"] - first]
    assert fallback["modules"] == ["ranking"]
    assert words in fallback["reason"]
    assert "gave no reason" not in fallback["reason"]
    # Its input at least: 4 x 8 x 3 values, of a byte or more.
    assert fallback["boundary_bytes"] >= 96
    # Time ranks them where it is measured, and bytes elsewhere.
    costs = [f["boundary_bytes"] if f["ms"] is None else f["ms"] for f in delegation["fallbacks"]]
    assert costs == sorted(costs, reverse=True)


@pytest.mark.targets("portable", "xnnpack", "xnnpack-int8")
def test_latency_is_measured_in_turns_and_the_program_loads(bench, target):
    stock, fixed = (bench.result("split", target, variant) for variant in ("stock", "fixed"))
    assert (fixed["latency"]["kind"], fixed["latency"]["threads"]) == ("measured", 1)
    assert fixed["latency"]["runs"] == stock["latency"]["runs"] >= 5
    assert fixed["latency"]["spread_ms"] >= 0
    # Timing starts only when every lowering has ended.
    assert bench.err.index("timing") > bench.err.rindex("\n[")
    program = Runtime.get().load_program(bench.folder / fixed["pte"])
    assert program.method_names == {"forward"}


@pytest.mark.targets("portable", "xnnpack", "xnnpack-int8", *ETHOS_U)
def test_the_time_is_placed_in_the_model(bench, target):
    result = bench.result("split", target)
    operators = result["profile"]["operators"]
    assert result["profile"]["kind"] == result["latency"]["kind"]
    assert [one["ms"] for one in operators] == sorted(
        (one["ms"] for one in operators), reverse=True
    )
    assert {"first", "last"} <= {one["module"] for one in operators if not one["moves_data"]}
    if target in ETHOS_U:
        assert sum(one["cycles"] for one in operators) == pytest.approx(
            result["latency"]["cycles"], rel=0.05
        )
        assert any(one["moves_data"] for one in operators)
        assert " + CPU ops" in bench.out
    else:
        (top_k,) = (one for one in operators if one["operator"] == "aten.topk")
        assert top_k["ms"] > 0
        assert top_k["file"].endswith("bench_models.py")
        fallbacks = result["delegation"]["fallbacks"]
        assert all(f["ms"] == top_k["ms"] for f in fallbacks if f["operator"] == "aten.topk")


def test_the_signature_and_the_kernels_are_those_of_the_program(bench, target):
    result = bench.result("split", target)
    signature = result["signature"]
    (image,), (maps,) = signature["inputs"], signature["outputs"]
    assert (image["dtype"], image["shape"], image["dim_order"]) == (
        "float32",
        [1, 3, 8, 6],
        [0, 1, 2, 3],
    )
    assert (maps["shape"], maps["scale"]) == ([1, 4, 8, 3], None)
    names = Runtime.get().operator_registry.operator_names
    assert all(
        kernel in names or kernel.startswith("cortex_m::") for kernel in signature["kernels"]
    )
    assert ("aten::topk.values" in signature["kernels"]) == (target != "coreml")
    assert (
        result["memory"]["sram_bytes"] + result["memory"]["dram_bytes"]
        >= result["cost"]["planned_bytes"]
    )


@pytest.mark.targets("portable")
def test_equal_programs_are_checked_timed_and_shown_once(bench, target):
    stock, fixed = (bench.result("split", target, variant) for variant in ("stock", "fixed"))
    assert fixed["same_as_stock"]
    assert (fixed["accuracy"], fixed["latency"]) == (stock["accuracy"], stock["latency"])
    own_log = bench.folder / fixed["log"].replace(".stock.", ".fixed.")
    assert "== lowerbench: load" in own_log.read_text()
    assert "== lowerbench: run" not in own_log.read_text()
    assert "the same bytes as fixed" in bench.out


@pytest.mark.targets(*ETHOS_U)
def test_an_ethos_u_program_is_ready_for_cortex_m_and_has_velas_figures(bench, target):
    result = bench.result("split", target)
    pte = (bench.folder / result["pte"]).read_bytes()
    assert b"cortex_m::quantize_per_tensor" in pte
    assert b"quantized_decomposed::" not in pte
    assert b"debug_artifact_path" not in pte
    assert b"dump_debug_info" not in pte
    assert b"--verbose" not in pte
    assert result["latency"]["kind"] == "estimated"
    assert result["latency"]["cycles"] > 0
    cost = result["cost"]
    assert cost["sram_bytes"] + cost["dram_bytes"] + cost["flash_bytes"] > 4 * 8 * 6


@pytest.mark.targets("ethos-u55")
def test_a_flip_stays_on_the_npu_that_the_options_describe(tmp_path, target):
    options = [
        "--system-config=Ethos_U55_Deep_Embedded",
        "--min-coverage=100",
        "--max-delegates=1",
        "-v",
    ]
    finished = run(tmp_path, member("flip"), *options, targets=["ETHOS-U55-64"])
    stock, fixed = (finished.result("flip", "ethos-u55-64", v) for v in ("stock", "fixed"))
    assert finished.code == 0
    assert (stock["delegation"]["delegates"], fixed["delegation"]["delegates"]) == (2, 1)
    # The flip reads and writes 4 x 8 x 6 values of int8.
    assert stock["delegation"]["fallbacks"][0]["boundary_bytes"] == 2 * 192
    assert any("flip" in finding["operator"] for finding in fixed["findings"])
    assert "delegates 2 -> 1" in finished.out
    pte = (tmp_path / fixed["pte"]).read_bytes()
    assert b"--accelerator-config=ethos-u55-64" in pte
    assert b"Ethos_U55_Deep_Embedded" in pte


@pytest.mark.targets("ethos-u55")
def test_an_unknown_vela_setting_is_bad_input(tmp_path, target):
    finished = run(tmp_path, member("plain"), "--memory-mode=Shared_Ram", targets=[target])
    assert "Did you mean Shared_Sram?" in finished.error()


@pytest.mark.targets("coreml")
def test_an_illegal_pad_fails_to_load_on_stock_only(tmp_path, target):
    finished = run(tmp_path, member("depth_pad"), targets=[target])
    stock, fixed = (finished.result("depth_pad", target, v) for v in ("stock", "fixed"))
    assert (stock["status"], fixed["status"], finished.code) == ("load_failed", "ok", 0)
    assert fixed["findings"][0]["kind"] == "rewritten"
    assert f"    {stock['reduce_command']}" in finished.out.splitlines()
    assert fixed["reduce_command"] is None
    assert fixed["cost"]["mil_operators"] > stock["cost"]["mil_operators"]


@pytest.mark.targets("tosa-fp")
def test_delegates_in_branches_are_emulated_and_dynamic_ones_are_unverified(tmp_path, target):
    finished = run(tmp_path, member("branching"), member("dynamic"), targets=[target])
    assert finished.result("branching", target)["status"] == "ok"
    assert finished.result("dynamic", target)["status"] == "unverified"
    assert finished.code == 1


@pytest.mark.targets("xnnpack-int8")
def test_quantizing_keeps_dynamic_sizes(tmp_path, target):
    result = run(tmp_path, member("dynamic"), targets=[target]).result("dynamic", target)
    assert result["status"] == "ok"
    program = Runtime.get().load_program(tmp_path / result["pte"])
    assert program.metadata("forward").input_tensor_meta(0).sizes() == (1, 3, 16, 6)


@pytest.mark.targets("tosa-int")
def test_a_model_that_quantizing_breaks_is_a_mismatch(tmp_path, target):
    # torchao drops the folded bias of a convolution that has none and is called twice.
    finished = run(tmp_path, member("siamese"), targets=[target])
    assert finished.result("siamese", target)["status"] == "ok"
    result = finished.result("siamese", target, "stock")
    assert result["status"] == "mismatch", "torchao has caught up"
    assert result["failure"]["cause"].startswith("quantization loses the result")
    assert (
        result["accuracy"]["quantized"]["max_error"]
        < 0.1
        < result["accuracy"]["eager"]["max_error"]
    )


@pytest.mark.targets("ethos-u55")
@pytest.mark.parametrize("name", ["streaming"])
def test_state_and_rounded_integers_are_right_on_the_npu(tmp_path, target, name):
    result = run(tmp_path, member(name), "--no-stock", targets=[target]).result(name, target)
    assert result["status"] == "ok", result["failure"]


WITH_A_FALLBACK = """
from bench_models import MODELS
from core_dimorder.xnnpack import XnnpackPartitioner

ModelUnderTest, ModelInputs = MODELS["streaming"]()

def ModelPartitioner(target, default):
    default.skip_ops_for_coreml_delegation = ["aten.cat.default"]
    return [default, XnnpackPartitioner()]
"""


@pytest.mark.targets("coreml")
def test_core_ml_with_xnnpack_as_its_fallback_keeps_its_state_and_its_reasons(tmp_path, target):
    (tmp_path / "model.py").write_text(WITH_A_FALLBACK)
    finished = run(tmp_path, tmp_path / "model.py", "--no-stock", "-v", targets=[target])
    result = finished.result("model.py", target)
    assert result["status"] == "ok", result["failure"]
    pte = (tmp_path / result["pte"]).read_bytes()
    assert all(backend in pte for backend in (b"CoreMLBackend", b"XnnpackBackend"))
    assert "gave no reason" not in " ".join(finished.out.split())


@pytest.mark.targets("xnnpack-int8")
def test_each_part_of_an_output_has_its_error_and_is_held_to_the_threshold(tmp_path, target):
    finished = run(tmp_path, member("boxes_and_scores"), "--no-stock", targets=[target])
    eager = finished.result("boxes_and_scores", target)["accuracy"]["eager"]
    boxes, scores = eager["parts"]
    assert (boxes["name"], scores["name"]) == tuple(
        f"output 0 at {n} of axis 1" for n in ("0..1", "2..3")
    )
    assert scores["sqnr_db"] + 5 < eager["sqnr_db"]
    for margin, code in ((-1, 0), (1, 1)):
        gated = lowerbench("show", tmp_path, f"--min-eager-sqnr={scores['sqnr_db'] + margin}")
        assert gated.code == code
    assert f"SQNR of {scores['name']}" in " ".join(gated.out.split())


@pytest.mark.targets("tosa-fp", "coreml")
def test_an_emulated_delegate_misreads_channels_last_bytes_as_a_device_would(
    tmp_path, monkeypatch, target
):
    monkeypatch.chdir(tmp_path)
    module, (x,) = bench_models.MODELS["plain"]()
    backend = targets.BY_NAME[target].open(Settings())
    lowered, _ = backend.lower(torch.export.export(module, (x,)), fixed=False)
    (pte,) = Pte.methods(lowered.buffer)
    if (emulators := backend.emulators(pte)) is None:
        pytest.skip("this machine runs the real delegate")

    def error(image):
        return (Relay(pte, emulators)(bind(pte.inputs, [image]))[0] - module(x)).abs().max()

    assert error(x) < 0.01
    # What a careless pass would do after the delegate was compiled.
    pte.inputs[0].dim_order = [0, 2, 3, 1]
    assert error(x.to(memory_format=torch.channels_last)) > 0.1


@pytest.mark.vgf
@pytest.mark.targets("vgf", "vgf-int8")
def test_vgf_runs_on_the_runtime_where_there_is_a_driver(bench, target):
    result = bench.result("split", target)
    assert result["accuracy"]["checked_on"] == "the ExecuTorch runtime"
    assert result["latency"]["kind"] in ("emulated", "measured")


@pytest.mark.sweep
def test_the_whole_zoo_is_never_worse_than_stock(tmp_path, target):
    finished = run(tmp_path, "zoo", targets=[target])
    models = {result["model"] for result in finished.report["results"]}
    assert len(models) >= 12
    for model in models:
        assert finished.result(model, target)["status"] == "ok", model
        assert_findings_hold(finished.result(model, target))
        assert_no_worse_than_stock(finished, model, target)
