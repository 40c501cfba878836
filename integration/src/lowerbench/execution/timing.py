"""Time programs in turn, so that a drift in the machine's speed reaches all of them alike."""

import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lowerbench.execution.profiler import Site, profile
from lowerbench.execution.runtime import Method
from lowerbench.report.format import Latency, Timed

_WARM_UPS = 2
_FEWEST_ROUNDS = 5
_MOST_ROUNDS = 100
_BUDGET_SECONDS = 1.0


class Workload(NamedTuple):
    """What a trial saves, with `torch.save`, so that its program can be timed later."""

    arguments: Sequence[Any]
    sites: Mapping[int, Site]


def measure(
    programs: Sequence[tuple[Path, Path]], threads: int, kind: str
) -> list[tuple[Latency, list[Timed]]]:
    """The latency and the steps of each pair of a `.pte` and its saved workload."""
    loaded = [(pte.read_bytes(), torch.load(saved, weights_only=False)) for pte, saved in programs]
    calls = [(Method(pte, threads), workload.arguments) for pte, workload in loaded]
    latencies = [_summarise(times, threads, kind) for times in _time_in_turn(calls)]
    calls.clear()
    return list(zip(latencies, (profile(pte, *workload) for pte, workload in loaded), strict=True))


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
