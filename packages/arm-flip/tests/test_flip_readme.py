"""The README's example prints what the README says, and the script in examples/ runs."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

README = (Path(__file__).parents[1] / "README.md").read_text()


def block(language):
    return re.search(rf"```{language}\n(.*?)```", README, re.DOTALL)[1]


def test_the_example_lowers_to_one_delegate(tmp_path):
    script = tmp_path / "example.py"
    script.write_text(block("python"))
    example = runpy.run_path(str(script))

    findings = example["quantizer"].findings + example["partitioner"].findings
    assert [finding.reason for finding in findings[:3]] == block("text").splitlines()
    assert {finding.file for finding in findings} == {str(script)}
    (plan,) = example["edge"].to_executorch().executorch_program.execution_plan
    assert len(plan.delegates) == 1
    assert {operator.name.split("::")[0] for operator in plan.operators} == {"quantized_decomposed"}
    assert b"arm_flip" not in example["pte"]


@pytest.fixture
def script():
    path = Path(__file__).parents[3] / "examples" / "ethos_u.py"
    if not path.exists():
        pytest.skip("the examples are not part of the source distribution")
    return str(path)


def test_the_script_checks_and_writes_a_small_model(script, tmp_path, capsys):
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(3, 4, 3, 3), nn.ChannelShuffle(2), nn.MaxPool2d(8), nn.Flatten()
    )
    example, output = runpy.run_path(script), tmp_path / "model.pte"
    frame = [torch.randint(256, n, dtype=torch.uint8) for n in ((1, 36, 56), (1, 18, 28, 2))]
    example["main"](example["Classifier"](network), tuple(frame), output)
    assert "is one delegate" in capsys.readouterr().out
    assert b"EthosUBackend" in output.read_bytes()


@pytest.mark.sweep
def test_the_script_runs_as_it_stands(script, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", [script, str(tmp_path / "model.pte")])
    runpy.run_path(script, run_name="__main__")
    assert b"EthosUBackend" in (tmp_path / "model.pte").read_bytes()
