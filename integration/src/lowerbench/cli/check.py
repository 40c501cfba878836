"""`lowerbench check`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from lowerbench.cli import arguments
from lowerbench.cli.run import record_and_show
from lowerbench.errors import BadInputError
from lowerbench.models import sources
from lowerbench.runs.jobs import Check
from lowerbench.settings import Settings

HELP = "say what is in a .pte that anything made, and whether it is right"
_EPILOG = """\
MODEL is the model that the file was made from, in any form that `lowerbench run` takes.
Exit status: 1 if the program is wrong, will not load or misses a threshold, and 2 for bad input.
With a MODEL, only `ok` gives 0.
"""


def add_arguments(check: ArgumentParser) -> None:
    check.epilog = _EPILOG
    check.add_argument("file", type=Path, metavar="FILE.pte")
    check.add_argument("models", nargs="*", metavar="MODEL", help="to compare with eager")
    check.add_argument("--method", metavar="NAME", help="the one that MODEL is (default: forward)")
    check.add_argument("--vela-config", type=Path, metavar="INI", help="if Vela had your own")
    arguments.add_output(check, "lowerbench-out", "the logs and reports")
    arguments.add_verdict_options(check)
    arguments.add_model_options(check)
    arguments.add_execution_options(check)


def execute(options: Namespace) -> int:
    path, settings = sources.readable(options.file, ""), Settings.named(vars(options))
    if not sources.is_pte(path):
        raise BadInputError(f"{path} is no .pte: it lacks ExecuTorch's file identifier.")
    if len(options.models) > 1:
        raise BadInputError("check takes one file, and at most one MODEL.")
    if not options.models and settings.thresholds.min_eager_sqnr is not None:
        raise BadInputError("--min-eager-sqnr needs the MODEL to compare with.")
    source = sources.parse(options.models[0]) if options.models else None
    return record_and_show(options, Check(path, source, options.method), settings)
