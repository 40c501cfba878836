"""Where the time goes: the steps of one inference, gathered by their place in the model."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace
from torch.export import ExportedProgram

from core_dimorder import Finding
from lowerbench.inspection.macs import macs
from lowerbench.inspection.places import locate
from lowerbench.report.format import Delegation, Fallback, Profile, Result, Timed
from lowerbench.report.wording import place_of

# Below this share of the time, a flag is not worth a word.
_WORTH_A_FLAG = 0.02
# Above this share, a front end or a head is named.
_COSTLY_END = 0.1
_NOWHERE = ("", "", None)
# A layer with weights, as ExecuTorch, XNNPACK and Vela name it.
_LAYER = re.compile(r"conv(olution|\dd)|fully ?connected|\.linear|mm$|mat.*mul", re.I)


def placed(step: Timed, place: Finding | Timed) -> Timed:
    return replace(step, module=place.module, file=place.file, line=place.line)


def layer_modules(program: ExportedProgram) -> list[str]:
    """The module of each of the model's own convolutions and matrix products, in order."""
    return [locate(node).module for node in program.graph.nodes if macs(node)]


def with_profile(
    result: Result, kind: str, steps: Sequence[Timed], layers: Sequence[str]
) -> Result:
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
    notes = (*result.notes, *_layout_advice(result, steps), *_costly_ends(steps, layers))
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


def _costly_ends(steps: Sequence[Timed], layers: Sequence[str]) -> Iterator[str]:
    """Name what runs before the first layer, or after the last, if it takes much of the time."""
    named = [position for position, step in enumerate(steps) if _LAYER.search(step.operator)]
    if not (named and layers):
        return
    # A rule may write other operators as convolutions, and those are in no layer's module.
    inside = [n for n in named if steps[n].module in layers or _place(steps[n]) == _NOWHERE]
    # A layer that was merged with its neighbour may stand at that one's place.
    found = {steps[position].module for position in inside}
    first = (inside if layers[0] in found else named)[0]
    last = (inside if layers[-1] in found else named)[-1]
    total = sum(step.ms for step in steps) or 1
    for name, layer, end in (
        ("front end, before the first layer,", steps[first], steps[:first]),
        ("head, after the last layer,", steps[last], steps[last + 1 :]),
    ):
        # A layer's own transposes and rescales are at the layer's place, or at none.
        own = [step for step in end if _place(step) not in (_place(layer), _NOWHERE)]
        if own and (share := sum(step.ms for step in end) / total) > _COSTLY_END:
            costliest = place_of(max(own, key=lambda step: step.ms))
            yield f"The {name} takes {share:.0%} of the time. Start at {costliest}."


def _place(one: Timed) -> tuple[str, str, int | None]:
    return one.module, one.file, one.line
