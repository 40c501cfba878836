"""Everything about a model that all its lowerings share."""

import contextlib
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType, SimpleNamespace
from typing import Any, cast

import torch
from torch.export import ExportedProgram
from torch.fx.traceback import annotate_fn

from lowerbench._upstream import schema_name
from lowerbench.errors import BadInputError, cause_at_users_line
from lowerbench.execution.dim_orders import convert_weights, to_channels_last
from lowerbench.models.model import Call, Model, Observed, Recipe, observe
from lowerbench.models.samples import Samples, make_samples, reshape_example
from lowerbench.models.seeding import seed_weights
from lowerbench.models.sizes import export_like, other_sizes
from lowerbench.settings import Settings

# The standard library, torch, and the calls that lead from this package into the model.
_PLUMBING = re.compile(r"^<|/python[\d.]+t?/(?!site-|dist-)|/torch/|/lowerbench/.*/(model|subject)")


@dataclass(frozen=True, eq=False)
class Subject:
    """An exported model, with the inputs to try it on and what PyTorch gives for them."""

    program: ExportedProgram
    compared: Sequence[Call]
    calibrating: Sequence[Call]
    #: What the model did on the `compared` calls, made in turn.
    eager: Sequence[Observed]
    #: How many calls at the end of `compared` try other sizes of a dynamic model.
    resized: int
    recipe: Recipe
    #: Whether the model did the same on every input that was tried.
    is_constant: bool = False

    @property
    def example(self) -> Call:
        return self.compared[0]

    @property
    def is_quantized(self) -> bool:
        names = map(schema_name, self.program.graph.nodes)
        return any(name.startswith("quantized_decomposed::") for name in names)


def prepare(model: Model, settings: Settings) -> Subject:
    return export(model, *run_eagerly(model, settings), settings)


def run_eagerly(model: Model, settings: Settings) -> tuple[Samples, list[Observed]]:
    """Fit `model` to the settings. Returns its samples, and what it does on those compared."""
    # The script may have asked for more, and a thread pool does not survive a fork.
    torch.set_num_threads(1)
    model.example = reshape_example(model.example, settings.input_shapes)
    samples = make_samples(model, settings)
    if settings.channels_last:
        converted = {id(call): call.map(to_channels_last) for call in samples.distinct}
        samples = Samples(*([converted[id(call)] for call in calls] for calls in samples))
        convert_weights(model.module)
    try:
        if model.seeded:
            seed_weights(model.module, samples.distinct)
        return samples, observe(model.module, samples.compared)
    except Exception as error:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in samples.compared[0].tensors())
        raise BadInputError(
            f"the model fails in PyTorch on inputs of shape {shapes}: {cause_at_users_line(error)}"
        ) from error


def export(model: Model, samples: Samples, eager: list[Observed], settings: Settings) -> Subject:
    example, program = samples.compared[0], model.program
    if program is None:
        _keep_helpers_lines(model.module, example)
        program = torch.export.export(model.module, *example, dynamic_shapes=model.dynamic_shapes)
    elif settings.channels_last:
        program = export_like(program, model.module, example)
    resized = other_sizes(program, model.module, example)
    compared = [*samples.compared, *resized]
    if resized:
        eager = observe(model.module, compared)
    is_constant = _ignores_its_inputs(model.module, samples)
    return Subject(
        program, compared, samples.calibrating, eager, len(resized), model.recipe, is_constant
    )


def _keep_helpers_lines(module: torch.nn.Module, example: Call) -> None:
    """Export records only frames that are named `forward`, or whose function has been annotated."""
    called: set[CodeType] = set()
    before = sys.getprofile()
    sys.setprofile(lambda frame, *_: called.add(frame.f_code))
    try:
        observe(module, [example])
    finally:
        sys.setprofile(before)
    for code in called:
        if not _PLUMBING.search(code.co_filename):
            annotate_fn({})(cast(Any, SimpleNamespace(__code__=code)))


def _ignores_its_inputs(module: torch.nn.Module, samples: Samples) -> bool:
    """The samples may only shuffle the example's values, so other values are tried too."""
    example, *others = samples.distinct
    others += [
        example.map(lambda x: x * 3 + 1 if x.is_floating_point() else torch.ones_like(x)),
        example.map(torch.zeros_like),
    ]
    first = _values(*observe(module, [example]))
    for call in others:
        # A made-up input may be outside the model's domain. One may show only in the next call.
        with contextlib.suppress(Exception):
            for values in map(_values, observe(module, [call, example])):
                if len(values) != len(first) or not all(map(torch.equal, values, first)):
                    return False
    return bool(example.tensors())


def _values(seen: Observed) -> list[torch.Tensor]:
    leaves = (*seen.outputs, *seen.written.values())
    return [torch.as_tensor(x) for x in leaves if isinstance(x, torch.Tensor | int | float)]
