"""The README's example runs, and prints what the README says."""

import re
import runpy
from pathlib import Path

README = (Path(__file__).parents[1] / "README.md").read_text()


def block(language):
    return re.search(rf"```{language}\n(.*?)```", README, re.DOTALL)[1]


def test_the_example_lowers_to_one_delegate(tmp_path):
    script = tmp_path / "example.py"
    script.write_text(block("python"))
    example = runpy.run_path(str(script))

    findings = example["quantizer"].findings + example["partitioner"].findings
    assert [finding.reason for finding in findings] == block("text").splitlines()
    assert {finding.file for finding in findings} == {str(script)}
    (plan,) = example["edge"].to_executorch().executorch_program.execution_plan
    assert len(plan.delegates) == 1
    assert {operator.name.split("::")[0] for operator in plan.operators} == {"quantized_decomposed"}
    assert b"arm_flip" not in example["pte"]
