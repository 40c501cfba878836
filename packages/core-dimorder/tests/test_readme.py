import re
from pathlib import Path


def test_the_readme_example_runs_and_reports_its_copies(capsys):
    readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    exec(example, {})
    assert "copied to contiguous inside XnnpackBackend" in capsys.readouterr().out
