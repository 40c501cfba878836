"""Call the `lowerbench` command from a test."""

import contextlib
import importlib
import io
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from lowerbench import cli
from lowerbench.settings import Settings
from lowerbench.targets import BY_NAME

HERE = Path(__file__).parent
SCRIPT = HERE / "bench_models.py"
SAMPLE = HERE / "reports" / "version-1.json"
PACKAGE = Path(cli.__file__).parent.parent
COMMAND = [sys.executable, "-m", "lowerbench"]


@dataclass
class Finished:
    code: int
    out: str
    err: str
    folder: Path | None = None

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    def result(self, model, target="portable", variant="fixed"):
        (found,) = (
            result
            for result in self.report["results"]
            if result["model"].endswith((model, f"[{model}]"))
            and (result["target"], result["variant"]) == (target, variant)
        )
        return found

    def stock_fails(self, model, target):
        """Whether ExecuTorch fails on the model. A fault of the bench itself raises."""
        stock = self.result(model, target, "stock")
        if stock["status"] in ("ok", "mismatch"):
            return stock["status"] == "mismatch"
        assert stock["failure"]["stage"] in ("quantize", "lower", "load", "run"), stock["failure"]
        innermost = (self.folder / stock["log"]).read_text().partition("Traceback")[2]
        files = re.findall(r'File "(.+)", line', innermost.partition("Traceback")[0])
        assert not files or not Path(files[-1]).is_relative_to(PACKAGE), stock["failure"]
        return True

    def error(self):
        """The one message of a command that was given bad input."""
        assert self.code == 2, self.out + self.err
        assert "Traceback" not in self.err
        (message,) = (line for line in self.err.splitlines() if "lowerbench: error" in line)
        return message


def lowerbench(*arguments):
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            code = cli.main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
    return Finished(code, out.buffer.getvalue().decode(), err.getvalue())


def run(folder, *arguments, targets=("portable",), latency=False):
    """`lowerbench run`, forked from this process so that the tests pay for torch's import once."""
    importlib.import_module("lowerbench.runs.scheduler")
    if any(name.lower().startswith("xnnpack") for name in targets):
        BY_NAME["xnnpack"].open(Settings()).warm_up()
    options = [f"--target={name}" for name in targets] + ([] if latency else ["--no-latency"])
    finished = lowerbench("run", *arguments, *options, "-o", folder)
    finished.folder = folder
    return finished


def assert_findings_hold(result):
    """No rewrite was dropped, and what a finding leaves on the CPU is there."""
    places = {(one["file"], one["line"]) for one in result["delegation"]["fallbacks"]}
    for finding in result["findings"]:
        assert "was dropped" not in finding["reason"], finding
        if re.match("(it )?(stays|runs).* on the CPU", finding["reason"]):
            assert (finding["file"], finding["line"]) in places, finding


def member(name, suite="MODELS"):
    return f"{SCRIPT}:{suite}[{name}]"
