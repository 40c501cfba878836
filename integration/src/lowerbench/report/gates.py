"""What fails a run, and what counts as better or worse between two results."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lowerbench.report.cells import all_cells
from lowerbench.report.format import Accuracy, Delegation, Difference, Part, Report, Result
from lowerbench.report.units import binary_size
from lowerbench.settings import Thresholds

# From worst to best. A program that gives wrong numbers is no better than one that fails.
_STANDING = {"unverified": 1, "ok": 2}
# Vela's estimates and the sizes are exact, but they move a little with any change to a model.
_NOTICEABLE = 0.05
# Twice the error is a real loss, unless what is left is only the rounding of fp32.
_LOST_DB, _EXACT_DB = 6, 90
# On fewer samples than this, top-1 agreement moves by chance.
_ENOUGH_SAMPLES, _LOST_AGREEMENT = 20, 0.1
# What the fixes may add to stock's figure without a note: a factor, and an amount on top.
_ALLOWED = (
    ("The .pte is", "pte_bytes", 1.1, 256 * 1024, binary_size),
    ("Planned memory is", "planned_bytes", 1.1, 16 * 1024, binary_size),
    ("Lowering took", "lowering_seconds", 2.0, 5, "{:.0f} s".format),
)
_WITHOUT_DELEGATES = "portable"


@dataclass(frozen=True)
class Change:
    text: str
    is_regression: bool = False


def misses(reports: Sequence[Report], thresholds: Thresholds) -> list[str]:
    """One line for each fixed variant that is not ok, and for each threshold that one misses."""
    return [
        f"{cell.model} on {cell.target}: {miss}"
        for cell in all_cells(reports)
        if cell.fixed
        for miss in _misses(cell.fixed, thresholds)
    ]


def as_flags(thresholds: Thresholds) -> list[str]:
    """Those that are set, as the command line has them."""
    words = []
    for name, value in vars(thresholds).items():
        if value is not None:
            text = binary_size(value) if name in ("max_sram", "max_flash") else f"{value:g}"
            words.append(f"--{name.replace('_', '-')} {text}")
    return words


def gap(report: Report) -> str:
    """Why the report cannot pass a gate, whatever its results say; or an empty string."""
    if not report.complete:
        return "the run is incomplete"
    cells = all_cells([report])
    return "" if cells and all(cell.fixed for cell in cells) else "it lacks fixed results"


def _misses(result: Result, limits: Thresholds) -> Iterator[str]:
    if not result.passes:
        yield result.status
    delegation, accuracy, memory = result.delegation, result.accuracy, result.memory
    if result.target != _WITHOUT_DELEGATES:
        share = delegation.operator_share if delegation else None
        if limits.min_coverage is not None and share is None and result.passes:
            yield "the report has no coverage for --min-coverage"
        elif limits.min_coverage and share is not None and share < limits.min_coverage - 1e-9:
            yield f"coverage is {share:.1%}, below --min-coverage {limits.min_coverage:.1%}"
        count = delegation.delegates if delegation else 0
        if limits.max_delegates is not None and count > limits.max_delegates:
            yield f"{count} delegates, above --max-delegates {limits.max_delegates}"
    if (least := limits.min_eager_sqnr) is not None and accuracy:
        worst: Difference | Part = accuracy.eager
        worst = min((worst, *accuracy.eager.parts), key=_sqnr)
        where = f" of {worst.name}" if isinstance(worst, Part) else ""
        if not accuracy.float_reference:
            yield "--min-eager-sqnr needs a float model, and this one came quantized"
        elif (sqnr := _sqnr(worst)) < least:
            yield f"the SQNR{where} is {sqnr:.1f} dB, below --min-eager-sqnr {least:g}"
    for name, needed, most in (
        ("SRAM", memory.sram_bytes if memory else None, limits.max_sram),
        ("flash", memory.flash_bytes if memory else result.cost.pte_bytes, limits.max_flash),
    ):
        flag = f"--max-{name.lower()}"
        if most is not None and needed is None and result.passes:
            yield f"the report has no total of {name} for {flag}. Run it again"
        elif most is not None and needed is not None and needed > most:
            over = f"{binary_size(needed - most)} above {flag} {binary_size(most)}"
            yield f"it needs {binary_size(needed)} of {name}, {over}"


def _sqnr(difference: Difference | Part) -> float:
    """The report has null both for no error and for no signal."""
    if difference.sqnr_db is not None:
        return difference.sqnr_db
    return math.inf if difference.max_error == 0 else -math.inf


def costs_beyond(stock: Result, fixed: Result) -> Iterator[str]:
    """A note for each cost in which `fixed` is clearly worse than a stock variant that works."""
    for opening, name, factor, amount, spell in _ALLOWED if stock.status == "ok" else ():
        was, now = getattr(stock.cost, name), getattr(fixed.cost, name)
        if was is not None and now is not None and now > factor * was + amount:
            yield f"{opening} {spell(now)}, for stock's {spell(was)}."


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
    if old.accuracy and new.accuracy and old.status == new.status == "ok":
        yield from _exactness(old.accuracy, new.accuracy)
    before, after = _costs(old), _costs(new)
    if binding and new.status in _STANDING:
        for name in sorted(_figures(old) - _figures(new)):
            yield Change(f"the figure for {name} has gone missing", is_regression=True)
    if old.latency and new.latency and old.latency.cpu != new.latency.cpu:
        before.pop("instructions")  # Counts on different cores cannot be compared.
    # A delegate that takes over work from the CPU is bound to cost more itself.
    took_over = bool(
        old.delegation
        and new.delegation
        and new.delegation.cpu_operators < old.delegation.cpu_operators
    )
    for name, was in before.items():
        if was and (now := after[name]) and abs(now - was) > _NOTICEABLE * was:
            why = ", with work that was the CPU's" if took_over and now > was else ""
            yield Change(f"{name} {was:,} -> {now:,}{why}", now > was and binding and not took_over)


def _costs(result: Result) -> dict[str, int | None]:
    cost, latency = result.cost, result.latency
    return {
        "Vela's cycles": latency.cycles if latency else None,
        "instructions": latency.instructions if latency else None,
        "SRAM bytes": cost.sram_bytes,
        "flash bytes": cost.flash_bytes,
        "planned bytes": cost.planned_bytes,
        "MIL bytes written": cost.mil_bytes_written,
        ".pte bytes": cost.pte_bytes,
    }


def _figures(result: Result) -> set[str]:
    """The names of those that the result has, of all that `between` compares."""
    eager = result.accuracy.eager if result.accuracy else Difference()
    others = {
        "coverage": result.delegation,
        "the error": eager.max_error,
        "top-1": eager.top1_agreement,
    }
    return {name for name, figure in (_costs(result) | others).items() if figure is not None}


def _exactness(old: Accuracy, new: Accuracy) -> Iterator[Change]:
    has_floats = old.float_reference and new.float_reference
    before, after = (side.eager if has_floats else side.quantized for side in (old, new))
    if before is None or after is None:
        return
    was, now = (min(_sqnr(side), _EXACT_DB) for side in (before, after))
    if abs(now - was) > _LOST_DB:
        yield Change(f"SQNR {_sqnr(before):.1f} dB -> {_sqnr(after):.1f} dB", now < was)
    agreed, agrees = before.top1_agreement, after.top1_agreement
    if agreed is not None and agrees is not None and abs(agrees - agreed) > _LOST_AGREEMENT:
        is_loss = agrees < agreed and min(old.samples, new.samples) >= _ENOUGH_SAMPLES
        yield Change(f"top-1 agreement {agreed:.0%} -> {agrees:.0%}", is_loss)


def _placement(old: Delegation, new: Delegation) -> Iterator[tuple[str, bool]]:
    if new.cpu_operators != old.cpu_operators:
        text = f"CPU operators {old.cpu_operators} -> {new.cpu_operators}"
        was, now = old.operator_share, new.operator_share
        if was is None or now is None:
            yield text, new.cpu_operators > old.cpu_operators
        else:
            # The share alone would also fall when a rule removes delegated operators.
            is_worse = new.cpu_operators > old.cpu_operators and now < was
            yield f"{text} (coverage {was:.1%} -> {now:.1%})", is_worse
    was, now = old.mac_share, new.mac_share
    if was is not None and now is not None and abs(now - was) >= 0.001:
        yield f"MAC coverage {was:.1%} -> {now:.1%}", now < was
    if new.delegates != old.delegates:
        yield f"delegates {old.delegates} -> {new.delegates}", new.delegates > old.delegates > 0
