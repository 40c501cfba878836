"""The report as one HTML page, with no script and nothing to fetch."""

from collections.abc import Sequence
from pathlib import PurePath

import jinja2

from lowerbench.errors import printable
from lowerbench.report import units, wording
from lowerbench.report.cells import all_cells, arrange, target_names
from lowerbench.report.format import Report


def render(reports: Sequence[Report]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lowerbench.report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.globals.update(units=units, wording=wording)
    environment.filters["basename"] = lambda file: PurePath(file).name
    cells = all_cells(reports)
    failing = [cell for cell in cells if cell.fixed and not cell.fixed.passes]
    # The table of failures says more than these lines do.
    told = {f"{cell.model} on {cell.target}: {cell.fixed.status}" for cell in failing if cell.fixed}
    return environment.get_template("page.html.jinja").render(
        reports=reports,
        models=arrange(reports),
        targets=target_names(reports),
        anchors={(cell.model, cell.target): f"cell-{n}" for n, cell in enumerate(cells)},
        failing=failing,
        misses=[miss for report in reports for miss in report.misses if miss not in told],
    )
