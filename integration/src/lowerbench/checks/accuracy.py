"""Decide whether a program's outputs match a reference.

The default limits are shares of the reference's own variation, so that they mean the same for
logits, for pixels, and for outputs that are tiny or sit on a large offset.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lowerbench.errors import UnverifiableError
from lowerbench.execution.layouts import from_memory, memory_of
from lowerbench.report.format import Difference
from lowerbench.settings import Tolerance

# For each sample, the model's flat outputs.
Outputs = Sequence[Sequence[Any]]


@dataclass(frozen=True)
class Limits:
    """The errors that a precision explains."""

    largest: float  # The largest error, as a share of the reference's range.
    typical: float  # The RMS error, as a share of the reference's standard deviation.
    rounding: float  # Allowed on top of both, as a share of each value.
    ties: float  # The share of an integer output, such as an argmax, that may differ.


LIMITS = {
    "fp32": Limits(largest=1e-3, typical=1e-3, rounding=1e-6, ties=0.0),
    "fp16": Limits(largest=0.05, typical=0.05, rounding=1e-3, ties=0.02),
    "bf16": Limits(largest=0.15, typical=0.15, rounding=8e-3, ties=0.05),
    # Against the quantized module. Kernels round differently from it, and layers amplify that.
    "int8": Limits(largest=0.25, typical=0.25, rounding=0.0, ties=0.1),
    # Against eager. This only asks that the signal survived quantization.
    "quantized": Limits(largest=math.inf, typical=0.5, rounding=0.0, ties=0.5),
}
_NARROW_FLOATS = {torch.float16: "fp16", torch.bfloat16: "bf16"}
# Rounding differently cannot cost much more than quantizing did, or than a few steps of int8.
_NOISE_FACTOR = 3
_STEPS = 5 / 255
# With fewer values than this, their variation says nothing about their scale.
_FEW = 8


@dataclass(frozen=True)
class Verdict:
    """`fault` is empty if the outputs match."""

    difference: Difference
    fault: str


def compare(
    actual: Outputs,
    expected: Outputs,
    precision: str,
    tolerance: Tolerance | None = None,
    unquantized: Outputs | None = None,
) -> Verdict:
    """Judge every output over all samples. Raises UnverifiableError if there is no output.

    If `expected` comes from a quantized module, `unquantized` is eager's, and tightens the limits.
    """
    if len(actual[0]) != len(expected[0]):
        return Verdict(Difference(), f"{len(actual[0])} outputs, not {len(expected[0])}")
    faults, errors, ratios, top1 = [], [], [], None
    for position in range(len(expected[0])):
        if not isinstance(expected[0][position], Tensor | int | float):
            continue
        got = [_as_tensor(sample[position]) for sample in actual]
        wanted = [_as_tensor(sample[position]) for sample in expected]
        if fault := _malformed(got, wanted):
            return Verdict(Difference(), f"output {position} {fault}")
        x, y = _finite_values(got), _finite_values(wanted)
        if not y.numel():
            continue
        errors.append((x - y).abs().max().item())
        ratios.append(_sqnr(x, y))
        if top1 is None and _is_class_scores(wanted[0]):
            top1 = torch.cat(got).argmax(1).eq(torch.cat(wanted).argmax(1)).double().mean().item()
        if tolerance is None or tolerance == Tolerance():
            eager = unquantized and _finite_values([_as_tensor(s[position]) for s in unquantized])
            noise = y - eager if isinstance(eager, Tensor) and eager.shape == y.shape else None
            fault = _rearranged(got, wanted) or _beyond_limits(x, y, wanted[0], precision, noise)
        else:
            fault = _beyond_tolerance(x, y, tolerance)
        if fault:
            faults.append(f"output {position} {fault}")
    if not errors:
        raise UnverifiableError("the model gives no values to compare")
    difference = Difference(
        max_error=_finite(max(errors)), sqnr_db=_finite(min(ratios)), top1_agreement=top1
    )
    return Verdict(difference, faults[0] if faults else "")


def _as_tensor(value: Any) -> Tensor:
    return torch.empty(0) if value is None else torch.as_tensor(value)


def _real(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()


def _finite_values(tensors: Sequence[Tensor]) -> Tensor:
    """All the values in a row, but for the infinities, which `_malformed` has compared."""
    values = torch.cat([_real(tensor).flatten() for tensor in tensors])
    return values.nan_to_num(posinf=0, neginf=0)


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _is_class_scores(tensor: Tensor) -> bool:
    return tensor.dim() == 2 and tensor.shape[1] > 1 and tensor.is_floating_point()


def _rms(values: Tensor) -> float:
    return values.square().mean().sqrt().item()


def _sqnr(x: Tensor, y: Tensor) -> float:
    signal, noise = _rms(y), _rms(x - y)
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


def _beyond_limits(x: Tensor, y: Tensor, like: Tensor, precision: str, noise: Tensor | None) -> str:
    limits = LIMITS[precision]
    narrow = LIMITS[_NARROW_FLOATS.get(like.dtype, "fp32")]
    limits = max(limits, narrow, key=lambda candidate: candidate.typical)
    if not (like.is_floating_point() or like.is_complex()):
        share = (x != y).double().mean().item()
        return f"differs in {share:.1%} of its values" if share > limits.ties else ""
    extent, deviation = (y.max() - y.min()).item(), _rms(y - y.mean())
    if like.numel() < _FEW or not extent:
        extent, deviation = max(extent, y.abs().max().item()), _rms(y)
    largest, typical = limits.largest * extent, limits.typical * deviation
    if noise is not None:
        largest = min(largest, max(_NOISE_FACTOR * noise.abs().max().item(), _STEPS * extent))
        typical = min(typical, max(_NOISE_FACTOR * _rms(noise), _STEPS * deviation))
    excess = ((x - y).abs() - limits.rounding * y.abs()).clamp(min=0)
    if excess.max() > largest:
        return f"is off by up to {(x - y).abs().max():.3g}, in a range of {extent:.3g}"
    if _rms(excess) > typical:
        return f"is off by {_rms(x - y):.3g} (RMS), and varies by only {deviation:.3g}"
    return ""


def _beyond_tolerance(x: Tensor, y: Tensor, tolerance: Tolerance) -> str:
    if tolerance.atol is not None or tolerance.rtol is not None:
        atol, rtol = tolerance.atol or 0.0, tolerance.rtol or 0.0
        if not torch.allclose(x, y, atol=atol, rtol=rtol):
            return f"is off by up to {(x - y).abs().max():.3g}, beyond atol {atol} and rtol {rtol}"
    if tolerance.min_sqnr is not None and _sqnr(x, y) < tolerance.min_sqnr:
        return f"has an SQNR of {_sqnr(x, y):.1f} dB, below {tolerance.min_sqnr:g}"
    return ""


def _rearranged(got: Sequence[Tensor], wanted: Sequence[Tensor]) -> str:
    """Name a rearrangement that explains the error, however small that error is.

    A nearly symmetric output would pass the limits of a coarse precision even when flipped.
    """
    if wanted[0].numel() < _FEW or any(y.shape != wanted[0].shape for y in wanted):
        return ""
    x, y = _finite_values(got), _finite_values(wanted)
    error = _rms(x - y)
    if error <= LIMITS["fp32"].typical * _rms(y - y.mean()):
        return ""
    for name, candidate in _rearrangements(y.reshape(len(wanted), *_real(wanted[0]).shape)):
        if _rms(x - candidate.flatten()) < error / 2:
            return name
    return ""


def _rearrangements(samples: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Axis 0 of `samples` counts the samples, so an output's axis n is axis n + 1 here."""
    rank = samples.dim()
    axes = [axis for axis in range(1, rank) if samples.shape[axis] > 1]
    for axis in axes:
        yield f"is flipped along axis {axis - 1}", samples.flip(axis)
    for axis, other in itertools.combinations(axes, 2):
        pair = f"axes {axis - 1} and {other - 1}"
        yield f"is flipped along {pair}", samples.flip(axis, other)
        yield f"has {pair} swapped", samples.transpose(axis, other)
    if rank > 4:
        order = [0, 1, *range(3, rank), 2]
        yield "is channels_last memory read as contiguous", memory_of(samples, order)
        misread = from_memory(samples.flatten(), samples.shape, order)
        yield "is contiguous memory read as channels_last", misread
