"""The base that lets any partitioner or quantizer run rules and keep findings.

class MyPartitioner(RulePartitioner, StockPartitioner):
    RULES = (MY_RULE,)
"""

import uuid
from collections.abc import Iterable
from typing import Any, ClassVar

from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram
from torch.fx import GraphModule

from core_dimorder.findings import Finding
from core_dimorder.graph import graph_modules
from core_dimorder.rules.driver import apply_rules
from core_dimorder.rules.rule import Rule
from core_dimorder.versions import require_hooks

# Marks the output node of a program with the rewrites that made it. The mark survives `to_edge`.
_TICKETS = "core_dimorder.tickets"
_IS_BODY = "core_dimorder.is_body"


class _Host:
    RULES: ClassVar[tuple[Rule, ...]] = ()

    def __init__(self, *args: Any, rules: Iterable[Rule] = (), **kwargs: Any) -> None:
        #: The user's rules come first, so they win at a node that both would rewrite.
        self.rules = (*rules, *self.RULES)
        for rule in self.rules:
            if not isinstance(rule, Rule):
                raise TypeError(f"rules takes core_dimorder.Rule objects, not {rule!r}.")
        self.findings = []
        super().__init__(*args, **kwargs)

    @property
    def findings(self) -> list[Finding]:
        """What happened to the latest model."""
        return self._findings

    @findings.setter
    def findings(self, findings: list[Finding]) -> None:
        self._findings = findings

    def report(self, findings: Iterable[Finding]) -> None:
        """Add to `findings`."""
        self.findings += findings


class RulePartitioner(_Host):
    """Goes before a stock partitioner among the bases, and adds `rules=` and `findings`.

    `findings` tells what happened to the latest model, in all its methods. `to_backend` does not
    say where a model starts, so there it also keeps what it held before.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require_hooks(Partitioner, "transform_for_pre_decomposition", "partition")
        super().__init__(*args, **kwargs)
        #: For each program that was rewritten, its ticket and where its findings start.
        self._rewritten: list[tuple[str | None, int]] = []
        self._is_over = False

    def rewrite(self, program: ExportedProgram) -> tuple[ExportedProgram, list[Finding]]:
        """A copy of an ATen `program` with the rules applied. Override it to do more."""
        return apply_rules(program, self.rules, keep_output_strides=False)

    def place(self, program: ExportedProgram) -> PartitionResult:
        """Stock's `partition`. Override it to decide otherwise, or to `report` on the result."""
        return super().partition(program)  # type: ignore[misc]

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        # A lowering rewrites all its methods and then partitions them all.
        if self._is_over:
            self.findings, self._rewritten, self._is_over = [], [], False
        program = exported_program
        start = len(self.findings)
        try:
            if program.dialect != "EDGE":
                program, findings = self.rewrite(program)
                self.report(findings)
        except BaseException:
            self._is_over = True
            raise
        result: ExportedProgram = super().transform_for_pre_decomposition(program)  # type: ignore[misc]
        ticket = None if result is exported_program else uuid.uuid4().hex
        if ticket:
            custom = result.graph.output_node().meta.get("custom", {})
            tickets = {_TICKETS: [*custom.get(_TICKETS, ()), ticket]}
            result.graph.output_node().meta["custom"] = custom | tickets
        self._rewritten.append((ticket, start))
        return result

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        if not self._is_over:
            # This is the first method. What was rewritten before it is left from a lowering that
            # failed on the way here, of which ExecuTorch tells a partitioner nothing.
            tickets = exported_program.graph.output_node().meta.get("custom", {}).get(_TICKETS, ())
            marked = [start for ticket, start in self._rewritten if ticket in tickets]
            unmarked = [start for ticket, start in self._rewritten if ticket is None]
            self.findings = self.findings[(marked or unmarked or [0])[0] :]
            self._is_over = True
        return self.place(exported_program)


class RuleQuantizer(_Host):
    """Goes before a stock quantizer among the bases, and adds `rules=` and `findings`.

    `findings` tells what happened to the latest model.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        require_hooks(super(), "transform_for_annotation")

    def rewrite(self, model: GraphModule) -> tuple[GraphModule, list[Finding]]:
        """A copy of `model` with the rules applied. Override it to do more."""
        return apply_rules(model, self.rules)

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        # torchao hands over each loop body again, after the model that the body belongs to.
        if not model.meta.pop(_IS_BODY, False):
            self.findings = []
            model, findings = self.rewrite(model)
            self.report(findings)
        result: GraphModule = super().transform_for_annotation(model)  # type: ignore[misc]
        for body in list(graph_modules(result))[1:]:
            body.meta[_IS_BODY] = True
        return result
