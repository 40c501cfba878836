"""Decide whether a program's outputs match a reference."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from msgspec.structs import replace
from torch import Tensor

from lowerbench.accuracy.limits import (
    LIMITS,
    Limits,
    Noise,
    beyond_limits,
    rms,
    scale_of,
    scaled_parts,
    unseen_share,
)
from lowerbench.accuracy.parts import FEW, joined_parts
from lowerbench.accuracy.rearranged import rearrangement
from lowerbench.errors import UnverifiableError
from lowerbench.report.format import Difference, Part
from lowerbench.settings import Tolerance

# For each sample, the model's flat outputs.
Outputs = Sequence[Sequence[Any]]
# Integer "values" are labels. "quantities" are integers that were rounded from floats.
OutputKind = Literal["values", "quantities", "class scores"]

_NARROW_FLOATS = {torch.float16: "fp16", torch.bfloat16: "bf16"}
# The share of quantities that may lie on the edge between two integers.
_ON_AN_EDGE = 0.01


@dataclass(frozen=True)
class Verdict:
    difference: Difference
    #: Empty if the outputs match.
    fault: str
    #: The largest fault that could have passed as rounding, as a share of the standard deviation.
    unseen: float | None = None


def compare(
    actual: Outputs,
    expected: Outputs,
    precision: str,
    tolerance: Tolerance | None = None,
    unquantized: Outputs | None = None,
    rounded: Sequence[Outputs] = (),
    kinds: Sequence[OutputKind] | None = None,
    names: Sequence[str] | None = None,
    origins: Sequence[Tensor | None] = (),
) -> Verdict:
    """Judge every output over all samples. Raises UnverifiableError if there is no output.

    `rounded` holds the same model's outputs under other roundings, and narrows the limits. If
    `expected` is itself rounded, `unquantized` holds the outputs with no rounding. `origins` tell
    the parts of each concatenated output.
    """
    if len(actual[0]) != len(expected[0]):
        return Verdict(Difference(), f"{len(actual[0])} outputs, not {len(expected[0])}")
    faults, differences, unseen = [], [], []
    for position, first in enumerate(expected[0]):
        if not isinstance(first, Tensor | int | float):
            continue
        name = names[position] if names else f"output {position}"
        got, wanted = _column(actual, position), _column(expected, position)
        if fault := _malformed(got, wanted):
            return Verdict(Difference(), f"{name} {fault}")
        x, y, like = _stack(got), _stack(wanted), wanted[0]
        if not y.numel():
            continue
        kind = kinds[position] if kinds else "class scores"
        joined = origins[position] if position < len(origins) else None
        parts = tuple(_parts(x, y, name, joined)) if _is_float(like) else ()
        differences.append(replace(_difference(x, y, like, kind), parts=parts))
        if tolerance and tolerance.is_given:
            fault = _beyond_tolerance(x, y, tolerance)
        else:
            narrow = LIMITS[_NARROW_FLOATS.get(like.dtype, "fp32")]
            limits = max(LIMITS[precision], narrow, key=lambda candidate: candidate.typical)
            noise = _noise(y, position, unquantized, rounded)
            fault = _rearranged(x, y)
            if _is_float(like):
                fault = fault or beyond_limits(x, y, limits, noise)
                unseen.append(unseen_share(y, limits, noise))
            elif kind == "quantities":
                fault = fault or _beyond_a_rounding(x, y, limits)
            else:
                fault = fault or _other_labels(x, y, limits, noise)
        if fault:
            faults.append(f"{name} {fault}")
    if not differences:
        raise UnverifiableError("the model gives no values to compare")
    return Verdict(worst(differences), faults[0] if faults else "", max(unseen, default=None))


def worst(differences: Sequence[Difference]) -> Difference:
    fields: dict[str, Any] = {"parts": sum((one.parts for one in differences), ())}
    for name in set(Difference.__struct_fields__) - fields.keys():
        values = (value for one in differences if (value := getattr(one, name)) is not None)
        fields[name] = (min if name in ("sqnr_db", "top1_agreement") else max)(values, default=None)
    return Difference(**fields)


def _difference(x: Tensor, y: Tensor, like: Tensor, kind: OutputKind) -> Difference:
    largest, scale = (x - y).abs().max().item(), scale_of(y, len(y))
    has_shares = _is_float(like) and scale.deviation > 0
    are_labels = not _is_float(like) and kind != "quantities"
    top1 = margin = None
    if kind == "class scores" and like.is_floating_point() and y.dim() == 3 and y.shape[2] > 1:
        # Quantizing can make the best scores equal, and then either is the answer.
        leads = y.amax(2) - y.gather(2, x.argmax(2, keepdim=True))[..., 0]
        top1 = (leads == 0).double().mean().item()
        margin = (leads / (y.amax(2) - y.amin(2))).nan_to_num().max().item() or None
    return Difference(
        max_error=_finite(largest),
        sqnr_db=_finite(_sqnr(x, y)),
        top1_agreement=top1,
        top1_margin=margin,
        label_share=(x != y).double().mean().item() if are_labels else None,
        max_share=_finite(largest / scale.extent) if has_shares else None,
        rms_share=_finite(rms(x - y) / scale.deviation) if has_shares else None,
    )


def _parts(x: Tensor, y: Tensor, name: str, origins: Tensor | None) -> Iterator[Part]:
    """Those that were concatenated, or else those that have a scale of their own."""
    masks = dict(joined_parts(origins, y)) if origins is not None else {}
    masks = masks or {where: mask for where, mask, _ in scaled_parts(y, LIMITS["quantized"])}
    for where, mask in masks.items():
        # A constant has no signal.
        if y[mask].min() < y[mask].max():
            largest, sqnr = (x - y)[mask].abs().max().item(), _sqnr(x[mask], y[mask])
            yield Part(name=f"{name} {where}", max_error=_finite(largest), sqnr_db=_finite(sqnr))


def _column(outputs: Outputs, position: int) -> list[Tensor]:
    values = (sample[position] for sample in outputs)
    return [torch.empty(0) if value is None else torch.as_tensor(value) for value in values]


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _real(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    """The samples along a new first axis, but for the infinities, which `_malformed` compares.

    Where their shapes depend on the data, they make one row.
    """
    real = [_real(tensor) for tensor in tensors]
    is_regular = all(tensor.shape == real[0].shape for tensor in real)
    values = torch.stack(real) if is_regular else torch.cat([x.flatten() for x in real])
    return values.nan_to_num(posinf=0, neginf=0)


def _noise(
    y: Tensor, position: int, unquantized: Outputs | None, rounded: Sequence[Outputs]
) -> Noise | None:
    columns = [_column(run, position) for run in filter(None, (unquantized, *rounded))]
    runs = [_stack(column) for column in columns]
    overflows = any(x.isnan().any() for column in columns for x in column)
    if not runs or overflows or any(run.shape != y.shape for run in runs):
        return None
    exact, others = (runs[0], [y, *runs[1:]]) if unquantized else (y, runs)
    return Noise(exact, [(other - exact).float() for other in others])


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _sqnr(x: Tensor, y: Tensor) -> float:
    signal, noise = rms(y), rms(x - y)
    if not noise:
        return math.inf
    return 20 * math.log10(signal / noise) if signal / noise > 0 else -math.inf


def _malformed(got: Sequence[Tensor], wanted: Sequence[Tensor]) -> str:
    for x, y in zip(got, wanted, strict=True):
        if x.shape != y.shape:
            return f"has shape {list(x.shape)}, not {list(y.shape)}"
        if x.dtype != y.dtype:
            return f"has type {x.dtype}, not {y.dtype}"
        x, y = _real(x), _real(y)
        if y.isnan().any():
            return "has NaN in the reference itself"
        if x.isnan().any():
            return "has NaN"
        if (x != y)[x.isinf() | y.isinf()].any():
            return "differs in its infinities"
    return ""


def _beyond_a_rounding(x: Tensor, y: Tensor, limits: Limits) -> str:
    """Rounding to integers makes single errors larger, and leaves their mean as it was."""
    error, scale = (x - y).abs(), scale_of(y, len(y))
    if error.max() > 1 + limits.largest * scale.extent:
        return f"is off by up to {error.max():.0f}, in a range of {scale.extent:.0f}"
    allowed = limits.typical * scale.deviation + limits.rounding * rms(y)
    if error.mean() > allowed + max(_ON_AN_EDGE, 1 / y.numel()):
        return f"is off by {error.mean():.3g} on average, which rounding does not explain"
    return ""


def _other_labels(x: Tensor, y: Tensor, limits: Limits, noise: Noise | None) -> str:
    differs = x != y
    share = differs.double().mean().item()
    if noise is None:
        is_wrong = share > limits.ties
    else:
        # A label that another rounding changes too is a tie.
        is_tie = torch.stack([error != 0 for error in noise.errors]).any(0)
        is_wrong = (differs & ~is_tie).double().mean().item() > limits.ties
    return f"differs in {share:.2%} of its labels" if is_wrong else ""


def _beyond_tolerance(x: Tensor, y: Tensor, tolerance: Tolerance) -> str:
    if tolerance.atol is not None or tolerance.rtol is not None:
        atol, rtol = tolerance.atol or 0.0, tolerance.rtol or 0.0
        if not torch.allclose(x, y, atol=atol, rtol=rtol):
            return f"is off by up to {(x - y).abs().max():.3g}, beyond atol {atol} and rtol {rtol}"
    if tolerance.min_sqnr is not None and _sqnr(x, y) < tolerance.min_sqnr:
        return f"has an SQNR of {_sqnr(x, y):.1f} dB, below {tolerance.min_sqnr:g}"
    return ""


def _rearranged(x: Tensor, y: Tensor) -> str:
    if y[0].numel() < FEW or rms(x - y) <= LIMITS["fp32"].typical * rms(y - y.mean()):
        return ""
    return rearrangement(x, y)
