"""The inputs that a model is calibrated on. The first few are also the ones compared."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from lowerbench.errors import BadInputError
from lowerbench.execution.layouts import is_laid_out, to_channels_last
from lowerbench.models import photos
from lowerbench.models.model import Call, Model, Normalization, evaluate
from lowerbench.settings import Settings

_MOST_IMAGES = 64
_FEWEST_VARIATIONS = 3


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
    count = min(len(paths), max(_MOST_IMAGES, settings.samples))
    return [paths[number * len(paths) // count] for number in range(count)]


def make_samples(model: Model, settings: Settings) -> list[Call]:
    image = next((x for x in model.example.tensors() if photos.channel_axis(x) is not None), None)
    if not settings.images and model.normalization is None:
        count = max(settings.samples - 1, _FEWEST_VARIATIONS)
        variations = (_vary(model.example, image, number) for number in range(count))
        usable = [call for call in variations if _is_usable(model, call)]
        return [model.example, *usable]
    if image is None:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in model.example.tensors())
        raise BadInputError(f"no input can hold an image with 1 or 3 channels: {shapes}.")
    paths = _chosen_images(settings) or photos.stand_ins()
    if len(paths) < len(settings.images):
        model.notes.append(f"Of {len(settings.images)} images, {len(paths)} were used.")
    usual = model.normalization or Normalization()
    if image.dtype == torch.uint8:
        usual = Normalization(std=(1 / 255,))
    elif model.normalization is None and not (settings.mean or settings.std):
        model.notes.append("Pixels run from 0 to 1. If the model needs others, give --mean, --std.")
    normalization = Normalization(settings.mean or usual.mean, settings.std or usual.std)
    pictures = (
        photos.photograph([*paths[first:], *paths[:first]], image, normalization)
        for first in range(len(paths))
    )
    return [model.example.swap(image, _like(image, picture)) for picture in pictures]


def _vary(example: Call, image: Tensor | None, number: int) -> Call:
    """Other inputs in the example's range: a photograph for `image`, and other floats shuffled.

    One example is thin evidence, and a constant one, such as zeros, is none.
    """

    def vary(tensor: Tensor) -> Tensor:
        if not tensor.numel() or not (tensor is image or tensor.is_floating_point()):
            return tensor
        values = tensor.float().flatten()
        low, high = values.min(), values.max()
        if tensor is image:
            paths = photos.stand_ins()
            pixels = photos.photograph(paths[number % len(paths) :], tensor, Normalization())
            span = high - low if high > low else (255 if tensor.dtype == torch.uint8 else 1)
            return _like(tensor, low + span * pixels)
        if high > low or tensor.numel() == 1:
            return _like(tensor, values[torch.randperm(len(values))].reshape(tensor.shape))
        return _like(tensor, low + torch.rand(tensor.shape))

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
