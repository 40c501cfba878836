"""Vision models of transformers, from the Hugging Face hub or a folder. None of their code runs."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from PIL import Image
from torch import Tensor, nn

from lowerbench._upstream import pytree
from lowerbench.errors import BadInputError, root_cause
from lowerbench.models import download
from lowerbench.models.model import IMAGENET, Call, Model, Normalization
from lowerbench.models.seeding import seeded_note
from lowerbench.settings import Settings

_NO_CODE: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
# There are no seeded weights to fall back on, so the hub gets longer to answer.
_PATIENCE_SECONDS = 30
# For a processor that keeps an image's size.
_SIDE = 224


class Outputs(nn.Module):
    """Gives a plain tuple, which a `.pte` can return, in place of a `ModelOutput`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, ...]:
        leaves = pytree.tree_leaves(self.model(pixel_values=pixel_values))
        return tuple(leaf for leaf in leaves if isinstance(leaf, Tensor))


def find(name: str, settings: Settings) -> Path:
    """The folder of a model, which is downloaded if need be."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    try:
        validate_repo_id(name)
    except HFValidationError:
        raise BadInputError(f"{name} is neither a folder nor a name like OWNER/MODEL.") from None
    if not settings.pretrained:
        if (cached := download.cached(name, "config.json")) is None:
            raise BadInputError(
                f"{name} is not on this machine, and --no-pretrained downloads nothing."
            )
        return cached.parent
    try:
        return download.hub_model(name, _PATIENCE_SECONDS)
    except download.DownloadError as error:
        raise BadInputError(f"{name} is no folder, and cannot be downloaded: {error}") from None


def load(name: str, settings: Settings) -> Model:
    folder = find(name, settings)
    config = _configuration(folder)
    architecture = _architecture(config)
    if not settings.pretrained:
        module, notes = architecture(config), [seeded_note()]
    else:
        module, notes = _pretrained(architecture, config, folder)
    preprocess = _preprocessing(folder)
    if preprocess is None:
        size = getattr(config, "image_size", None) or _SIDE
        sides = (size, size) if isinstance(size, int) else size
        example = torch.zeros(1, getattr(config, "num_channels", 3), *sides)
        normalization = IMAGENET
        notes.append("It has no preprocessor_config.json, so it gets ImageNet's normalization.")
    else:
        example, normalization = _probe(preprocess)
    return Model(
        Outputs(module).eval(),
        Call((example,), {}),
        normalization=normalization,
        preprocess=preprocess,
        seeded=not settings.pretrained,
        notes=notes,
    )


def load_or_seed(
    name: str, settings: Settings, side: int, architecture: str, **config: Any
) -> Model:
    """The published model if it can be had, and else the same architecture with seeded weights."""
    note = seeded_note()
    if settings.pretrained:
        try:
            return load(str(download.hub_model(name)), settings)
        except download.DownloadError as error:
            note = seeded_note(error)
    build = getattr(transformers, architecture)
    module = Outputs(build(build.config_class(**config))).eval()
    example = Call((torch.zeros(1, 3, side, side),), {})
    return Model(module, example, normalization=IMAGENET, seeded=True, notes=[note])


def _configuration(folder: Path) -> Any:
    try:
        fields = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise BadInputError(f"cannot read its config.json: {root_cause(error)}") from None
    if not isinstance(fields, dict) or fields.get("model_type") not in transformers.CONFIG_MAPPING:
        needs_code = isinstance(fields, dict) and "auto_map" in fields
        raise BadInputError(
            "it needs code from its repository, which lowerbench does not run. If you trust that "
            "code, load the model in a FILE.py of your own."
            if needs_code
            else f"transformers {transformers.__version__} does not know its model_type."
        )
    # These may name a kernel to fetch from the hub, and that is code too.
    kernels = ("attn_implementation", "experts_implementation")
    return transformers.AutoConfig.from_pretrained(folder, **_NO_CODE, **dict.fromkeys(kernels))


def _architecture(config: Any) -> Any:
    """The class that the weights were saved from, with its head."""
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    found: Any = next(filter(None, named), None) or transformers.MODEL_MAPPING[type(config)]
    if transformers.PreTrainedModel not in getattr(found, "__mro__", ()):
        raise BadInputError("its config.json names no one architecture of transformers.")
    if found.main_input_name != "pixel_values":
        raise BadInputError(
            f"{found.__name__} takes {found.main_input_name}, and hf: is for models that take an "
            "image. Load it in a FILE.py of your own."
        )
    return found


def _pretrained(architecture: Any, config: Any, folder: Path) -> tuple[nn.Module, list[str]]:
    module, loading = architecture.from_pretrained(
        folder, config=config, dtype=torch.float32, output_loading_info=True, **_NO_CODE
    )
    if missing := sorted(loading["missing_keys"]):
        return module, [f"{len(missing)} weights are not in its files, such as {missing[0]}."]
    return module, []


def _preprocessing(folder: Path) -> Callable[[Image.Image], Tensor] | None:
    if not any(folder.glob("*processor_config.json")):
        return None
    processor = transformers.AutoImageProcessor.from_pretrained(folder, **_NO_CODE)

    def preprocess(image: Image.Image) -> Tensor:
        pixels: Tensor = processor(images=image, return_tensors="pt")["pixel_values"]
        return pixels.float()

    return preprocess


def _probe(preprocess: Callable[[Image.Image], Tensor]) -> tuple[Tensor, Normalization]:
    """The input for a square image, and what the processor does to colours, for other sizes."""
    colours = ("black", "white", "red")
    pictures = [preprocess(Image.new("RGB", (_SIDE, _SIDE), colour)) for colour in colours]
    black, white, red = (picture.flatten(0, -3)[:3, 0, 0] for picture in pictures)
    std = 1 / (white - black)
    is_bgr = bool((red - black).argmax() == 2)
    return pictures[0], Normalization((-black * std).tolist(), std.tolist(), is_bgr)
