"""The report as one HTML page, with no script and nothing to fetch."""

from collections.abc import Sequence
from importlib import resources

import jinja2

from lowerbench.errors import printable
from lowerbench.report import wording
from lowerbench.report.cells import arrange, target_names
from lowerbench.report.format import Report


def render(reports: Sequence[Report]) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    source = (resources.files(__package__) / "page.html.jinja").read_text(encoding="utf-8")
    return environment.from_string(source).render(
        reports=reports, models=arrange(reports), targets=target_names(reports), wording=wording
    )
