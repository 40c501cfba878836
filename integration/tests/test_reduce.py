"""`lowerbench reduce`, end to end, on the real toolchains."""

import importlib
import inspect
import shlex
import signal
import subprocess

import pytest
import reduction_models
from bench_command import COMMAND, lowerbench, run

from lowerbench.reduction.outcome import FIRST_LINE

SCRIPT = reduction_models.__file__


def reduce(folder, model, *options, target="portable", suite="MODELS"):
    """Forked from this process, so that the tests pay for torch's import once."""
    importlib.import_module("lowerbench.reduction.reducer")
    return lowerbench("reduce", f"{SCRIPT}:{suite}[{model}]", "-t", target, "-o", folder, *options)


def line_of(function, words):
    lines, first = inspect.getsourcelines(function)
    (offset,) = (number for number, line in enumerate(lines[1:], 1) if words in line)
    return f"reduction_models.py:{first + offset}"


def at_fault(finished):
    assert finished.code == 0, finished.out + finished.err
    (line,) = (line for line in finished.out.splitlines() if line.startswith("at fault"))
    return line.split()[2:]


def operators_of(folder):
    lines = (folder / "case.py").read_text().splitlines()
    return [line.split("torch.ops.")[1].split(".")[1] for line in lines if "= torch.ops." in line]


@pytest.mark.targets("xnnpack")
def test_a_mismatch_is_cut_to_its_operator_and_the_neighbour_that_it_needs(tmp_path, target):
    finished = reduce(tmp_path, "softmax", "--variant=stock", target=target)
    assert "no fault" not in finished.out, "stock has caught up"
    line = line_of(reduction_models.SoftmaxOverWidth, "softmax")
    assert at_fault(finished) == [line, "middle", "aten.softmax.int"]
    assert operators_of(tmp_path) == ["conv2d", "softmax"]
    assert "fails in the same way" in finished.err
    again = run(tmp_path / "again", tmp_path / "case.py", targets=[target])
    assert again.result("case.py", target, "stock")["status"] == "mismatch"


def test_the_command_of_a_failing_row_says_that_export_differs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed = run(tmp_path / "out", f"{SCRIPT}:MODELS[export]", "--no-stock", "--samples=2")
    finished = lowerbench(*shlex.split(failed.result("export")["reduce_command"])[1:])
    assert "already differs from eager" in finished.out
    assert not list(tmp_path.rglob("case.py"))


@pytest.mark.sweep
@pytest.mark.targets("xnnpack-int8")
def test_a_result_that_quantization_loses_is_traced_to_its_layer(tmp_path, target):
    finished = reduce(tmp_path, "quantization", "--variant=stock", target=target)
    assert at_fault(finished)[:2] == [
        line_of(reduction_models.LostToQuantization, "cat"),
        "middle",
    ]
    assert "Quantization alone loses the result" in finished.out


def test_a_crash_is_cut_to_its_operator(tmp_path):
    finished = reduce(tmp_path, "crash")
    assert at_fault(finished)[-1] == "reduction_models.crash.default"
    assert "SIGABRT" in finished.out
    assert operators_of(tmp_path) == ["crash"]
    assert "runpy.run_path" in (tmp_path / "case.py").read_text()


@pytest.mark.sweep
def test_a_hang_is_cut_to_its_operator(tmp_path):
    finished = reduce(tmp_path, "hang", "--lowering-timeout=15")
    assert at_fault(finished)[-1] == "reduction_models.hang.default"
    assert "timed out after 15 s (see --lowering-timeout)" in finished.out


@pytest.mark.sweep
def test_a_timeout_leaves_the_case_so_far(tmp_path):
    finished = reduce(tmp_path, "hang", "--timeout=10")
    assert finished.code == 1
    assert "timed out after 10 s" in finished.err
    assert "hang" in operators_of(tmp_path)


@pytest.mark.sweep
def test_ctrl_c_leaves_the_smallest_case_so_far(tmp_path):
    model = f"{SCRIPT}:FORTY[TiedWeight]"
    command = [*COMMAND, "reduce", model, "-t", "xnnpack", "--variant=stock", "-o", tmp_path]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as job:
        assert any("fails in the same way" in line for line in job.stderr)
        job.send_signal(signal.SIGINT)
        out = job.stdout.read()
    assert job.returncode == 130
    assert f"so far has {len(operators_of(tmp_path))} of the 43 operators" in out
    assert len(operators_of(tmp_path)) < 43


def test_a_model_with_no_fault_says_so_and_leaves_no_stale_case(tmp_path):
    (tmp_path / "case.py").write_text(FIRST_LINE)
    finished = reduce(tmp_path, "right")
    assert (finished.code, "has no fault" in finished.out) == (0, True)
    assert not (tmp_path / "case.py").exists()


def test_bad_input_gets_one_message_and_loses_no_file(tmp_path):
    assert "one model" in reduce(tmp_path, "*").error()
    assert "one target" in reduce(tmp_path, "right", target="portable,xnnpack").error()
    case = tmp_path / "case.py"
    for text, words in (("mine", "did not write it"), (FIRST_LINE, "which is the model")):
        case.write_text(text)
        assert words in lowerbench("reduce", case, "-t", "portable", "-o", tmp_path).error()
        assert case.read_text() == text


STOCK_FAULTS = {
    "xnnpack": {
        "SoftmaxAfterAChain": ["conv2d", "sigmoid", "abs", "sqrt", "softmax"],
        "TiedWeight": ["conv2d", "conv_transpose2d"],
    },
    "coreml": {"CircularPad": ["pad"]},
    "ethos-u55": {"ReluBeforeCat": ["conv2d", "relu", "cat"]},
}


@pytest.mark.sweep
@pytest.mark.targets(*STOCK_FAULTS)
def test_stocks_faults_are_cut_out_of_forty_operators(tmp_path, target):
    for model, operators in STOCK_FAULTS[target].items():
        finished = reduce(tmp_path, model, "--variant=stock", target=target, suite="FORTY")
        assert at_fault(finished)[1] == "middle"
        assert operators_of(tmp_path) == operators
        assert finished.err.count("\n[") <= 25
