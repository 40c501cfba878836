"""What firmware and apps need: int8 at the boundary, memory in all, and the user's own recipe."""

import inspect
import re
import threading
from pathlib import Path

import bench_models
import pytest
import torch
from bench_command import lowerbench, member, run
from executorch.runtime import Runtime

import lowerbench as package
from lowerbench.report.units import binary_size

RECIPE = """
import torch
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec

ModelUnderTest = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.Conv2d(4, 4, 1)).eval()
ModelInputs = torch.rand(1, 3, 8, 6)

def ModelQuantizer(target, default):
    default.set_module_name("1", None)

def ModelPartitioner(target, default):
    print("partitioning for", target, "with", type(default).__module__.partition(".")[0])
    return [type(default)(TosaCompileSpec("TOSA-1.0+INT"))]

def ModelPasses(target):
    return [lambda module: print("a pass of my own")]
"""


def ports(result):
    (given,), (taken,) = result["signature"]["inputs"], result["signature"]["outputs"]
    return given, taken


@pytest.mark.targets("ethos-u55")
def test_int8_io_leaves_ethos_u_no_kernel_and_memory_is_a_threshold(tmp_path, target):
    options = [
        "--int8-io",
        "--channels-last",
        "--no-stock",
        "--max-sram=2MiB",
        "--max-flash=1KiB",
        "-v",
    ]
    finished = run(tmp_path, member("plain"), *options, targets=[target])
    (result,) = finished.report["results"]
    assert (result["variant"], result["status"]) == ("fixed", "ok")
    assert result["signature"]["kernels"] == []
    for port in ports(result):
        assert (port["dtype"], port["dim_order"]) == ("int8", [0, 2, 3, 1])
        assert f"scale {port['scale']:.9g}, zero point {port['zero_point']}" in " ".join(
            finished.out.split()
        )
    memory = result["memory"]
    assert memory["mode"] == "Shared_Sram"
    assert memory["sram_bytes"] == memory["scratch_bytes"]
    assert memory["dram_bytes"] == result["cost"]["planned_bytes"]
    assert "which Arm's runner keeps in DRAM" in " ".join(finished.out.split())
    (miss,) = finished.report["misses"]
    assert (finished.code, "--max-flash 1 KiB" in miss) == (1, True)
    needed = memory["sram_bytes"]
    assert lowerbench("show", tmp_path, f"--max-sram={needed}").code == 0
    assert lowerbench("show", tmp_path, f"--max-sram={needed - 1}").code == 1


@pytest.mark.targets("ethos-u85")
def test_a_cameras_frame_reaches_the_npu_as_it_is(tmp_path, target):
    options = ["--int8-io", "--no-stock", "--memory-mode=Dedicated_Sram_384KB"]
    result = run(tmp_path, member("camera"), *options, targets=[target]).result("camera", target)
    assert result["status"] == "ok", result["failure"]
    assert result["signature"]["kernels"] == []
    frame, _ = ports(result)
    assert (frame["dtype"], frame["scale"], frame["zero_point"]) == ("uint8", 1, 0)
    # In this mode the SRAM is only the NPU's cache, which is set aside whole.
    memory, cost = result["memory"], result["cost"]
    assert memory["sram_bytes"] == 384 * 1024 > cost["sram_bytes"]
    assert (
        memory["dram_bytes"] == memory["scratch_bytes"] + cost["planned_bytes"] + cost["pte_bytes"]
    )


@pytest.mark.targets("ethos-u55")
def test_too_much_scratch_is_a_warning_and_helpful_flags_are_named(tmp_path, target):
    finished = run(tmp_path, member("large_maps"), "--no-stock", "--samples=1", targets=[target])
    notes = " ".join(finished.result("large_maps", target)["notes"])
    assert finished.code == 0, finished.out
    for words in ("compiler script would refuse", "--int8-io", "--channels-last"):
        assert words in notes


def under_budget(folder, target, *options):
    options = "--int8-io", "--channels-last", "--no-stock", "--samples=1", *options
    finished = run(folder, member("wide_maps"), *options, targets=[target])
    result = finished.result("wide_maps", target)
    assert result["status"] == "ok", result["failure"]
    return finished, result, " ".join(result["notes"])


@pytest.mark.targets("ethos-u55")
def test_vela_is_told_the_budget_and_the_note_says_what_fitting_cost(tmp_path, target):
    finished, result, notes = under_budget(tmp_path, target, "--max-sram=160KiB")
    assert finished.code == 0, finished.out
    # The map in the middle alone is 288 KiB.
    assert result["memory"]["sram_bytes"] <= 160 * 1024
    assert b"--arena-cache-size=163840" in (tmp_path / result["pte"]).read_bytes()
    assert f"{result['latency']['cycles']:,} cycles for " in notes


@pytest.mark.sweep
@pytest.mark.targets("ethos-u55", "ethos-u85")
def test_if_nothing_fits_the_least_is_given_with_the_layers_at_the_peak(tmp_path, target):
    finished, result, notes = under_budget(tmp_path, target, "--max-sram=16KiB")
    assert finished.code == 1
    assert 16 * 1024 < result["memory"]["sram_bytes"] < 160 * 1024
    assert f"The least is {binary_size(result['memory']['sram_bytes'])}" in notes
    assert re.search(r"peaks at \([02]\) Conv2D", notes)
    assert ("The .pte is" in notes) == (result["memory"]["mode"] == "Sram_Only")


@pytest.mark.sweep
@pytest.mark.targets("ethos-u65")
def test_a_dedicated_cache_shrinks_to_the_budget(tmp_path, target):
    finished, result, _ = under_budget(tmp_path, target, "--max-sram=128KiB")
    assert (finished.code, result["memory"]["sram_bytes"]) == (0, 128 * 1024)


@pytest.mark.targets("xnnpack-int8")
def test_scores_that_share_an_int8_output_with_boxes_are_lost_and_the_line_is_named(
    tmp_path, target
):
    finished = run(tmp_path, member("detections"), "--int8-io", "--no-stock", targets=[target])
    result = finished.result("detections", target)
    assert result["failure"]["origin"] == "quantization"
    (note,) = (note for note in result["notes"] if "Return the two apart" in note)
    assert "aten.cat" in note
    assert note.startswith("bench_models.py:")


@pytest.mark.targets("xnnpack-int8")
def test_an_app_that_follows_the_signature_gets_the_models_outputs(tmp_path, target):
    script = tmp_path / "model.py"
    script.write_text(
        "import torch\nModelUnderTest = torch.nn.Hardtanh(0, 1.5)\n"
        "ModelInputs = torch.linspace(-1, 2, 48)"
    )
    result = run(tmp_path, script, "--int8-io", "--no-stock", targets=[target]).result(
        "model.py", target
    )
    given, taken = ports(result)
    x = torch.linspace(-1, 2, 48)
    quantized = (x / given["scale"] + given["zero_point"]).round().clamp(-128, 127).to(torch.int8)
    program = Runtime.get().load_program(tmp_path / result["pte"])
    (y,) = program.load_method("forward").execute([quantized])
    assert (result["status"], y.dtype) == ("ok", torch.int8)
    assert torch.allclose(
        (y.float() - taken["zero_point"]) * taken["scale"], x.clamp(0, 1.5), atol=0.02
    )


@pytest.mark.targets("tosa-int")
def test_a_model_files_recipe_is_used_and_checked_against_the_float_model(tmp_path, target):
    (tmp_path / "model.py").write_text(RECIPE)
    finished = run(tmp_path, tmp_path / "model.py", "--no-stock", targets=[target])
    result = finished.result("model.py", target)
    assert result["status"] == "ok", result["failure"]
    assert result["accuracy"]["eager"]["sqnr_db"] > 30
    # The layer that the recipe leaves in floats cannot be in an integer delegate.
    assert ["1"] in [fallback["modules"] for fallback in result["delegation"]["fallbacks"]]
    log = (tmp_path / result["log"]).read_text()
    assert "partitioning for tosa-int with arm_flip" in log
    assert "a pass of my own" in log


class Gain(torch.nn.Module):
    def forward(self, x):
        return x * 2


def test_a_run_from_python_in_a_thread_leaves_the_model_alone():
    module, reports = torch.nn.Sequential(Gain(), torch.nn.Dropout()), []

    def call():
        inputs = (torch.rand(2, 3),)
        reports.append(
            package.run(module, inputs, targets=["portable"], max_flash=100, stock=False)
        )

    thread = threading.Thread(target=call)
    thread.start()
    thread.join()
    (report,) = reports
    (result,) = report.results
    assert (result.model, result.status, result.pte) == ("Sequential", "ok", None)
    file = Path(result.profile.operators[0].file)
    assert not file.is_absolute()
    assert Path(__file__).match(str(file))
    assert not report.ok
    assert "--max-flash" in report.misses[0]
    assert module.training


@pytest.mark.parametrize(
    ("module", "options", "words"),
    [
        (len, {}, "torch.nn.Module"),
        (Gain(), {"targets": ["xnpack"]}, "Did you mean xnnpack"),
        (Gain(), {"samples": 10**6}, "from 1 to 1000"),
        (Gain(), {"max_sram": "much"}, "not a size"),
    ],
)
def test_bad_input_from_python_raises(module, options, words):
    with pytest.raises(package.BadInputError, match=words):
        package.run(module, (torch.rand(2),), **options)


@pytest.mark.targets("ethos-u85")
def test_the_costliest_steps_have_their_lines(tmp_path, target):
    options = "--no-stock", "--int8-io", "--channels-last", "--samples=1"
    finished = run(tmp_path, member("ends"), *options, targets=[target])
    first, second, *_ = finished.result("ends", target)["profile"]["operators"]
    line = inspect.getsourcelines(bench_models.Ends.forward)[1]
    assert {first["line"], second["line"]} == {line + 1, line + 3}
    assert not re.search(r'"file": "/', (tmp_path / "report.json").read_text())
