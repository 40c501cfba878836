"""What the rules must know about a whole model, of which they see one method at a time."""

import numbers
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from core_dimorder.graph.drafts import ADDED, Draft, ProgramDraft
from core_dimorder.graph.state import written_buffers


@dataclass
class Scope:
    """The methods of one model that are known so far, and the user's limits on the rules.

    Our entry point names every method at the start. Stock's shows a partitioner one at a time, so
    a method that is still to come may write any buffer.
    """

    #: The bytes that the rules may add to the program, or None for the default of `Budget`.
    max_growth: float | None = None
    #: The user's word on whether the buffers that a method only reads are constants.
    constant_buffers: bool | None = None
    #: Whether stock, too, would store this buffer in a delegate and miss any write to it.
    stock_stores: Callable[[Node], bool] = lambda buffer: True
    #: Whether no method is still to come.
    is_complete: bool = True
    #: The methods other than the one in hand, with the rules applied if they have had their turn.
    others: list[ExportedProgram] = field(default_factory=list)
    #: The tensors that the methods store before any rule runs.
    original: list[Tensor] = field(default_factory=list)
    #: What rewrites have added besides tensors.
    extra_bytes: int = 0
    _written: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        limit = self.max_growth
        if limit is not None and not (isinstance(limit, numbers.Real) and limit >= 0):
            raise ValueError(f"max_growth is a number of bytes, or math.inf. Got {limit!r}.")

    def add(self, methods: Iterable[ExportedProgram]) -> None:
        for program in methods:
            self.others.append(program)
            self.original += ProgramDraft(program, in_place=True).tensors()
            self._written |= written_buffers(program)

    def take(self, program: ExportedProgram) -> None:
        """Make `program` the method in hand. The caller puts its rewritten form among `others`."""
        if program not in self.others:
            self.is_complete = self.is_complete and bool(self.others)  # Unless it was announced.
            self.add([program])
        self.others.remove(program)

    def variables(self, draft: Draft) -> dict[Node, str]:
        """The buffers of `draft` that another method may write, each with the reason."""
        found = {}
        for node, name in draft.buffers().items():
            if ADDED in name and name not in self._written:  # A quantizer's rule folded it.
                continue
            if name in self._written or self.constant_buffers is False:
                found[node] = f"a method may write the buffer {name}"
            elif not (self.is_complete or self.constant_buffers or self.stock_stores(node)):
                found[node] = (
                    f"another method might write the buffer {name}. If none does, lower with "
                    "core_dimorder.to_edge_transform_and_lower, or pass constant_buffers=True"
                )
        return found
