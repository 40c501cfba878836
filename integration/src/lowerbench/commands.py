"""What each command does. Each returns its exit status.

The renderers are imported when the arguments have been checked, so that a mistake is told at once.
"""

import sys
from argparse import Namespace
from collections.abc import Sequence
from importlib import metadata

from lowerbench import plan, sources, targets
from lowerbench.cli import INTERRUPTED
from lowerbench.errors import BadInputError, printable
from lowerbench.folder import refuse_foreign_report, write_atomically
from lowerbench.install import install_command
from lowerbench.settings import Settings, Tolerance

OK, FAILED, BAD_INPUT = 0, 1, 2


def dispatch(options: Namespace, arguments: Sequence[str]) -> int:
    try:
        match options.command:
            case "run":
                return _run(options, arguments)
            case "show":
                return _show(options)
            case "compare":
                return _compare(options)
            case "targets":
                return _targets()
            case "schema":
                return _schema()
    except BadInputError as error:
        _complain(f"error: {error}")
        return BAD_INPUT
    print(f"lowerbench {metadata.version('lowerbench')}")
    return OK


def _run(options: Namespace, arguments: Sequence[str]) -> int:
    jobs, missing = plan.make_jobs(options.models, options.target, options.channels_last)
    settings = _settings(options)
    for entry in missing:
        _complain(f"skipping a default target: {entry.how_to_install}")

    from lowerbench import runner
    from lowerbench.report import terminal, verdicts

    outcome = runner.run(jobs, settings, options.output, arguments)
    misses = verdicts.misses([outcome.report], options.min_coverage, options.max_delegates)
    if outcome.report.results:
        terminal.show([outcome.report], misses, folder=options.output, verbose=options.verbose)
    for rejection in dict.fromkeys(outcome.rejections):
        _complain(f"error: {rejection}")
    if outcome.stopped:
        _complain(f"stopped after {len(outcome.report.results)} results: {outcome.stopped}")
    if outcome.interrupted:
        return INTERRUPTED
    if outcome.rejections:
        return BAD_INPUT
    return FAILED if misses or outcome.stopped else OK


def _settings(options: Namespace) -> Settings:
    return Settings(
        input_shapes=tuple(options.input_shape),
        images=sources.find_images(options.images) if options.images else (),
        mean=options.mean,
        std=options.std,
        pretrained=not options.no_pretrained,
        samples=options.samples,
        tolerance=Tolerance(options.atol, options.rtol, options.min_sqnr),
        system_config=options.system_config,
        memory_mode=options.memory_mode,
        vela_config=options.vela_config and options.vela_config.absolute(),
        coreml_precision=options.coreml_precision,
        ios=options.ios,
        jobs=options.jobs,
        timeout=options.timeout,
        threads=options.threads,
        latency=not options.no_latency,
    )


def _show(options: Namespace) -> int:
    from lowerbench.report import markdown, page, storage, terminal, verdicts

    reports = [storage.load(path) for path in options.reports]
    misses = verdicts.misses(reports, options.min_coverage, options.max_delegates)
    is_page = options.output and options.output.suffix.lower() in (".html", ".htm")
    form = options.format or ("html" if is_page else "markdown" if options.output else "terminal")
    if form == "terminal":
        if options.output:
            raise BadInputError("-o writes markdown, html or matrix. Redirect the terminal's.")
        terminal.show(reports, misses, verbose=options.verbose)
    else:
        render = {"html": page.render, "markdown": markdown.render, "matrix": markdown.matrix}[form]
        content = render(reports).encode()
        if options.output:
            refuse_foreign_report(options.output)
            try:
                write_atomically(options.output, content)
            except OSError as error:
                raise BadInputError(f"cannot write {options.output}: {error.strerror}.") from None
        else:
            sys.stdout.buffer.write(content)
    # Rendering a failed run is no failure, unless a threshold makes this the gate.
    is_gate = options.min_coverage is not None or options.max_delegates is not None
    if is_gate and form != "terminal":
        for miss in misses:
            _complain(miss)
    return FAILED if is_gate and misses else OK


def _compare(options: Namespace) -> int:
    from lowerbench.report import storage, terminal, verdicts

    changes = verdicts.changes(storage.load(options.old), storage.load(options.new))
    terminal.show_changes(changes)
    return FAILED if any(change.is_regression for change in changes) else OK


def _targets() -> int:
    for entry in targets.CATALOGUE:
        state = "installed" if entry.installed else f"needs {entry.add_on}"
        print(f"{entry.name:<14}{state:<21}{entry.summary}")
    for add_on in dict.fromkeys(entry.add_on for entry in targets.CATALOGUE if not entry.installed):
        print(f"\nInstall {add_on} with:\n  {install_command(add_on)}")
    return OK


def _schema() -> int:
    from lowerbench.report import storage

    print(storage.schema())
    return OK


def _complain(message: str) -> None:
    print(f"lowerbench: {printable(message)}", file=sys.stderr)
