"""The report as Markdown, for a pull request."""

import re
from collections.abc import Iterable, Sequence

from lowerbench.errors import printable
from lowerbench.report import units, wording
from lowerbench.report.cells import Cell, arrange, target_names
from lowerbench.report.format import Report, Result

_SIGNATURE = "<!-- lowerbench -->"
_LIST_LIMIT = 10


def render(reports: Sequence[Report]) -> str:
    models = arrange(reports)
    lines = [_SIGNATURE, "## lowerbench", "", f"**{wording.summary(reports)}**", ""]
    lines += [f"FAILED {_code(miss)}\n" for report in reports for miss in report.misses]
    lines += _table(
        ("model", *wording.HEADINGS),
        (
            (_code(model, in_table=True), *_row(result))
            for model, cells in models.items()
            for cell in cells
            for result in cell.shown
        ),
    )
    lines += ["", wording.LEGEND, "", "<details><summary>Details</summary>", ""]
    for cell in (cell for cells in models.values() for cell in cells):
        lines += [f"{_code(cell.model)} on {_plain(cell.target)}", ""]
        details = [
            *wording.details(cell, limit=_LIST_LIMIT),
            *(("reduce", result.reduce_command) for result in cell.shown if result.reduce_command),
        ]
        lines += [*(f"- {label}: {_code(text)}" for label, text in details), ""]
    lines += [*(f"{_code(line)}\n" for line in wording.provenance(reports)), "</details>", ""]
    return "\n".join(lines)


def matrix(reports: Sequence[Report]) -> str:
    """A row for each model and a column for each target: status, coverage and delegate calls."""
    targets = target_names(reports)
    rows = []
    for model, cells in arrange(reports).items():
        entries = {cell.target: _stock_to_fixed(cell) for cell in cells}
        rows.append((_code(model, in_table=True), *(entries.get(name, "") for name in targets)))
    table = _table(("model", *map(_plain, targets)), rows)
    return "\n".join([_SIGNATURE, *table, "", wording.summary(reports), ""])


def _row(result: Result) -> list[str]:
    target, variant, status, *rest = map(_plain, wording.row(result))
    variant = "both" if result.same_as_stock else variant
    remarks = [*wording.error_in_words(result), *wording.caveats(result)]
    return [target, variant, "<br>".join([status, *remarks]), *rest]


def _stock_to_fixed(cell: Cell) -> str:
    stock, fixed = _brief(cell.stock), _brief(cell.fixed)
    is_same = stock == fixed or cell.stock is None
    return fixed if is_same else f"{stock} \N{RIGHTWARDS ARROW} **{fixed}**"


def _brief(result: Result | None) -> str:
    if result is None:
        return "not run"
    if not (delegation := result.delegation) or not (delegation.delegates or delegation.fallbacks):
        return result.status
    return f"{result.status} {units.percent(delegation.operator_share)}/{delegation.delegates}"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows)]


def _code(text: str, in_table: bool = False) -> str:
    """A code span: the one place where GitHub makes nothing of links, mentions or HTML."""
    text = printable(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if len(fence) > 1 else ""
    span = f"{fence}{padding}{text}{padding}{fence}"
    return span.replace("|", "\\|") if in_table else span


def _plain(text: str) -> str:
    """Our own words need no quoting, but a report may have been edited."""
    return text if re.fullmatch(r"[A-Za-z0-9][\w .%+-]*|-", text) else _code(text, in_table=True)
