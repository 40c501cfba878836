"""What a rule may ask about the model around a node."""

import operator
from collections.abc import Container, Iterable, Iterator
from typing import Any, Generic, Self

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg
from typing_extensions import TypeVar

from core_dimorder.graph import aliasing, all_nodes, operator_of, reachable
from core_dimorder.graph.drafts import Draft, ProgramDraft
from core_dimorder.graph.walk import inlined_graphs
from core_dimorder.rules.budget import Budget
from core_dimorder.rules.scope import Scope

#: A backend's description of the hardware that a model is lowered for.
Target = TypeVar("Target", default=object, covariant=True)


class Context(Generic[Target]):
    """What a rule may ask about the model, and about the `target` that it is lowered for.

    Each backend has one class that describes its hardware, and its rules take a
    `Context[ThatClass]`. `target` is None if the caller of `apply_rules` named no hardware.

    Answers are kept until a rewrite outdates them, so asking at every node takes linear time.
    """

    def __init__(self, draft: Draft, target: Target | None, scope: Scope | None = None) -> None:
        self._draft = draft
        scope = scope or Scope()
        #: The driver refuses a rewrite whose constants exceed this. A rule may ask beforehand.
        self.budget = Budget(draft, scope)
        self._variables = scope.variables(draft)
        self.target: Target | None = target
        #: For a rule's own notes. It is emptied before each sweep over the graph.
        self.memo: dict[object, Any] = {}
        self.has_writes = any(map(aliasing.written_by, all_nodes(draft.root)))
        self._verdicts: dict[Node, bool] = {}
        self._values: dict[Node, Any] = {}

    @classmethod
    def of(cls, program: ExportedProgram, target: Target | None = None) -> Self:
        """A context for `program`'s own nodes, to ask a rule about them without rewriting."""
        return cls(ProgramDraft(program, in_place=True), target)

    def is_written(self, node: Node, after: Node | None = None) -> bool:
        """Whether `node`'s memory is written in place, at all or `after` a given node."""
        return self.has_writes and aliasing.is_written(node, after)

    def in_control_flow(self, node: Node) -> bool:
        """Whether `node` is in a branch or a loop. An autocast or `no_grad` region is neither."""
        root = self._draft.root
        return node.graph is not root.graph and node.graph not in inlined_graphs(root)

    def stored(self, node: Node) -> Tensor | None:
        """The weight, buffer or literal that `node` itself reads, if it is constant."""
        return self._draft.stored(node) if self.is_constant(node) else None

    def is_constant(self, node: object) -> bool:
        """Whether `node` has the same value on every run. This does not compute the value.

        Weights, buffers that no method writes, and whatever is computed from those and from
        literals alone are constant. Inside a subgraph, its operands are not.
        """
        if not isinstance(node, Node):
            return False
        for step in _operands_first(node, self._verdicts):
            self._verdicts[step] = (
                (_is_deterministic(step) or self._draft.stored(step) is not None)
                and all(self._verdicts[operand] for operand in step.all_input_nodes)
                and not (self.is_written(step) or step in self._variables)
            )
        return self._verdicts[node]

    def constant(self, node: object) -> Tensor | None:
        """The value of `node` if it `is_constant` and a tensor, or None. Do not write to it."""
        if not (isinstance(node, Node) and self.is_constant(node)):
            return None
        for step in _operands_first(node, self._values):
            self._values[step] = self._evaluate(step)
        value = self._values[node]
        return value if isinstance(value, Tensor) else None

    def why_variable(self, node: Node) -> str | None:
        """Why `node` may be a buffer that another method writes, or a view of one."""
        viewed = reachable([node], aliasing.viewed_by) if self._variables else ()
        return next(filter(None, map(self._variables.get, viewed)), None)

    def _evaluate(self, node: Node) -> Any:
        if not callable(node.target):
            return self._draft.stored(node)
        args, kwargs = map_arg((node.args, node.kwargs), self._values.__getitem__)
        with torch.no_grad():
            return node.target(*args, **kwargs)

    def _update(self, changed: Iterable[Node]) -> None:
        """The driver's call after a rewrite: forget what followed from the `changed` nodes."""
        changed = list(changed)
        self.has_writes = self.has_writes or any(map(aliasing.written_by, changed))
        for node in list(reachable(changed, lambda n: n.users if n in self._verdicts else ())):
            self._values.pop(node, None)
            self._verdicts.pop(node, None)


def _operands_first(node: Node, known: Container[Node]) -> Iterator[Node]:
    """`node` and what it is computed from, less the `known`. The caller makes each one known."""
    pending = [node]
    while pending:
        if missing := [each for each in pending[-1].all_input_nodes if each not in known]:
            pending += missing
        elif (step := pending.pop()) not in known:
            yield step


def _is_deterministic(node: Node) -> bool:
    if (target := operator_of(node)) is not None:
        return torch.Tag.nondeterministic_seeded not in target.tags
    return node.target is operator.getitem
