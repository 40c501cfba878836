"""`lowerbench reduce`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from lowerbench import targets
from lowerbench.cli import arguments
from lowerbench.cli.option_types import positive
from lowerbench.cli.status import exit_status
from lowerbench.errors import BadInputError, printable
from lowerbench.models import sources
from lowerbench.reduction import launch
from lowerbench.reduction.outcome import Outcome, Request
from lowerbench.runs.session import Session, stopping_once
from lowerbench.settings import Settings

HELP = "find the operator behind a failure, and write the smallest case that shows it"
_EPILOG = """\
MODEL is one model, in any form that `lowerbench run` takes. Loading a file runs its code.
Exit status: 0 if the fault was found or there is none, 1 if the search could not finish,
2 for bad input.
"""
_MOST_NEIGHBOURS = 8


def add_arguments(reduce: ArgumentParser) -> None:
    reduce.epilog = _EPILOG
    add = reduce.add_argument
    add("model", metavar="MODEL")
    add("-t", "--target", action="append", required=True, metavar="T", help="one target")
    text = "stock ExecuTorch, or with lowerkit's fixes (default: fixed)"
    add("--variant", type=str.lower, choices=("stock", "fixed"), default="fixed", help=text)
    arguments.add_output(reduce, "lowerbench-case", "case.py and the logs")
    text = "stop after this long, and keep the smallest case so far"
    add("--timeout", type=positive, metavar="SECONDS", help=text)
    text = f"a lowering that takes longer counts as a hang (default: {Settings.timeout:g})"
    add("--lowering-timeout", type=positive, metavar="SECONDS", help=text)
    arguments.add_model_options(reduce)
    arguments.add_target_options(reduce)


def execute(options: Namespace) -> int:
    settings = Settings.named(vars(options) | {"timeout": options.lowering_timeout})
    if len(chosen := targets.select(options.target, settings)) != 1:
        raise BadInputError(f"reduce takes one target, and was given {len(chosen)}.")
    request = Request(sources.parse(options.model), chosen[0], options.variant, settings)
    with stopping_once():
        outcome = launch.run(session := Session(), request, options.output, options.timeout)
    if outcome:
        _show(request, outcome, options.output)
    return exit_status(session, bool(outcome and outcome.is_answer))


def _show(request: Request, outcome: Outcome, folder: Path) -> None:
    lines = [f"{request.source} on {request.target.name}, {request.variant}: {outcome.verdict}", ""]
    if outcome.culprit:
        lines.append(f"at fault  {outcome.culprit}")
        lines += [f"needs     {place}" for place in outcome.neighbours[-_MOST_NEIGHBOURS:]]
        if (more := len(outcome.neighbours) - _MOST_NEIGHBOURS) > 0:
            lines.append(f"needs     {more} more before those")
        lines.append("")
    lines.append(outcome.summary)
    if outcome.case:
        lines.append(f"Case: {folder / 'case.py'}")
    print(*map(printable, lines), sep="\n")
