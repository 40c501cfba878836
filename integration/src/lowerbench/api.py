"""`lowerbench.run`: the command's run, from Python."""

import logging
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from lowerbench.errors import BadInputError
from lowerbench.models.sources import Source
from lowerbench.report.format import Report
from lowerbench.runs.jobs import make_jobs
from lowerbench.runs.session import Session
from lowerbench.settings import Settings

_log = logging.getLogger("lowerbench")


def run(
    module: Any,
    inputs: Any = None,
    targets: Sequence[str] = (),
    *,
    dynamic_shapes: Any = None,
    quantizer: Callable[[str, Any], Any] | None = None,
    partitioner: Callable[[str, Any], Any] | None = None,
    passes: Callable[[str], Sequence[Any] | None] | None = None,
    output: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Report:
    """Lower `module` for each target, check the programs, and return the report.

    `module` is a `torch.nn.Module`, an `ExportedProgram`, or a MODEL argument of the command.
    `inputs` is a tuple, a tensor, or a dict of keyword arguments. `quantizer`, `partitioner` and
    `passes` are a recipe, as in a model file. The programs, logs and reports are kept only if
    there is an `output` folder. `options` are the flags: `--no-stock` is `stock=False`, and so on.

    The work is done in other processes, on a copy of the model, and none is forked from the
    caller's. Progress goes to the logger `lowerbench`. Raises `BadInputError` for bad input.
    """
    from lowerbench.runs.recorder import record

    if unknown := options.keys() - Settings.options():
        raise TypeError(f"run() got an unexpected keyword argument {min(unknown)!r}")
    settings = Settings.named(options)
    targets = [targets] if isinstance(targets, str) else targets
    with tempfile.TemporaryDirectory(prefix="lowerbench-") as scratch:
        model: str | Source
        if isinstance(module, str | os.PathLike):
            model = os.fspath(module)
            if any(x is not None for x in (inputs, dynamic_shapes, quantizer, partitioner, passes)):
                raise BadInputError(f"{model} brings its own inputs, shapes and recipe.")
        else:
            from lowerbench.models import pickled
            from lowerbench.models.model import Recipe

            path = Path(scratch, "model")
            pickled.save(
                path, module, inputs, dynamic_shapes, Recipe(quantizer, partitioner, passes)
            )
            model = Source("pickled", path, type(module).__name__)
        jobs, skipped = make_jobs([model], targets, settings)
        for line in skipped:
            _log.warning(line)
        session = Session(_log.info, may_fork=False)
        report = record(session, jobs, settings, Path(output or f"{scratch}/out"), ())
    if session.interrupted:
        raise KeyboardInterrupt
    if session.rejections:
        raise BadInputError(session.rejections[0])
    if session.stopped:
        report = replace(report, misses=(*report.misses, f"the run stopped: {session.stopped}"))
    if output is None:
        results = tuple(replace(result, pte=None, log=None) for result in report.results)
        report = replace(report, results=results)
    return report
