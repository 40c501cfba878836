"""Models from torchvision and timm, with pretrained weights if they can be had."""

import inspect
import threading
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import timm
import torch
import torchvision
from torch import nn

from lowerbench.errors import root_cause, unknown
from lowerbench.models.model import Call, Model, Normalization
from lowerbench.settings import Settings

# The hubs' clients retry for minutes, so a short request goes first.
_PROBE_SECONDS = 5
_VIDEO_FRAMES = 16


def timm_name(name: str) -> str:
    tagged = timm.list_pretrained()
    known = {known.lower(): known for known in (*timm.list_models(), *tagged)}
    if name.lower() not in known:
        raise unknown("timm model", name, known.values())
    return str(known[name.lower()])


def torchvision_name(name: str) -> str:
    if name.lower() not in (known := torchvision.models.list_models()):
        raise unknown("torchvision model", name, known)
    return name.lower()


def load_timm(name: str, settings: Settings) -> Model:
    name = timm_name(name)
    config = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    shape = settings.input_shapes[0] if settings.input_shapes else (1, *config.input_size)
    is_resized = config.fixed_input_size and settings.input_shapes
    options: dict[str, Any] = {"img_size": shape[-2:]} if is_resized else {}

    repository, file = config.hf_hub_id, config.hf_hub_filename or "model.safetensors"
    cached = huggingface_hub.try_to_load_from_cache(repository, file) if repository else None
    # A cached file is named, so that timm does not ask the hub about it again.
    overlay = {"file": cached, "custom_load": False} if isinstance(cached, str) else None

    def reach() -> None:
        if not repository:
            _reach_url(config.url[0] if isinstance(config.url, tuple) else config.url)
        elif not overlay:
            url = huggingface_hub.hf_hub_url(repository, file)
            huggingface_hub.get_hf_file_metadata(url, timeout=_PROBE_SECONDS)

    def build(pretrained: bool) -> nn.Module:
        module: nn.Module = timm.create_model(
            name, pretrained=pretrained, pretrained_cfg_overlay=overlay, **options
        )
        return module

    example = Call((torch.zeros(shape),), {})
    return _model(build, reach, example, Normalization(config.mean, config.std), settings)


def load_torchvision(name: str, settings: Settings) -> Model:
    builder = torchvision.models.get_model_builder(name)
    weights = torchvision.models.get_model_weights(name).DEFAULT
    transforms = weights.transforms()
    family = builder.__module__.split(".")[2]
    size = (list(getattr(transforms, "crop_size", [224])) * 2)[:2]
    shape = (1, 3, _VIDEO_FRAMES, *size) if family == "video" else (1, 3, *size)
    arguments: tuple[Any, ...] = (torch.zeros(shape),)
    if family == "detection":
        arguments = ([torch.zeros(shape[1:])],)
    elif family == "optical_flow":
        arguments += (torch.rand(shape),)

    def build(pretrained: bool) -> nn.Module:
        # A backbone has weights of its own, which would be downloaded too.
        has_backbone = "weights_backbone" in inspect.signature(builder).parameters
        options = {"weights_backbone": None} if has_backbone else {}
        module: nn.Module = builder(weights=weights if pretrained else None, **options)
        return module

    normalization = Normalization()
    if hasattr(transforms, "mean"):
        normalization = Normalization(transforms.mean, transforms.std)
    example = Call(arguments, {})
    return _model(build, lambda: _reach_url(weights.url), example, normalization, settings)


def _model(
    build: Callable[[bool], nn.Module],
    reach: Callable[[], None],
    example: Call,
    normalization: Normalization,
    settings: Settings,
) -> Model:
    why = "as --no-pretrained asks"
    if settings.pretrained:
        try:
            _within(_PROBE_SECONDS, reach)
            return Model(build(True).eval(), example, normalization=normalization)
        except Exception as error:
            why = f"since pretrained ones could not be downloaded ({root_cause(error)[:120]})"
    note = f"The weights are seeded, with calibrated batch norms, {why}."
    return Model(build(False), example, normalization=normalization, seeded=True, notes=[note])


def _reach_url(url: str | None) -> None:
    if not url:
        raise LookupError("none are published")
    if not Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2]).is_file():
        request = urllib.request.Request(url, method="HEAD", headers={"User-Agent": "lowerbench"})
        urllib.request.urlopen(request, timeout=_PROBE_SECONDS).close()


def _within(seconds: float, function: Callable[[], None]) -> None:
    """A socket's timeout covers neither the name lookup nor a client's retries."""
    outcome: list[Exception | None] = []

    def call() -> None:
        try:
            function()
            outcome.append(None)
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    thread.join(seconds)
    error = outcome[0] if outcome else TimeoutError(f"no answer in {seconds:g} s")
    if error is not None:
        raise error
