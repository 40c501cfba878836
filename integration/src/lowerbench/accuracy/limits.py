"""The errors that a precision explains, in one output and in each part of it.

The limits are shares of the reference's own variation, so that they mean the same for logits, for
pixels, and for outputs that are tiny or sit on a large offset. Where it is known how this very
model rounds, they are narrowed to that.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lowerbench.accuracy.parts import FEW, name_of, own_scale_parts, slices


@dataclass(frozen=True)
class Limits:
    largest: float  # The largest error, as a share of the reference's range.
    typical: float  # The RMS error, as a share of the reference's standard deviation.
    rounding: float  # Allowed on top of both, as a share of each value.
    ties: float  # The share of labels, such as an argmax, that may differ.
    margin: float = math.inf  # How many times the model's own rounding noise the error may be.
    floor: float = 0.0  # A share that passes, however little noise there is.
    stray: float = (
        math.inf
    )  # With no noise known: how many times the median error a slice's may be.


LIMITS = {
    "fp32": Limits(largest=1e-3, typical=1e-3, rounding=1e-6, ties=1e-4),
    "fp16": Limits(largest=0.05, typical=0.05, rounding=1e-3, ties=0.02, margin=4, floor=0.002),
    "bf16": Limits(largest=0.15, typical=0.15, rounding=8e-3, ties=0.05),
    # Against the quantized module. Kernels round differently from it, and layers amplify that.
    "int8": Limits(largest=0.25, typical=0.25, rounding=0.0, ties=0.1, margin=1.6, floor=5 / 255),
    # Against eager. This only asks that the signal survived quantization.
    "quantized": Limits(largest=math.inf, typical=0.5, rounding=0.0, ties=0.5),
    # Against eager, for a file whose quantized module is not known.
    "quantized alone": Limits(largest=math.inf, typical=1 / 3, rounding=0.0, ties=1 / 3, stray=8),
}
# Noise that is measured on few values varies from one rounding to the next.
_DEVIATIONS = 6
# The worst value, and the worst slice, stray further than the average does.
_PEAK, _SLICE = 2.0, 2.5
# A part that varies by less than this share of 1, or of a smaller whole, is nearly constant.
# Values from 0 to 1 may be scores, which matter even when none is high.
_QUIET, _QUIET_SCORES = 0.5, 0.1


class Noise(NamedTuple):
    """The values without rounding, and how far each way of rounding moved them."""

    exact: Tensor
    errors: Sequence[Tensor]

    @property
    def is_repeated(self) -> bool:
        return len(self.errors) > 1

    def select(self, mask: Tensor) -> "Noise":
        return Noise(self.exact[mask], [error[mask] for error in self.errors])


class Scale(NamedTuple):
    extent: float
    deviation: float


def rms(values: Tensor) -> float:
    return values.square().mean().sqrt().item()


def scale_of(y: Tensor, samples: int = 1) -> Scale:
    extent = (y.max() - y.min()).item()
    if y.numel() < FEW * samples or not extent:
        return Scale(max(extent, y.abs().max().item()), rms(y))
    return Scale(extent, rms(y - y.mean()))


def scaled_parts(y: Tensor, limits: Limits) -> Iterator[tuple[str, Tensor, Scale]]:
    """The name, the mask and the scale of each part of `y` that is judged alone."""
    whole = scale_of(y, len(y))
    for name, mask in own_scale_parts(y):
        if scale := _scale_of_part(y[mask], len(y), whole, limits):
            yield name, mask, scale


def beyond_limits(x: Tensor, y: Tensor, limits: Limits, noise: Noise | None) -> str:
    """How `x` is too far from `y`, and where; or an empty string. Axis 0 counts the samples."""
    whole = scale_of(y, len(y))
    overall = _beyond(x, y, whole, limits, noise)
    for name, mask, scale in scaled_parts(y, limits):
        fault = _beyond(x[mask], y[mask], scale, limits, noise and noise.select(mask))
        # A part is named only if the rest is right.
        if fault and not (overall and _beyond(x.where(~mask, y), y, whole, limits, noise)):
            return f"{name} {fault}"
    # One run says little about a single slice: a transformer has tokens that amplify rounding.
    if overall or noise is None or noise.is_repeated:
        return _worst_slice(x, y, whole, limits, noise) or overall
    return ""


def _scale_of_part(values: Tensor, samples: int, whole: Scale, limits: Limits) -> Scale | None:
    """The scale to judge a part by, or None if it is nearly constant and has no signal to lose."""
    own, unit = scale_of(values, samples), min(1.0, whole.extent)
    is_dead = (values == values.median()).double().mean() > 0.5
    low, high = values.min(), values.max()
    if not is_dead and high - low >= unit * (_QUIET_SCORES if low >= 0 and high <= 1 else _QUIET):
        return own
    if math.isinf(limits.largest):
        return None
    # What a ReLU cuts off was as large as the rest, and so were its errors.
    return Scale(*map(max, own, whole if is_dead else Scale(unit, unit / 4)))


def unseen_share(y: Tensor, limits: Limits, noise: Noise | None) -> float:
    """The RMS of the largest fault that could pass, as a share of the standard deviation."""
    deviation = scale_of(y, len(y)).deviation
    if noise is None or not deviation:
        return limits.typical
    usual, most = _noise_level(noise, limits)
    # A fault and the noise add in their squares.
    widest = max(limits.typical, usual / deviation) if noise.is_repeated else limits.typical
    return min(widest, max(limits.floor, math.sqrt(most**2 - usual**2) / deviation))


def _beyond(x: Tensor, y: Tensor, scale: Scale, limits: Limits, noise: Noise | None) -> str:
    excess = ((x - y).abs() - limits.rounding * y.abs()).clamp(min=0)
    worst, typical = excess.max().item(), rms(excess)
    too_large = worst > limits.largest * scale.extent
    too_noisy = typical > limits.typical * scale.deviation
    explained = ""
    if noise is not None:
        error, (usual, most) = x - noise.exact, _noise_level(noise, limits)
        peak = _PEAK * limits.margin * max(e.abs().max().item() for e in noise.errors)
        if noise.is_repeated:
            too_large = worst > limits.floor * scale.extent and error.abs().max().item() > peak
            # Two roundings of a noisy network may be further apart than the table allows.
            too_noisy &= rms(error) > limits.margin * usual
        too_noisy |= typical > limits.floor * scale.deviation and rms(error) > most
        explained = f"; rounding explains about {usual:.3g} (RMS)"
    if too_large:
        largest = (x - y).abs().max()
        return f"is off by up to {largest:.3g}, in a range of {scale.extent:.3g}{explained}"
    if too_noisy:
        return f"is off by {rms(x - y):.3g} (RMS), and varies by {scale.deviation:.3g}{explained}"
    return ""


def _noise_level(noise: Noise, limits: Limits) -> tuple[float, float]:
    """The usual RMS of the rounding noise, and the most that is still put down to it."""
    levels = torch.tensor([rms(error) for error in noise.errors], dtype=torch.float64)
    usual = levels.mean().item()
    if not noise.is_repeated:
        return usual, 2 * limits.margin * usual
    return usual, max(limits.margin * usual, usual + _DEVIATIONS * levels.std().item())


def _worst_slice(x: Tensor, y: Tensor, whole: Scale, limits: Limits, noise: Noise | None) -> str:
    """Name a wrong channel, row or column, which is too small to move the whole's RMS error."""
    error = x - (y if noise is None else noise.exact)
    excess = ((x - y).abs() - limits.rounding * y.abs()).clamp(min=0)
    found = []
    for axis in range(1, y.dim()):
        if not 1 < y.shape[axis] <= y.numel() / FEW:
            continue
        off, near, *levels = (
            slices(values, axis).square().mean(1).sqrt()
            for values in (error, excess, *(noise.errors if noise else ()))
        )
        if noise is None:
            usual = off.median().item()
            is_wrong = (off > limits.stray * usual) & (near > limits.typical * whole.deviation)
        else:
            usual = _noise_level(noise, limits)[0]
            most = _SLICE * limits.margin * torch.stack(levels).amax(0).clamp(min=usual)
            is_wrong = (off > most) & (near > limits.floor * whole.deviation)
        if is_wrong.any():
            where = name_of(is_wrong.nonzero().flatten().tolist(), axis)
            amounts = f"{near[is_wrong].max():.3g} (RMS); rounding explains about {usual:.3g}"
            found.append((near[is_wrong].max().item(), f"{where} is off by {amounts}"))
    # The axis on which the error is most concentrated says most.
    return max(found)[1] if found else ""
