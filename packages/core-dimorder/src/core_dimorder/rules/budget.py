"""One limit on how much all rules together may add to a program's size."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property

from torch import Tensor
from torch.fx import Node

from core_dimorder.graph import is_dequantize, reachable
from core_dimorder.graph.drafts import Draft, ProgramDraft, digest
from core_dimorder.rules.scope import Scope

SHARE = 0.1
ALLOWANCE = 256 * 1024
# New operators take bytes too. This part of the default limit is kept for them.
_FOR_OPERATORS = 0.125

# A tensor's digest and its size. A `.pte` stores equal tensors once, whichever methods read them.
_Key = tuple[str, int]


class Budget:
    """Counts the bytes that a model stores in all its methods, as the rules change one of them."""

    def __init__(self, draft: Draft, scope: Scope) -> None:
        self._draft, self._scope = draft, scope
        self._own = draft.tensors()
        self._spent = scope.extra_bytes

    @cached_property
    def _held(self) -> Counter[_Key]:
        others = (ProgramDraft(program, in_place=True).tensors() for program in self._scope.others)
        return self._count([*self._own, *(tensor for method in others for tensor in method)])

    @cached_property
    def _original_size(self) -> int:
        return sum(size for _, size in self._count(self._scope.original or self._own))

    @cached_property
    def limit(self) -> float:
        if self._scope.max_growth is not None:
            return self._scope.max_growth
        # A quantizer and then a partitioner run rules on a quantized model, so each gets a part.
        is_program = isinstance(self._draft, ProgramDraft)
        if is_program and not any(map(is_dequantize, self._draft.root.graph.nodes)):
            limit = SHARE * self._original_size + ALLOWANCE
        else:  # A quantizer's floats will take a quarter of their bytes.
            limit = SHARE / 2 * self._original_size + ALLOWANCE * (0.75 if is_program else 1)
        return limit * (1 - _FOR_OPERATORS)

    @cached_property
    def _spare_at_first(self) -> float:
        return self.limit - sum(size for _, size in self._held) + self._original_size

    @property
    def spare(self) -> float:
        """The bytes that the rules may still add."""
        return max(self._spare_at_first - self._spent, 0)

    def why_not(self, growth: int) -> str | None:
        """Why the program cannot grow by that many bytes, if it cannot."""
        if growth <= 0 or growth <= self.spare:
            return None
        return (
            f"it would add {growth:,} bytes to the program, and the rules have {self.spare:,.0f} "
            "left. Give the partitioner or quantizer a larger max_growth to allow it"
        )

    def spend(
        self, added: Iterable[Tensor], freed: Iterable[Tensor], extra: int = 0, *, force: bool
    ) -> str | None:
        """Account for an exchange of tensors, or unless `force`, say why it does not fit."""
        change = self._count(added)
        change.subtract(self._count(freed))
        held, spare = self._held, self.spare
        growth = sum(key[1] * ((held[key] + n > 0) - (held[key] > 0)) for key, n in change.items())
        growth += extra
        if growth > spare and not force:
            return self.why_not(growth)
        held.update(change)
        self._spent += growth
        return None

    def _count(self, tensors: Iterable[Tensor]) -> Counter[_Key]:
        return Counter((digest(each), each.numel() * each.element_size()) for each in tensors)


def unused_after(removed: Iterable[Node], read: Iterable[Node] = ()) -> Iterator[Node]:
    """`removed`, and all that only those nodes needed, given that new ones will `read` some."""
    gone, needed = set(removed), set(read)

    def orphans(node: Node) -> list[Node]:
        found = [n for n in node.all_input_nodes if n not in needed and gone.issuperset(n.users)]
        gone.update(found)
        return found

    return reachable(list(gone), orphans)
