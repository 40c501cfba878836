"""Where the time goes: the steps of one inference, gathered by their place in the model."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from core_dimorder import Finding
from lowerbench.report.format import Delegation, Fallback, Profile, Result, Timed

# Below this share of the time, a flag is not worth a word.
_WORTH_A_FLAG = 0.02


def placed(step: Timed, place: Finding | Timed) -> Timed:
    return replace(step, module=place.module, file=place.file, line=place.line)


def with_profile(result: Result, kind: str, steps: Sequence[Timed]) -> Result:
    """Add the profile of `steps`, which are in the order of execution, and what follows from it."""
    groups: dict[Timed, list[Timed]] = defaultdict(list)
    for step in steps:
        groups[replace(step, ms=0.0, cycles=None)].append(step)
    operators = [
        replace(
            key,
            count=len(group),
            ms=sum(step.ms for step in group),
            cycles=None if group[0].cycles is None else sum(step.cycles or 0 for step in group),
        )
        for key, group in groups.items()
    ]
    profile = Profile(kind=kind, operators=tuple(sorted(operators, key=lambda timed: -timed.ms)))
    delegation = result.delegation
    if delegation and any(not step.delegated for step in steps):
        delegation = _ranked_by_time(delegation, profile)
    notes = (*result.notes, *_layout_advice(result, steps))
    return replace(result, profile=profile, delegation=delegation, notes=notes)


def boundary_advice(result: Result) -> list[str]:
    """Name the flag that would leave a firmware with no kernel to link."""
    kernels = result.signature.kernels if result.signature else ()
    only_converts = kernels and all("quantize_per_tensor" in kernel for kernel in kernels)
    if not (only_converts and result.delegation and result.delegation.delegates == 1):
        return []
    return ["The CPU only quantizes and dequantizes. With --int8-io, that is left to the caller."]


def _ranked_by_time(delegation: Delegation, profile: Profile) -> Delegation:
    def ms(fallback: Fallback) -> float:
        return sum(
            timed.ms
            for timed in profile.operators
            if (timed.operator, timed.file, timed.line)
            == (fallback.operator, fallback.file, fallback.line)
            and not timed.delegated
            and (not timed.module or timed.module in fallback.modules)
        )

    fallbacks = [replace(fallback, ms=ms(fallback)) for fallback in delegation.fallbacks]
    order = sorted(range(len(fallbacks)), key=lambda old: -(fallbacks[old].ms or 0))
    stretches = (
        replace(stretch, fallbacks=tuple(sorted(map(order.index, stretch.fallbacks))))
        for stretch in delegation.stretches
    )
    ranked = tuple(fallbacks[old] for old in order)
    return replace(delegation, fallbacks=ranked, stretches=tuple(stretches))


def _layout_advice(result: Result, steps: Sequence[Timed]) -> list[str]:
    """Name --channels-last, if a delegate spends time on transposing the input to NHWC."""
    inputs = result.signature.inputs if result.signature else ()
    is_planar = any(
        port.dim_order == (0, 1, 2, 3) and 1 < port.shape[1] < port.shape[3] for port in inputs
    )
    if result.channels_last or result.variant != "fixed" or not is_planar:
        return []
    inside = [step for step in steps if step.delegated]
    before = itertools.takewhile(lambda step: not step.operator.startswith("Conv"), inside)
    leading = list(before)
    spent = sum(step.ms for step in leading if step.moves_data and "Transpose" in step.operator)
    share = spent / (sum(step.ms for step in steps) or 1)
    if share < _WORTH_A_FLAG or len(leading) == len(inside):
        return []
    return [f"Transposing the input takes {share:.0%} of the time. Try --channels-last."]
