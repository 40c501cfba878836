"""Time programs in turn, so that a drift in the machine's speed reaches all of them alike."""

import itertools
import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from lowerbench.execution.profiler import Site, profile
from lowerbench.execution.runtime import Method
from lowerbench.inspection.costs import with_profile
from lowerbench.report.format import Latency, Result

_WARM_UPS = 2
_FEWEST_ROUNDS = 5
_MOST_ROUNDS = 100
_BUDGET_SECONDS = 1.0


class Workload(NamedTuple):
    """What a trial saves, with `torch.save`, so that its program can be timed later."""

    pte: Path
    method: str
    arguments: Sequence[Any]
    sites: Mapping[int, Site]


def measure(
    results: Sequence[Result], workloads: Sequence[Path], threads: int, kind: str
) -> list[Result]:
    """The `results` with their times. Those that are one program share one saved workload."""
    loaded: list[Workload] = [torch.load(saved, weights_only=False) for saved in workloads]
    calls = [(Method(w.pte.read_bytes(), w.method, threads), w.arguments) for w in loaded]
    times = _time_in_turn(calls)
    profiles = [profile(w.pte.read_bytes(), w.method, w.arguments, w.sites) for w in loaded]
    measured = itertools.cycle(zip(times, profiles, strict=True))
    timed = []
    for result, (taken, steps) in zip(results, measured, strict=False):
        whole = replace(result, latency=_summarise(taken, threads, kind))
        timed.append(with_profile(whole, kind, steps) if steps else whole)
    return timed


def _time_in_turn(calls: list[tuple[Method, Sequence[Any]]]) -> list[list[float]]:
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
    return times


def _summarise(times: Sequence[float], threads: int, kind: str) -> Latency:
    low, median, high = statistics.quantiles(times, n=4)
    return Latency(kind=kind, ms=median, spread_ms=high - low, runs=len(times), threads=threads)
