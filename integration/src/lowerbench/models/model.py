"""A model as a source gives it, and the ways to call one."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.export import ExportedProgram

from lowerbench._upstream import pytree


class Call(NamedTuple):
    """One set of inputs."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def leaves(self) -> list[Any]:
        """The inputs in the order that a `.pte` takes them."""
        return pytree.tree_leaves((self.args, self.kwargs))

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves() if isinstance(leaf, Tensor)]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Call":
        return Call(*pytree.tree_map_only(Tensor, change, (self.args, self.kwargs)))

    def with_leaves(self, leaves: Iterable[Any]) -> "Call":
        return Call(*pytree.tree_unflatten(leaves, pytree.tree_structure((self.args, self.kwargs))))

    def swap(self, old: Tensor, new: Tensor) -> "Call":
        return self.map(lambda tensor: new if tensor is old else tensor)


class Normalization(NamedTuple):
    """Per channel, for pixels from 0 to 1. With `bgr`, blue is the first channel."""

    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    bgr: bool = False


IMAGENET = Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@dataclass(frozen=True)
class Recipe:
    """The user's own way to lower. Each function takes the target's name first.

    `quantizer` and `partitioner` also take the variant's own, or None if the target has none. They
    return another, or None to keep that one with whatever they changed in it.
    """

    quantizer: Callable[[str, Any], Any] | None = None
    partitioner: Callable[[str, Any], Any] | None = None
    passes: Callable[[str], Sequence[Any] | None] | None = None


class Observed(NamedTuple):
    """What one call did: its flat outputs, and the inputs that it changed, by their position."""

    outputs: list[Any]
    written: dict[int, Tensor]


@dataclass
class Model:
    """A model as its source gives it."""

    module: nn.Module
    example: Call
    dynamic_shapes: Any = None
    #: Set if the model came already exported.
    program: ExportedProgram | None = None
    #: Set if the model is known to take photographs. `example` then gives only their shape.
    normalization: Normalization | None = None
    #: Whether its weights must still be made up.
    seeded: bool = False
    notes: list[str] = field(default_factory=list)
    #: A published model's own way from a picture to its input.
    preprocess: Callable[[Image], Tensor] | None = None
    recipe: Recipe = field(default_factory=Recipe)


def evaluate(module: nn.Module, calls: Sequence[Call]) -> list[list[Any]]:
    """Each call's flat outputs. Afterwards the module's buffers are as before."""
    return [seen.outputs for seen in observe(module, calls)]


def observe(module: nn.Module, calls: Sequence[Call]) -> list[Observed]:
    """Make the calls in turn, so that state carries over. Afterwards it is as before."""
    with restoring_buffers(module):
        return [call_once(module, call) for call in calls]


@torch.no_grad()
def call_once(module: nn.Module, call: Call) -> Observed:
    given = call.map(_copy)
    leaves = pytree.tree_leaves(module(*given.args, **given.kwargs))
    written = {
        position: after
        for position, (before, after) in enumerate(zip(call.leaves(), given.leaves(), strict=True))
        if isinstance(after, Tensor) and not torch.allclose(before, after, 0, 0, equal_nan=True)
    }
    return Observed(pytree.tree_map_only(Tensor, Tensor.clone, leaves), written)


@contextlib.contextmanager
def restoring_buffers(module: nn.Module, but: Any = ()) -> Iterator[None]:
    """Undo what a model with state does to itself, so that every run starts from the same one.

    Modules of the types `but` keep what they learn.
    """
    saved = [
        (owner, name, buffer, buffer.clone())
        for owner in module.modules()
        if not isinstance(owner, but)
        for name, buffer in owner.named_buffers(recurse=False)
    ]
    try:
        yield
    finally:
        for owner, name, buffer, value in saved:
            if not torch.equal(buffer, value):
                buffer.data = value
            setattr(owner, name, buffer)


def _copy(tensor: Tensor) -> Tensor:
    """A copy with the very same strides, which `clone` keeps only for dense tensors."""
    return tensor.new_empty(0).set_(
        tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )
