"""What fails a run, and what counts as better or worse between two results."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lowerbench.report.cells import all_cells
from lowerbench.report.format import Delegation, Report, Result

# From worst to best. A program that gives wrong numbers is no better than one that fails.
_STANDING = {"unverified": 1, "ok": 2}
# Vela's estimates and the sizes are exact, but they move a little with any change to a model.
_NOTICEABLE = 0.05
_WITHOUT_DELEGATES = "portable"


@dataclass(frozen=True)
class Change:
    text: str
    is_regression: bool = False


def misses(
    reports: Sequence[Report], min_coverage: float | None = None, max_delegates: int | None = None
) -> list[str]:
    """One line for each fixed variant that is not ok, and for each threshold that one misses."""
    found = []
    for cell in all_cells(reports):
        where = f"{cell.model} on {cell.target}"
        if cell.fixed is None:
            continue
        if cell.fixed.status != "ok":
            found.append(f"{where}: {cell.fixed.status}")
        delegation = cell.fixed.delegation
        if delegation is None or cell.target == _WITHOUT_DELEGATES:
            continue
        if min_coverage is not None and delegation.operator_share < min_coverage - 1e-9:
            found.append(
                f"{where}: coverage is {delegation.operator_share:.1%}, "
                f"below --min-coverage {min_coverage:.1%}"
            )
        if max_delegates is not None and delegation.delegates > max_delegates:
            found.append(
                f"{where}: {delegation.delegates} delegates, above --max-delegates {max_delegates}"
            )
    return found


def changes(old: Report, new: Report) -> list[Change]:
    """How the fixed variants differ. Stock's are information, so they are not compared."""
    before, after = (
        {(cell.model, cell.target): cell.fixed for cell in all_cells([report]) if cell.fixed}
        for report in (old, new)
    )
    found = []
    for key in dict.fromkeys((*before, *after)):
        if key not in after:
            differences = [Change("missing from the new report", is_regression=True)]
        elif key not in before:
            differences = [Change(f"new, and {after[key].status}")]
        else:
            differences = list(between(before[key], after[key]))
        found += [Change(f"{key[0]} on {key[1]}: {d.text}", d.is_regression) for d in differences]
    return found


def between(old: Result, new: Result) -> Iterator[Change]:
    """Measured times depend on the machine and its load, so they are never a regression."""
    gain = _STANDING.get(new.status, 0) - _STANDING.get(old.status, 0)
    if new.status != old.status:
        yield Change(f"{old.status} -> {new.status}", is_regression=gain < 0)
    # The figures of a program that does not work are no standard to keep.
    binding = old.status in _STANDING
    if old.delegation and new.delegation:
        for text, worse in _placement(old.delegation, new.delegation):
            yield Change(text, worse and binding)
    figures = (
        ("Vela's cycles", old.latency and old.latency.cycles, new.latency and new.latency.cycles),
        ("SRAM bytes", old.cost.sram_bytes, new.cost.sram_bytes),
        ("flash bytes", old.cost.flash_bytes, new.cost.flash_bytes),
        ("planned bytes", old.cost.planned_bytes, new.cost.planned_bytes),
        ("MIL bytes written", old.cost.mil_bytes_written, new.cost.mil_bytes_written),
        (".pte bytes", old.cost.pte_bytes, new.cost.pte_bytes),
    )
    # A delegate that takes over work from the CPU is bound to cost more itself.
    took_over = bool(
        old.delegation
        and new.delegation
        and new.delegation.cpu_operators < old.delegation.cpu_operators
    )
    for name, was, now in figures:
        if was and now and abs(now - was) > _NOTICEABLE * was:
            yield Change(f"{name} {was:,} -> {now:,}", now > was and binding and not took_over)


def _placement(old: Delegation, new: Delegation) -> Iterator[tuple[str, bool]]:
    if new.cpu_operators != old.cpu_operators:
        # The share alone would also fall when a rule removes delegated operators.
        yield (
            f"CPU operators {old.cpu_operators} -> {new.cpu_operators} "
            f"(coverage {old.operator_share:.1%} -> {new.operator_share:.1%})",
            new.cpu_operators > old.cpu_operators and new.operator_share < old.operator_share,
        )
    was, now = old.mac_share, new.mac_share
    if was is not None and now is not None and abs(now - was) >= 0.001:
        yield f"MAC coverage {was:.1%} -> {now:.1%}", now < was
    if new.delegates != old.delegates:
        yield f"delegates {old.delegates} -> {new.delegates}", new.delegates > old.delegates > 0
