"""What a rule is, and the answers that it can give."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Generic

from torch import Tensor
from torch.fx import Node
from typing_extensions import TypeVar

from core_dimorder._upstream import OpOverload, OpOverloadPacket
from core_dimorder.graph import operator_of
from core_dimorder.rules.context import Context

Replacement = Node | Tensor | partial[Any]
_Target = TypeVar("_Target", default=object, contravariant=True)


@dataclass(frozen=True)
class Rewrite:
    """Replace each node in `replacements`, in order, and report `reason` once.

    A node is replaced by one of:

    - another node, which its users then read;
    - a tensor, which becomes a constant (an `nn.Parameter` stays trainable);
    - `functools.partial(function, ...)`, where `function` is plain torch code that the driver
      traces. Among its arguments, nodes stand for their values and tensors become constants.

    A replacement has the shape and dtype of its node, and reads only that node or earlier ones.
    Its strides may differ: the driver adapts the nodes that follow.
    New nodes take their module path and source line from the node they replace, or from `origin`.

    `constants` maps a (user, operand) pair to the tensor that this user alone reads from now on.
    The user itself stays, with its name and metadata, so it may be an in-place operator.
    """

    reason: str
    replacements: Mapping[Node, Replacement]
    constants: Mapping[tuple[Node, Node], Tensor] = field(default_factory=dict)
    origin: Node | None = None
    #: The cycles that this saves, as the backend's compiler estimates them.
    cycles: int | None = None
    #: A backend's annotations for each new node, which join its `meta["custom"]`.
    custom: Mapping[str, Any] = field(default_factory=dict)
    #: Replaced nodes that may get another shape, because all their readers are replaced too.
    reshaped: Collection[Node] = ()
    #: Nodes to erase once nothing reads them, even if they write in place or assert something.
    removed: Collection[Node] = ()
    #: Whether the program is wrong or fails without this. Such a rewrite is made at any size.
    is_needed: bool = False
    #: Whether this changes the model's results on purpose. Any other that does so is dropped.
    changes_values: bool = False
    #: What this adds to the program besides its tensors, such as an NPU's commands.
    extra_bytes: int = 0


@dataclass(frozen=True)
class Refusal:
    """The node is one that the rule exists for, but `reason` stands in the way."""

    reason: str


@dataclass(frozen=True)
class Rule(Generic[_Target]):
    """A named check of every node that calls one of `operators`.

    `check` may read the node's neighbours, and changes nothing. It returns None to pass the node
    by. It must pass by its own result, or the driver would never finish. A packet among the
    operators, such as `aten.neg`, stands for all its overloads, and None for every operator.
    """

    name: str
    operators: Collection[object] | None
    check: Callable[[Node, Context[_Target]], Rewrite | Refusal | None]
    #: Whether the program is right without this rule. If so, its exceptions end no lowering.
    is_optional: bool = False

    def matches(self, node: Node) -> bool:
        """Whether `node` calls one of `operators`, in its ATen or its Edge form."""
        if node.op != "call_function":
            return False
        return self.operators is None or (operator_of(node) or node.target) in self._overloads

    @cached_property
    def _overloads(self) -> set[object]:
        found: set[object] = set()
        single = isinstance(self.operators, OpOverload | OpOverloadPacket | str)
        for operator in [self.operators] if single else self.operators or ():
            if isinstance(operator, OpOverloadPacket):
                found.update(getattr(operator, name) for name in operator.overloads())
            elif callable(operator):
                found.add(operator)
            else:
                raise TypeError(
                    f"Rule {self.name!r} lists {operator!r}, which is not an operator. "
                    "List operators such as torch.ops.aten.neg.default."
                )
        return found


def optional(*rules: Rule[Any]) -> tuple[Rule[Any], ...]:
    """`rules`, each marked as one that a program is right without."""
    return tuple(replace(each, is_optional=True) for each in rules)
