"""Real photographs, in the shape of a model's input."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from lowerbench.errors import BadInputError
from lowerbench.models.model import Normalization

# These are inside scikit-image's wheel, so nothing is downloaded.
_STAND_INS = (
    *("chelsea.png", "coffee.png", "astronaut.png", "rocket.jpg"),
    *("motorcycle_left.png", "ihc.png", "retina.jpg", "camera.png"),
)
_CHANNELS = (3, 1)
_SMALLEST_SIDE = 4
# Where the channels may be, for each rank: an image, a batch of images, a batch of videos.
_CHANNEL_AXES = {3: (0, 2), 4: (1, 3), 5: (1, 4, 2)}


def stand_ins() -> list[Path]:
    package = importlib.util.find_spec("skimage")
    assert package is not None
    return [Path(str(package.origin)).with_name("data") / name for name in _STAND_INS]


def channel_axis(tensor: Tensor) -> int | None:
    """Where the tensor has its colours, or None if it cannot hold images."""
    if not (tensor.is_floating_point() or tensor.dtype == torch.uint8):
        return None
    for channels in _CHANNELS:
        for axis in _CHANNEL_AXES.get(tensor.dim(), ()):
            sides = tensor.movedim(axis, 0).shape[-2:]
            if tensor.shape[axis] == channels and min(sides) >= _SMALLEST_SIDE:
                return axis
    return None


def photograph(paths: Sequence[Path], like: Tensor, normalization: Normalization) -> Tensor:
    """A float tensor of `like`'s shape. A batch cycles through `paths`; a video pans across one."""
    axis = channel_axis(like)
    assert axis is not None
    *leading, height, width, channels = like.movedim(axis, -1).shape
    batch, frames = (*leading, 1, 1)[:2]
    step = max(1, width // 32)
    clips = []
    for position in range(batch):
        wide = read(paths[position % len(paths)], width + step * (frames - 1), height, channels)
        clips += [wide[:, frame * step : frame * step + width] for frame in range(frames)]
    mean, std = (_per_channel(values, channels) for values in normalization[:2])
    pixels = (torch.stack(clips) - mean) / std
    return pixels.reshape(*leading, height, width, channels).movedim(-1, axis)


def _per_channel(values: Sequence[float], channels: int) -> Tensor:
    tensor = torch.tensor(values)
    return tensor if len(values) == channels else tensor.mean()


def read(path: Path, width: int, height: int, channels: int) -> Tensor:
    """The middle of the upright image, as height x width x channels, from 0 to 1."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):
                # Pillow would clip 16-bit values at 255.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image = ImageOps.fit(image.convert("RGB" if channels == 3 else "L"), (width, height))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise BadInputError(f"cannot read the image {path}: {error}.") from error
    return torch.from_numpy(np.array(image)).reshape(height, width, channels) / 255
