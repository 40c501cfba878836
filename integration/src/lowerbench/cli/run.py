"""`lowerbench run`."""

from argparse import ArgumentParser, Namespace

from lowerbench.cli import arguments
from lowerbench.cli.option_types import count
from lowerbench.cli.status import complain, exit_status
from lowerbench.runs.jobs import Check, Job, make_jobs
from lowerbench.runs.session import Session, stopping_once
from lowerbench.settings import MOST_JOBS, Settings

HELP = "lower models with stock ExecuTorch and with the fixes, and check both"
_MODELS = """\
MODEL is one of:
  (none)             the showcase: three whole models, with a gain on each backend
  FILE.py            defines ModelUnderTest, ModelInputs and optionally ModelKwargs and
                     ModelDynamicShapes
  FILE.py:NAME       a function that returns (module, inputs[, dynamic_shapes]), or a dict of them
  FILE.py:NAME[KEY]  the members of that dict that match KEY, which may have wildcards
  FILE.pt2           a saved ExportedProgram, with its example inputs
  torchvision:NAME, timm:NAME, hf:NAME, zoo, zoo:NAME, zoo-full, zoo-full:NAME

Loading a .py or .pt2 file runs code, so give only files that you trust.
Exit status: 0 if every fixed variant is ok, 1 if one is not or misses a threshold, 2 for bad input.
"""


def add_arguments(run: ArgumentParser) -> None:
    run.epilog = _MODELS
    add = run.add_argument
    add("models", nargs="*", metavar="MODEL", help="see below")
    text = "repeatable, or `all` (default: xnnpack, coreml and ethos-u55, if installed)"
    add("-t", "--target", action="append", default=[], metavar="T", help=text)
    add("--no-stock", dest="stock", action="store_false", help="lower the fixed variant only")
    add("-j", "--jobs", type=count, metavar="N", help=f"lowerings at once (at most {MOST_JOBS})")
    arguments.add_output(run, "lowerbench-out", "the programs, logs and reports")
    arguments.add_verdict_options(run)
    arguments.add_model_options(run)
    arguments.add_target_options(run)
    arguments.add_execution_options(run)


def execute(options: Namespace) -> int:
    settings = Settings.named(vars(options))
    jobs, skipped = make_jobs(options.models, options.target, settings)
    for line in skipped:
        complain(line)
    return record_and_show(options, jobs, settings)


def record_and_show(options: Namespace, request: list[Job] | Check, settings: Settings) -> int:
    from lowerbench.report import terminal
    from lowerbench.runs.recorder import record

    with stopping_once():
        report = record(session := Session(), request, settings, options.output, options.arguments)
    if report.results:
        terminal.show(
            [report], report.misses, settings.thresholds, options.output, verbose=options.verbose
        )
    return exit_status(session, report.ok)
