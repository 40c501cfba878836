"""The examples in the docs run as they stand."""

import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("README.md", "copied to contiguous inside XnnpackBackend"),
        ("../../docs/architecture.md", "rewritten as multiplications"),
    ],
)
def test_an_example_runs_and_prints_its_findings(page, printed, capsys):
    if not (PACKAGE / page).exists():
        pytest.skip("the manual is not part of the source distribution")
    text = (PACKAGE / page).read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    exec(example, {})
    assert printed in capsys.readouterr().out
