"""Everything about a model that all its lowerings share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ShapesCollection

from lowerbench._upstream import schema_name
from lowerbench.errors import BadInputError, cause_at_users_line
from lowerbench.execution.layouts import convert_weights, to_channels_last
from lowerbench.models import files, libraries, zoo
from lowerbench.models.model import Call, Model, evaluate
from lowerbench.models.samples import make_samples, reshape_example
from lowerbench.models.seeding import seed_weights
from lowerbench.models.sources import Source
from lowerbench.settings import Settings


@dataclass(frozen=True)
class Subject:
    """All the `samples` calibrate. `eager` holds the outputs for the first few, to compare."""

    program: ExportedProgram
    samples: Sequence[Call]
    eager: Sequence[Sequence[Any]]

    @property
    def compared(self) -> Sequence[Call]:
        return self.samples[: len(self.eager)]

    @property
    def is_quantized(self) -> bool:
        names = map(schema_name, self.program.graph.nodes)
        return any(name.startswith("quantized_decomposed::") for name in names)


def members(source: Source) -> list[Source]:
    """The single models that `source` stands for. Raises BadInputError if there is none."""
    match source.kind:
        case "zoo":
            return [replace(source, name=name) for name in zoo.select(source.name)]
        case "timm":
            return [replace(source, name=libraries.timm_name(source.name))]
        case "torchvision":
            return [replace(source, name=libraries.torchvision_name(source.name))]
        case "script":
            return files.script_members(source)
        case "saved":
            load(source, Settings())
            return [source]


def load(source: Source, settings: Settings) -> Model:
    torch.manual_seed(0)
    match source.kind:
        case "zoo":
            return zoo.load(source.name)
        case "timm":
            return libraries.load_timm(source.name, settings)
        case "torchvision":
            return libraries.load_torchvision(source.name, settings)
        case "script":
            return files.load_script(source, settings)
        case "saved":
            assert source.path is not None
            return files.load_saved(source.path)


def run_eagerly(model: Model, settings: Settings) -> tuple[list[Call], list[list[Any]]]:
    """Fit `model` to the settings. Returns its samples, and the outputs for those compared."""
    # The script may have asked for more, and a thread pool does not survive a fork.
    torch.set_num_threads(1)
    model.example = reshape_example(model.example, settings.input_shapes)
    samples = make_samples(model, settings)
    if settings.channels_last:
        samples = [call.map(to_channels_last) for call in samples]
        convert_weights(model.module)
    try:
        if model.seeded:
            seed_weights(model.module, samples)
        return samples, evaluate(model.module, samples[: settings.samples])
    except Exception as error:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in samples[0].tensors())
        raise BadInputError(
            f"the model fails in PyTorch on inputs of shape {shapes}: {cause_at_users_line(error)}"
        ) from error


def export(model: Model, example: Call, settings: Settings) -> ExportedProgram:
    if model.program is None:
        return torch.export.export(model.module, *example, dynamic_shapes=model.dynamic_shapes)
    if settings.channels_last:
        return export_like(model.program, model.module, example)
    return model.program


def export_like(program: ExportedProgram, module: nn.Module, example: Call) -> ExportedProgram:
    """Export `module`, which was made from `program`, with the same dynamic sizes."""
    placeholders = program.graph.find_nodes(op="placeholder")
    traced = [
        node.meta["val"]
        for node in placeholders
        if node.name in program.graph_signature.user_inputs
        and isinstance(node.meta.get("val"), Tensor)
    ]
    shapes = ShapesCollection()
    for tensor, fake in zip(example.tensors(), traced, strict=True):
        shapes[tensor] = {
            axis: _dynamic(program.range_constraints[size.node.expr])
            for axis, size in enumerate(fake.shape)
            if isinstance(size, torch.SymInt) and size.node.expr in program.range_constraints
        }
    return torch.export.export(module, *example, dynamic_shapes=shapes)


def _dynamic(bounds: Any) -> Any:
    upper = int(bounds.upper) if bounds.upper.is_Integer else None
    return Dim.AUTO(min=int(bounds.lower), max=upper)
