"""The words that every rendering shares. All of it is plain text, to be escaped."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath

from lowerbench.report import gates
from lowerbench.report.cells import Cell, all_cells
from lowerbench.report.format import (
    Accuracy,
    Difference,
    Fallback,
    Finding,
    Latency,
    Memory,
    Part,
    Port,
    Report,
    Result,
    Timed,
)
from lowerbench.report.units import NONE, binary_size, milliseconds, percent, plural, size

HEADINGS = (
    *("target", "variant", "status", "error", "vs int8"),
    *("ops", "MACs", "dlg", "latency", ".pte"),
)
LEGEND = (
    "error: the largest, against eager, or the share of labels that differ. "
    "vs int8: the same, against the quantized module, which an integer program must match. "
    "ops, MACs: the share that is delegated. dlg: delegate calls. "
    "Vela est.: estimated. + CPU ops: the NPU's part alone, so the whole takes longer. "
    "instr.: instructions on an emulated CPU, not a time."
)
_LOW_AGREEMENT, _CLEAN_DB = 0.9, 50
# As shares of an output's range: an error that needs words beside `ok`, and a near-tie.
_VISIBLE, _NEAR_TIE = 0.01, 0.1


def row(result: Result) -> tuple[str, ...]:
    """One entry for each of `HEADINGS`."""
    accuracy, delegation = result.accuracy, result.delegation
    return (
        result.target,
        result.label,
        result.status,
        _error(accuracy.eager if accuracy and accuracy.float_reference else None),
        _error(accuracy.quantized if accuracy else None),
        percent(delegation.operator_share if delegation else None),
        percent(delegation.mac_share if delegation else None),
        str(delegation.delegates) if delegation else NONE,
        latency_of(result),
        size(result.cost.pte_bytes),
    )


def caveats(result: Result) -> list[str]:
    """What a reader of the row must know before trusting its `ok`."""
    if not (accuracy := result.accuracy):
        return []
    if not accuracy.float_reference:
        return ["The model came quantized, so there is no float reference to compare with."]
    agreement = accuracy.eager.top1_agreement
    if agreement is None or agreement >= _LOW_AGREEMENT:
        return []
    lines = [
        f"Top-1 agreement with eager is {agreement:.0%}, on {plural(accuracy.samples, 'input')}."
    ]
    if margin := accuracy.eager.top1_margin:
        verdict = "Each miss is a near-tie" if margin <= _NEAR_TIE else "A miss is no near-tie"
        lines.append(f"{verdict}: eager's class leads by up to {margin:.1%} of the scores' range.")
    return lines


def error_in_words(result: Result) -> list[str]:
    """Why the row is `ok`, if its error is large enough to make a reader wonder."""
    if result.status != "ok" or not (accuracy := result.accuracy):
        return []
    cause = (
        "and comes from quantizing"
        if accuracy.quantized or accuracy.precision == "int8"
        else "and is within the limits"
    )
    if (share := accuracy.eager.max_share or 0) >= _VISIBLE:
        return [f"The error is {share:.1%} of the output's range, {cause}."]
    if (share := accuracy.eager.label_share or 0) >= _VISIBLE:
        return [f"The error is {share:.1%} of the labels, {cause}."]
    return []


def remarks(result: Result) -> Iterator[str]:
    """What a short report says under the row: the cause of a failure, or the costliest fallback."""
    if result.failure:
        yield result.failure.cause
    elif result.variant == "fixed" and (lines := fallbacks(result)):
        yield f"On the CPU: {lines[0]}" + f"; and {len(lines) - 1} more" * (len(lines) > 1)
    parts = result.accuracy.eager.parts if result.accuracy else ()
    if result.status == "ok" and (
        noisy := [p for p in parts if (p.sqnr_db or math.inf) < _CLEAN_DB]
    ):
        worst = min(noisy, key=lambda part: part.sqnr_db or 0)
        yield f"The least exact part is {worst.name}: {_errors(worst)}."


def latency(time: Latency | None) -> str:
    if time is None:
        return NONE
    if time.instructions is not None:
        return f"{time.instructions / 1e6:.{3 if time.instructions < 1e7 else 1}f}M instr."
    return f"{milliseconds(time.ms)} {'Vela est.' if time.kind == 'estimated' else time.kind}"


def summary(reports: Sequence[Report]) -> str:
    cells = all_cells(reports)
    partial = "" if all(report.complete for report in reports) else " The run is incomplete."
    if cells and all(cell.fixed and cell.fixed.method for cell in cells):
        counts = Counter(cell.results[0].status for cell in cells)
        return f"Methods: {', '.join(f'{n} {status}' for status, n in counts.items())}.{partial}"
    fixed = sum(cell.fixed is not None and cell.fixed.status == "ok" for cell in cells)
    stock = sum(cell.stock is not None and cell.stock.status == "ok" for cell in cells)
    tried = sum(cell.stock is not None for cell in cells)
    beside = f" Stock: {stock} of {tried} ok." if tried else ""
    return f"Fixed: {fixed} of {len(cells)} ok.{beside}{partial}"


def provenance(reports: Sequence[Report]) -> list[str]:
    """One line for each different machine and set of versions."""
    lines = []
    for report in reports:
        machine = report.machine
        cores = plural(machine.cores, "core") if machine.cores else ""
        versions = [f"{name} {version}" for name, version in report.versions.items()]
        lines.append(", ".join(filter(None, (machine.processor, cores, machine.system, *versions))))
    return list(filter(None, dict.fromkeys(lines)))


def shared_notes(cells: Sequence[Cell]) -> list[str]:
    """The notes on a model as a whole: those that all its results have."""
    first, *others = (result.notes for cell in cells for result in cell.results)
    return [note for note in first if all(note in notes for notes in others)]


def details(
    cell: Cell, known: Sequence[str] = (), folder: Path = Path(), limit: int | None = None
) -> Iterator[tuple[str, str]]:
    """Labelled answers about a cell, but for the `known` notes. `limit` shortens each list."""
    for result in cell.shown:
        if result.failure:
            yield result.label, failure(result, folder)
    main = cell.fixed or cell.stock
    assert main is not None
    if changed := changes(cell):
        yield "changed", changed
    costly = [timed(one, main.profile.ms) for one in main.profile.operators] if main.profile else []
    for label, lines in (("rules", findings(main)), ("on CPU", fallbacks(main)), ("time", costly)):
        yield from ((label, line) for line in lines[:limit])
        if limit is not None and len(lines) > limit:
            yield label, f"and {len(lines) - limit} more (see --verbose, or the HTML page)"
    yield from figures(main)
    yield from (("note", note) for note in main.notes if note not in known)
    if main.pte:
        yield "program", str(folder / main.pte)


def changes(cell: Cell) -> str:
    """What the fixes changed against stock."""
    if not (cell.stock and cell.fixed):
        return ""
    if cell.is_one_program:
        return "nothing: both variants give the same bytes"
    return "; ".join(change.text for change in gates.between(cell.stock, cell.fixed))


def failure(result: Result, folder: Path = Path()) -> str:
    assert result.failure is not None
    parts = [f"{result.status} at {result.failure.stage}: {result.failure.cause.rstrip('.')}"]
    if result.accuracy and (numbers := _difference(result.accuracy.eager)):
        parts.append(f"Against eager: {numbers}")
    if result.log:
        parts.append(f"Log: {folder / result.log}")
    return ". ".join(parts)


def fallback(group: Fallback) -> str:
    modules = ", ".join(group.modules[:3]) + (", ..." if len(group.modules) > 3 else "")
    what = _located(group.file, group.line, modules, group.operator, group.count)
    what += f", {milliseconds(group.ms)}" if group.ms else ""
    crossing = f" ({size(group.boundary_bytes)} cross the boundary)" if group.boundary_bytes else ""
    return f"{what}: {group.reason}{crossing}" if group.reason else what


def fallbacks(result: Result) -> list[str]:
    return [fallback(group) for group in result.delegation.fallbacks] if result.delegation else []


def finding_groups(result: Result) -> list[list[Finding]]:
    """One group for each thing that a rule did at one source line, however often."""
    groups: dict[tuple[object, ...], list[Finding]] = {}
    for found in result.findings:
        # A violation's operator goes on with its name in the MIL, which differs every time.
        operator = found.operator.split(" ")[0] if found.kind == "violation" else found.operator
        key = (found.rule, found.kind, operator, found.reason, found.file, found.line)
        groups.setdefault(key, []).append(found)
    return list(groups.values())


def findings(result: Result) -> list[str]:
    lines = []
    for first, *repeats in finding_groups(result):
        module = first.module + (", ..." if any(r.module != first.module for r in repeats) else "")
        what = _located(first.file, first.line, module, first.operator, 1 + len(repeats))
        total = sum(found.nbytes or 0 for found in (first, *repeats))
        amount = f", {size(total)}" if total else ""
        lines.append(f"{what}: {first.reason} [{first.rule}, {first.kind}{amount}]")
    return lines


def figures(result: Result) -> Iterator[tuple[str, str]]:
    if accuracy := result.accuracy:
        yield from (("numbers", line) for line in _numbers(accuracy) if result.status == "ok")
        yield from (("parts", f"{part.name}: {_errors(part)}") for part in accuracy.eager.parts)
    if result.delegation and (calls := Counter(result.delegation.backends)):
        yield "backends", ", ".join(f"{name}: {plural(n, 'call')}" for name, n in calls.items())
    if result.constants:
        yield "methods", ", ".join(f"{name}() = {x}" for name, x in result.constants.items())
    if signature := result.signature:
        yield from (("input", port(one)) for one in signature.inputs)
        yield from (("output", port(one)) for one in signature.outputs)
        yield "kernels", ",".join(signature.kernels) or "none: no CPU kernel needs to be linked"
    cost = result.cost
    amounts = [(f"written by {cost.mil_operators} MIL operators", cost.mil_bytes_written)]
    if result.memory:
        yield "memory", _memory(result.memory, cost.planned_bytes or 0)
    else:
        amounts += [
            ("planned", cost.planned_bytes),
            ("of SRAM by Vela", cost.sram_bytes),
            ("of DRAM by Vela", cost.dram_bytes or None),
            ("of flash by Vela", cost.flash_bytes),
        ]
    if memory := [f"{size(count)} {name}" for name, count in amounts if count is not None]:
        yield "memory", ", ".join(memory)
    if (time := result.latency) and time.cycles is not None:
        yield "latency", f"{time.cycles:,} cycles, estimated by Vela without the CPU's share"
    elif time and time.instructions is not None:
        count = f"{time.instructions:,} instructions"
        yield "latency", f"{count}, counted on an emulated {time.cpu}. That is not a time."
    elif time and time.runs and time.threads:
        yield (
            "latency",
            f"{latency(time)}: the median of {time.runs} runs on {plural(time.threads, 'thread')}, "
            f"interquartile range {milliseconds(time.spread_ms or 0)}",
        )
    if result.profile:
        yield "latency", f"{result.profile.moving_share:.0%} of it only moves data"


def measures(result: Result) -> Iterator[tuple[str, float, str]]:
    """The figures that the page draws as bars: each one's name, its size and its text."""
    cost, accuracy, delegation = result.cost, result.accuracy, result.delegation
    if time := result.latency:
        yield "Latency", time.instructions or time.ms, latency_of(result)
    if delegation:
        yield "Operators on the CPU", delegation.cpu_operators, str(delegation.cpu_operators)
        yield "Delegate calls", delegation.delegates, str(delegation.delegates)
    if accuracy and (error := accuracy.eager.max_error) is not None:
        yield "Error", accuracy.eager.label_share or error, _error(accuracy.eager)
    if result.memory and result.memory.mode:
        yield "SRAM in all", result.memory.sram_bytes, binary_size(result.memory.sram_bytes)
    for name, count in (("Planned memory", cost.planned_bytes), ("The .pte", cost.pte_bytes)):
        if count is not None:
            yield name, count, size(count)


def port(one: Port) -> str:
    if not one.dtype.islower():
        return f"{one.name}: {one.dtype}"
    parts = [f"{one.dtype} {'up to ' if one.dynamic else ''}{list(one.shape)}"]
    rank = len(one.dim_order)
    if rank > 1:
        layouts = {tuple(range(rank)): " (contiguous)", (0, *range(2, rank), 1): " (channels_last)"}
        name = layouts.get(one.dim_order, "")
        parts.append(f"dim order {','.join(map(str, one.dim_order))}{name if rank > 3 else ''}")
    if one.scale is not None:
        parts.append(f"scale {one.scale:.9g}, zero point {one.zero_point}")
    return f"{one.name}: {', '.join(parts)}"


def place_of(one: Timed) -> str:
    return _located(one.file, one.line, one.module, one.operator, one.count)


def timed(one: Timed, total_ms: float) -> str:
    where = "" if one.delegated else ", on the CPU"
    return f"{one.ms / (total_ms or 1):.0%} {place_of(one)}: {milliseconds(one.ms)}{where}"


def _numbers(accuracy: Accuracy) -> Iterator[str]:
    against = [f"{_difference(accuracy.eager)} against eager"] if accuracy.float_reference else []
    if accuracy.quantized:
        against.append(f"{_difference(accuracy.quantized)} against the quantized module")
    inputs = plural(accuracy.samples, "input")
    if accuracy.held_out is not None:
        inputs += f" ({accuracy.held_out} held out from calibration)"
    if accuracy.other_sizes:
        inputs += f" and {plural(len(accuracy.other_sizes), 'other size')}"
    yield "; ".join([*against, f"{inputs} on {accuracy.checked_on}"])
    if accuracy.unseen_share is not None and accuracy.precision != "fp32":
        share = f"{100 * accuracy.unseen_share:.2g}%"
        yield f"a fault of about {share} (RMS) of an output's standard deviation could go unseen"


def _memory(memory: Memory, planned: int) -> str:
    flash = f"{binary_size(memory.flash_bytes)} of flash for the .pte"
    if memory.scratch_bytes is None:
        more = (
            ", without the workspace and the packed weights that the delegate allocates itself"
            if memory.at_least
            else ""
        )
        return f"{binary_size(memory.sram_bytes)} planned{more}; {flash}"
    totals = [f"{binary_size(memory.sram_bytes)} of SRAM"]
    totals += [f"{binary_size(memory.dram_bytes)} of DRAM"] if memory.dram_bytes else []
    placement = ", which Arm's runner keeps in DRAM" if memory.planned_in_dram else ""
    return (
        f"{' and '.join(totals)} in all under {memory.mode}, which includes "
        f"{binary_size(memory.scratch_bytes)} of NPU scratch and {binary_size(planned)} planned "
        f"by ExecuTorch{placement}; {flash}"
    )


def leaves_out_the_cpu(result: Result) -> bool:
    """Whether the latency is an NPU's estimate for a program that also has operators on the CPU."""
    time, delegation = result.latency, result.delegation
    return bool(time and time.kind == "estimated" and delegation and delegation.cpu_operators)


def latency_of(result: Result) -> str:
    if result.latency and leaves_out_the_cpu(result):
        return f"{milliseconds(result.latency.ms)} + CPU ops"
    return latency(result.latency)


def _located(file: str, line: int | None, module: str, operator: str, count: int) -> str:
    source = f"{PurePath(file).name}:{line}" if file else ""
    times = f"x{count}" if count > 1 else ""
    return " ".join(filter(None, (source, module and f"({module})", operator, times)))


def _error(difference: Difference | None) -> str:
    if difference is None:
        return NONE
    if difference.max_error is None:
        return "invalid"
    if _has_only_labels(difference):
        return f"{difference.label_share:.2%}"
    return f"{difference.max_error:.1e}" if difference.max_error else "0"


def _has_only_labels(difference: Difference) -> bool:
    return bool(difference.label_share) and difference.max_share is None


def _errors(one: Difference | Part) -> str:
    largest = "" if one.max_error is None else f"largest error {one.max_error:.3g}"
    return largest + ("" if one.sqnr_db is None else f", SQNR {one.sqnr_db:.1f} dB")


def _difference(difference: Difference) -> str:
    parts = [f"{difference.label_share:.2%} of the labels differ"] if difference.label_share else []
    if _has_only_labels(difference):
        return parts[0]
    parts += filter(None, [_errors(difference)])
    if difference.top1_agreement is not None:
        parts.append(f"top-1 agreement {difference.top1_agreement:.0%}")
    return ", ".join(parts)
