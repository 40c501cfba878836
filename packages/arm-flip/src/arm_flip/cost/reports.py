"""The findings for one delegate: what each candidate saves, and what the memory limits cost."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

from torch.fx import Node

from arm_flip.cost.search import Choice, Outcome
from arm_flip.cost.vela import Cost
from arm_flip.target import Target
from arm_flip.tosa.marks import mark_of
from core_dimorder import Finding


def findings_of(outcome: Outcome, target: Target) -> Iterator[Finding]:
    yield from (_rewritten(choice, target) for choice in outcome.choices)
    faster, cost, stock = outcome.forgone, outcome.cost, outcome.stock
    if faster and faster.cost and cost and stock and faster.cost.cycles < cost.cycles < math.inf:
        yield replace(
            _rewritten(max(faster.choices, key=lambda choice: choice.after.sram), target),
            rule="memory-limit",
            kind="refused",
            reason=f"a rewrite that takes {cost.cycles - faster.cost.cycles:,.0f} fewer cycles "
            + _why_not(faster.cost, stock, target),
            cycles=None,
        )


def _why_not(faster: Cost, stock: Cost, target: Target) -> str:
    if faster.scratch > target.max_scratch:
        limit = f"max_scratch_size is {target.max_scratch:,}"
        return f"needs {faster.scratch:,} bytes of scratch, and {limit}"
    if (added := faster.flash - stock.flash) > target.max_flash_growth:
        return f"would add {added:,} bytes to the program: pass a larger max_growth to allow it"
    growth = math.ceil(100 * (faster.sram / stock.sram - 1)) / 100 if stock.sram else math.inf
    return (
        f"would raise SRAM from {stock.sram:,} to {faster.sram:,} bytes: "
        f"pass max_sram_growth={growth} to the partitioner to allow it"
    )


def _rewritten(choice: Choice, target: Target) -> Finding:
    node, reason = cast(Node, choice.match.blamed.origin), choice.candidate.reason
    saving, cycles = choice.saving, None
    if math.isinf(saving):
        reason += ": Vela fails on it as it was"
    elif target.vela_flags:
        cycles = round(saving)
    else:
        reason += f", which moves {saving:,} fewer elements"
    found = Finding.at(node, rule="", kind="notice", reason="")
    source = mark.source if (mark := mark_of(node)) else found
    return replace(source, rule=choice.match.rule, kind="rewritten", reason=reason, cycles=cycles)
