"""The inputs that a model is compared on, and the others that it is calibrated on."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from lowerbench.errors import BadInputError
from lowerbench.execution.dim_orders import is_laid_out, to_channels_last
from lowerbench.models import photos
from lowerbench.models.model import Call, Model, Normalization, evaluate
from lowerbench.settings import Settings

_MOST_IMAGES = 64
_CALIBRATING_VARIATIONS = 6


class Samples(NamedTuple):
    """The calls to compare on and to calibrate on. A call in both lists is the same object."""

    compared: list[Call]
    calibrating: list[Call]

    @property
    def distinct(self) -> list[Call]:
        return list({id(call): call for call in (*self.compared, *self.calibrating)}.values())


def reshape_example(example: Call, shapes: Sequence[tuple[int, ...]]) -> Call:
    """The example's first tensors in new shapes, filled with values drawn from the old ones."""
    tensors = example.tensors()
    if len(shapes) > len(tensors):
        raise BadInputError(f"{len(shapes)} input shapes for a model with {len(tensors)} tensors.")
    for old, shape in zip(tensors, shapes, strict=False):
        if old.shape != shape:
            new = old.flatten()[torch.randint(old.numel(), shape)]
            if not old.is_contiguous() and is_laid_out(old, (0, *range(2, old.dim()), 1)):
                new = to_channels_last(new)
            example = example.swap(old, new)
    return example


def require_readable_images(settings: Settings) -> None:
    for path in _chosen_images(settings):
        photos.read(path, width=1, height=1, channels=1)


def _chosen_images(settings: Settings) -> list[Path]:
    """Evenly spread, since a folder is often sorted by class."""
    paths = settings.images
    count = min(len(paths), _MOST_IMAGES + settings.samples)
    return [paths[number * len(paths) // count] for number in range(count)]


def make_samples(model: Model, settings: Settings) -> Samples:
    image = next((x for x in model.example.tensors() if photos.channel_axis(x) is not None), None)
    if not settings.images and model.normalization is None:
        return _around_example(model, image, settings)
    if image is None:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in model.example.tensors())
        raise BadInputError(f"no input can hold an image with 1 or 3 channels: {shapes}.")
    paths = _chosen_images(settings) or photos.stand_ins()
    if len(paths) < len(settings.images):
        model.notes.append(f"Of {len(settings.images)} images, {len(paths)} were used.")
    usual = model.normalization or Normalization()
    if image.dtype == torch.uint8:
        usual = Normalization(std=(1 / 255,), bgr=usual.bgr)
    elif model.normalization is None and not (settings.mean or settings.std):
        model.notes.append("Pixels run from 0 to 1. If the model needs others, give --mean, --std.")
    mean, std = settings.mean or usual.mean, settings.std or usual.std
    normalization = Normalization(mean, std, usual.bgr or settings.bgr)
    preprocess = None if settings.mean or settings.std or settings.bgr else model.preprocess
    # A published model's further inputs of the same shape are later frames, as for optical flow.
    frames = [x for x in model.example.tensors() if model.normalization and x.shape == image.shape]

    def call_on(batch: Sequence[Path]) -> Call:
        picture, call = photos.photograph(batch, image, normalization, preprocess), model.example
        for number, frame in enumerate(frames or [image]):
            call = call.swap(frame, _like(frame, picture.roll(2 * number, -1)))
        return call

    def calls(group: Sequence[Path]) -> list[Call]:
        return [call_on([*group[first:], *group[:first]]) for first in range(len(group))]

    # At least half of the images calibrate. Those held out are spread among them.
    held = min(settings.samples, len(paths) // 2)
    chosen = {number * len(paths) // held for number in range(held)}
    held_out = calls([path for number, path in enumerate(paths) if number in chosen])
    calibrating = calls([path for number, path in enumerate(paths) if number not in chosen])
    return Samples([*held_out, *calibrating][: settings.samples], calibrating)


def _around_example(model: Model, image: Tensor | None, settings: Settings) -> Samples:
    """The example is the one input that is known to be real, so it calibrates and is compared."""
    example, variations, count = model.example, [], settings.samples
    vary = partial(_vary, example, image, settings.keeps_distribution)
    for number in range(count - 1 + _CALIBRATING_VARIATIONS):
        # Shuffled integers may leave the model's domain where shuffled floats do not.
        attempts = (vary(number, integers) for integers in (True, False))
        if usable := next((call for call in attempts if _is_usable(model, call)), None):
            variations.append(usable)
    held_out = variations[: count - 1]
    # A repeated call still shows whether state carries over.
    repeats = [example] * (count - 1 - len(held_out))
    return Samples([example, *held_out, *repeats], [example, *variations[count - 1 :]])


def _vary(example: Call, image: Tensor | None, is_near: bool, number: int, integers: bool) -> Call:
    """Other inputs in the example's range: a photograph for `image`, and other values shuffled.

    One example is thin evidence, and a constant one, such as zeros, is none. If it `is_near`,
    an image is only mirrored and shifted.
    """

    def vary(tensor: Tensor) -> Tensor:
        if not tensor.numel() or tensor.is_complex():
            return tensor
        low, high = tensor.float().min(), tensor.float().max()
        if tensor is image and is_near and high > low:
            sides = [axis for axis in range(tensor.dim()) if axis != photos.channel_axis(tensor)][
                -2:
            ]
            moved = tensor.flip(sides[number % 2]).roll([number] * 2, sides)
            return torch.empty_like(tensor).copy_(moved)
        if tensor is image:
            paths = photos.stand_ins()
            pixels = photos.photograph(paths[number % len(paths) :], tensor, Normalization())
            # The photographs are few, so later rounds get them in other colours and places.
            pixels = pixels.roll([number // len(paths)] * pixels.dim(), list(range(pixels.dim())))
            # A colour frame spans all bytes, whatever its example does. One channel may be labels.
            is_colour = tensor.shape[photos.channel_axis(tensor) or 0] > 1
            if tensor.dtype == torch.uint8 and (is_colour or high == low):
                return _like(tensor, 255 * pixels)
            return _like(tensor, low + (high - low if high > low else 1) * pixels)
        if high > low and (integers or tensor.is_floating_point()):
            shuffled = tensor.flatten()[torch.randperm(tensor.numel())]
            return torch.empty_like(tensor).copy_(shuffled.reshape(tensor.shape))
        if tensor.is_floating_point() and tensor.numel() > 1:
            return _like(tensor, low + torch.rand(tensor.shape))
        return tensor

    varied = example.map(vary)
    unchanged = all(new is old for new, old in zip(varied.leaves(), example.leaves(), strict=True))
    return example if unchanged else varied


def _is_usable(model: Model, call: Call) -> bool:
    """Whether a made-up input is new, and inside the model's domain."""
    if call is model.example:
        return False
    try:
        (outputs,) = evaluate(model.module, [call])
    except Exception:
        return False
    return not any(x.float().isnan().any() for x in outputs if isinstance(x, Tensor))


def _like(tensor: Tensor, values: Tensor) -> Tensor:
    """`values` in the type and the layout of `tensor`."""
    if not tensor.is_floating_point():
        values = values.round().clamp(0, 255)
    return torch.empty_like(tensor).copy_(values)
