"""Time programs in turn, so that a drift in the machine's speed reaches all of them alike."""

import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from lowerbench.execution.runtime import Method
from lowerbench.report.format import Latency

_WARM_UPS = 2
_FEWEST_ROUNDS = 5
_MOST_ROUNDS = 100
_BUDGET_SECONDS = 1.0


def measure(programs: Sequence[tuple[Path, Path]], threads: int, kind: str) -> list[Latency]:
    """Time each pair of a `.pte` and its saved arguments."""
    calls = [
        (Method(pte.read_bytes(), threads), torch.load(arguments)) for pte, arguments in programs
    ]
    for method, arguments in calls * _WARM_UPS:
        method(arguments)
    times: list[list[float]] = [[] for _ in calls]
    turns = list(zip(calls, times, strict=True))
    deadline = time.perf_counter() + _BUDGET_SECONDS
    for finished in range(_MOST_ROUNDS):
        if finished >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for (method, arguments), taken in turns:
            started = time.perf_counter()
            method(arguments)
            taken.append(1e3 * (time.perf_counter() - started))
        turns.reverse()
    return [_summarise(taken, threads, kind) for taken in times]


def _summarise(times: Sequence[float], threads: int, kind: str) -> Latency:
    low, median, high = statistics.quantiles(times, n=4)
    return Latency(kind=kind, ms=median, spread_ms=high - low, runs=len(times), threads=threads)
