"""The report in a terminal, within 100 columns."""

import io
import os
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

from lowerbench.errors import printable
from lowerbench.report import units, wording
from lowerbench.report.cells import Cell, arrange
from lowerbench.report.format import Report, Result
from lowerbench.report.gates import Change, as_flags
from lowerbench.settings import Thresholds

WIDTH = 100
_COLOURS = {"ok": "green", "unverified": "yellow"}
_LEFT_ALIGNED = 3
_MARGIN = len("  changed  ")
_LIST_LIMIT = 4


def show(
    reports: Sequence[Report],
    misses: Sequence[str],
    thresholds: Thresholds,
    folder: Path | None = None,
    *,
    verbose: bool,
) -> None:
    """`folder` is where the files of a run that has just ended are."""
    console = _console()
    models = arrange(reports)
    _print_table(console, models, verbose)
    console.print(Text(textwrap.fill(wording.LEGEND, WIDTH), "dim"))
    for cells in models.values():
        for cell in cells:
            if verbose or cell.shown[-1].method:
                _print_details(
                    console, cell, wording.shared_notes(cells), folder or Path(), verbose
                )
    console.print()
    for miss in misses:
        console.print(Text(f"FAILED {printable(miss)}", "red"))
    if not misses and all(report.complete for report in reports) and (met := as_flags(thresholds)):
        console.print(Text(f"Met: {', '.join(met)}.", "green"))
    console.print(Text(wording.summary(reports), "bold"))
    if folder is not None:
        console.print(Text(printable(f"Reports: {folder / 'report'}.json, .md and .html")))
    if not verbose:
        console.print(Text(_next_step([c.shown[-1] for cs in models.values() for c in cs])))


def _next_step(results: Sequence[Result]) -> str:
    if any(result.method and (result.findings or not result.passes) for result in results):
        return "For lowerkit's fixes, run its exporter as: python -m core_dimorder SCRIPT"
    if any(result.method for result in results):
        return "--verbose and the HTML page shorten no list."
    return (
        "The .pte files are beside the reports. For the details, open the page or give --verbose."
    )


def show_changes(changes: Sequence[Change]) -> None:
    console = _console()
    for change in sorted(changes, key=lambda change: change.is_regression):
        label, style = ("REGRESSION", "red") if change.is_regression else ("changed", "")
        console.print(Text(f"{label:<11}{printable(change.text)}", style))
    count = sum(change.is_regression for change in changes)
    verdict = units.plural(count, "regression") if count else "No regression"
    console.print(Text(f"{verdict}.", "bold"))


def _console() -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Rich itself would still send the codes for bold and dim.
    plain = bool(os.environ.get("NO_COLOR"))
    return Console(width=WIDTH, height=25, color_system=None if plain else "auto", highlight=False)


def _print_table(console: Console, models: dict[str, list[Cell]], verbose: bool) -> None:
    """A model's name takes a line of its own, so that it can be of any length."""

    def row_of(result: Result) -> tuple[str, ...]:
        return tuple(map(printable, wording.row(result)))

    results = [result for cells in models.values() for cell in cells for result in cell.shown]
    everything = [wording.HEADINGS, *map(row_of, results)]
    widths = [max(map(len, column)) for column in zip(*everything, strict=True)]
    gap = "  " if sum(widths) + 2 * len(widths) <= WIDTH else " "

    def line(row: Sequence[str]) -> Text:
        entries = [
            Text(entry.ljust(width) if position < _LEFT_ALIGNED else entry.rjust(width))
            for position, (entry, width) in enumerate(zip(row, widths, strict=True))
        ]
        entries[2].stylize("" if row is wording.HEADINGS else _COLOURS.get(row[2], "red"))
        return Text("  ") + Text(gap).join(entries)

    console.print(line(wording.HEADINGS), style="bold")
    for model, cells in models.items():
        console.print(Text(printable(model), "bold"))
        shared = wording.shared_notes(cells)
        for cell in cells:
            if cell.is_one_program:
                start = f"  {printable(cell.target):<{widths[0]}}{gap}{'stock':<{widths[1]}}{gap}"
                console.print(Text(start) + Text("the same bytes as fixed", "dim"))
            for result in cell.shown:
                console.print(line(row_of(result)))
                is_short, is_last = not (verbose or result.method), result is cell.shown[-1]
                for remark in wording.remarks(result) if is_short else ():
                    # Stock's faults are only information.
                    width = 4 * WIDTH if is_last else WIDTH - 4
                    _print_note(console, textwrap.shorten(remark, width, placeholder=" ..."), 4, "")
                for remark in wording.error_in_words(result) if is_last else ():
                    _print_note(console, remark, 4, "dim")
                own = [n for n in result.notes if is_short and is_last and n not in shared]
                for caveat in (*wording.caveats(result), *own):
                    _print_note(console, caveat, 4, "yellow")
                if result.reduce_command:
                    # On one line however long, so that it can be copied.
                    command = Text(f"    {printable(result.reduce_command)}", "dim")
                    console.print(command, soft_wrap=True)
        for note in shared:
            _print_note(console, note, 2, "yellow")


def _print_note(console: Console, note: str, indent: int, style: str) -> None:
    lines = textwrap.fill(printable(note), WIDTH - indent, break_on_hyphens=False)
    console.print(Text(textwrap.indent(lines, " " * indent), style))


def _print_details(
    console: Console, cell: Cell, known: Sequence[str], folder: Path, verbose: bool
) -> None:
    console.print()
    console.print(Text(printable(f"{cell.model} on {cell.target}"), "bold"))
    previous = ""
    for label, text in wording.details(cell, known, folder, None if verbose else _LIST_LIMIT):
        heading = "" if label == previous else label
        for number, part in enumerate(_wrap(console, printable(text), is_list=label == "kernels")):
            margin = " " * (_MARGIN + 2) if number else f"  {heading}".ljust(_MARGIN)
            console.print(Text.assemble((margin, "dim"), part))
        previous = label


def _wrap(console: Console, text: str, is_list: bool) -> list[str]:
    """A list has no spaces, so that a build option takes it as it is. It breaks after a comma."""
    spaced = text.replace(",", ", ") if is_list else text
    lines = (line.plain.rstrip() for line in Text(spaced).wrap(console, WIDTH - _MARGIN - 2))
    return [line.replace(", ", ",") if is_list else line for line in lines]
