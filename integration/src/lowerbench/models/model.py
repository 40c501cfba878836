"""A model as a source gives it, and the ways to call one."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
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

    def swap(self, old: Tensor, new: Tensor) -> "Call":
        return self.map(lambda tensor: new if tensor is old else tensor)


class Normalization(NamedTuple):
    """Per channel, for pixels from 0 to 1. With `bgr`, blue is the first channel."""

    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    bgr: bool = False


IMAGENET = Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@dataclass
class Model:
    """`normalization` is set if the model is known to take photographs; then `example` is only a
    shape. `seeded` asks for weights to be made up. `program` is set if it is already exported.
    """

    module: nn.Module
    example: Call
    dynamic_shapes: Any = None
    program: ExportedProgram | None = None
    normalization: Normalization | None = None
    seeded: bool = False
    notes: list[str] = field(default_factory=list)


def evaluate(module: nn.Module, calls: Sequence[Call]) -> list[list[Any]]:
    """Each call's flat outputs. Afterwards the module's buffers are as before."""
    with restoring_buffers(module):
        return call_each(module, calls)


@torch.no_grad()
def call_each(module: nn.Module, calls: Sequence[Call]) -> list[list[Any]]:
    outputs = []
    for call in calls:
        args, kwargs = call.map(_copy)
        leaves = pytree.tree_leaves(module(*args, **kwargs))
        outputs.append(pytree.tree_map_only(Tensor, Tensor.clone, leaves))
    return outputs


@contextlib.contextmanager
def restoring_buffers(module: nn.Module) -> Iterator[None]:
    """Undo what a model with state does to itself, so that every run starts from the same one."""
    saved = [
        (owner, name, buffer, buffer.clone())
        for owner in module.modules()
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
