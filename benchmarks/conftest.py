"""Collects each benchmark's headline ratios and counts, and prints them after the timings."""

import pytest

FIGURES = pytest.StashKey[list]()


@pytest.fixture
def figure(request):
    """Report one figure. `kind` says how it was obtained: measured, or estimated and by what."""

    def report(name, value, *, kind, target=""):
        request.config.stash.setdefault(FIGURES, []).append((name, value, kind, target))

    return report


def pytest_terminal_summary(terminalreporter, config):
    figures = config.stash.get(FIGURES, [])
    if not figures:
        return
    terminalreporter.section("figures")
    width = max(len(name) for name, *_ in figures)
    for name, value, kind, target in figures:
        number = f"{value:,}" if isinstance(value, int) else f"{value:,.3f}"
        goal = f"; target {target}" if target else ""
        terminalreporter.line(f"{name:<{width}}  {number:>12}  {kind}{goal}")
