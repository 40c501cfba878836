"""The base that lets any partitioner or quantizer run rules and keep findings.

class MyPartitioner(RulePartitioner, StockPartitioner):
    RULES = (MY_RULE,)
"""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar

from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from core_dimorder.findings import Finding
from core_dimorder.graph import graph_modules
from core_dimorder.graph.drafts import ProgramDraft
from core_dimorder.graph.state import initialized_buffers, store_initial_values, without_gradients
from core_dimorder.rules.budget import Budget
from core_dimorder.rules.driver import Model, apply_rules
from core_dimorder.rules.functional import functionalize, with_declared_views
from core_dimorder.rules.rule import Rule
from core_dimorder.rules.scope import Scope
from core_dimorder.versions import require_hooks

#: In the metadata of an ATen program: the backend that gets the first pick of its operators.
FIRST_BACKEND = "core_dimorder.first_backend"
_NO_RULES = (
    "The rules of {} did not run, since to_backend can rewrite nothing. What the backend would get "
    "wrong stays on the CPU. Lower with to_edge_transform_and_lower to run them."
)


def backend_id(partitioner: object) -> str:
    return str(getattr(getattr(partitioner, "delegation_spec", None), "backend_id", ""))


class _RunsRules:
    RULES: ClassVar[tuple[Rule[Any], ...]] = ()
    #: Whether another backend comes first. That one would get what the optional rules make.
    is_fallback = False

    def __init__(
        self,
        *args: Any,
        rules: Iterable[Rule[Any]] = (),
        max_growth: float | None = None,
        constant_buffers: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._scope = Scope(max_growth, constant_buffers)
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

    def apply(
        self, model: Model, rules: Iterable[Rule[Any]], target: object = None
    ) -> tuple[Model, list[Finding]]:
        """`apply_rules`, within the user's limits and with what is known of the other methods."""
        # ExecuTorch makes a program's outputs contiguous, so their strides do not matter.
        keeps = isinstance(model, GraphModule)
        rules = [rule for rule in rules if not (rule.is_optional and self.is_fallback)]
        return apply_rules(
            model, rules, target=target, keep_output_strides=keeps, scope=self._scope
        )


class RulePartitioner(_RunsRules):
    """Goes before a stock partitioner among the bases, and adds `rules=` and `findings`.

    `max_growth` is the bytes that the rules may add to the program: by default a tenth of its
    size, plus 256 KiB. `constant_buffers` says whether the buffers that a method only reads are
    constants, which they are not if another method writes them.

    `findings` tells what happened to the latest model, in all its methods. `to_backend` does not
    say where a model starts, so there it also keeps what it held before.
    """

    #: Whether this stands in for stock's, only to keep it from the faults that we know.
    only_gates = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require_hooks(Partitioner, "transform_for_pre_decomposition", "partition")
        super().__init__(*args, **kwargs)
        #: What `rewrite` found in each method that is not yet known to be part of a lowering.
        self._rewritten: list[list[Finding]] = []
        self._is_partitioning = False
        #: Whether the program in `place` has been through `rewrite`, which `to_backend` skips.
        self.rules_ran = False
        #: The written buffers of the latest model that do not start at zero, by name.
        self.initialized: set[str] = set()
        self._forget_methods()

    def _stock_stores(self, buffer: Node) -> bool:
        """Whether stock would put `buffer` in a delegate, as it does if that takes a reader."""
        return True

    def _forget_methods(self) -> None:
        limits = self._scope.max_growth, self._scope.constant_buffers
        self._scope = Scope(*limits, stock_stores=self._stock_stores)

    def rewrite(self, program: ExportedProgram) -> tuple[ExportedProgram, list[Finding]]:
        """A copy of an ATen `program` with the rules applied. Override it to do more."""
        return self.apply(program, self.rules)

    def spare_bytes(self, program: ExportedProgram) -> float:
        """Each method's share of the budget that is left, once the rules have made `program`."""
        budget = Budget(ProgramDraft(program, in_place=True), self._scope)
        return budget.spare / (len(self._scope.others) + 1)

    def place(self, program: ExportedProgram) -> PartitionResult:
        """Stock's `partition`. Override it to decide otherwise, or to `report` on the result."""
        return super().partition(program)  # type: ignore[misc]

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        # A lowering rewrites all its methods and then partitions them all.
        if self._is_partitioning:
            self.findings, self._rewritten, self._is_partitioning = [], [], False
            self.initialized = set()
        program, start = exported_program, len(self.findings)
        first = program.graph_module.meta.get(FIRST_BACKEND, backend_id(self))
        self.is_fallback = first != backend_id(self)
        if program.dialect != "EDGE":
            try:
                self._scope.take(program)
                program, findings = (program, []) if self.only_gates else self.rewrite(program)
            except BaseException:
                self._forget_methods()
                self._rewritten, self._is_partitioning = [], True
                raise
            self.report(findings)
            program = without_gradients(with_declared_views(program))
            self.initialized |= initialized_buffers(program)
        if program is not exported_program:
            program.graph_module.meta[FIRST_BACKEND] = first
        self._rewritten.append(self.findings[start:])
        result: ExportedProgram = super().transform_for_pre_decomposition(program)  # type: ignore[misc]
        self._scope.others.append(result)
        return result

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        self.rules_ran = bool(self._rewritten)
        if not self.rules_ran:
            self.initialized = set()
            warnings.warn(_NO_RULES.format(type(self).__name__), stacklevel=2)
        # With several methods, loading one could reset a buffer that another has written.
        if len(self._scope.others) == 1 and not self._scope.is_complete:
            store_initial_values(exported_program, exported_program.graph, self.initialized)
        # ExecuTorch does not say when a lowering fails half way. One that got here with n methods
        # made the last n rewrites, so each call claims one more, and the older ones are dropped.
        kept = self.findings if self._is_partitioning or not self._rewritten else []
        self.findings = [*(self._rewritten.pop() if self._rewritten else ()), *kept]
        self._is_partitioning = True
        self._forget_methods()
        return self.place(exported_program)


def introduce_methods(partitioners: Iterable[object], methods: Iterable[ExportedProgram]) -> None:
    """Tell the partitioners of a lowering all its methods, before they see the first."""
    ours = [each for each in partitioners if isinstance(each, RulePartitioner)]
    whole = Scope()
    whole.add(methods if ours else ())
    for partitioner in ours:
        # The copies share their lists, so the partitioners share one budget.
        own = partitioner._scope
        partitioner._scope = replace(
            whole, max_growth=own.max_growth, constant_buffers=own.constant_buffers
        )


class RuleQuantizer(_RunsRules):
    """Goes before a stock quantizer among the bases, and adds what `RulePartitioner` does.

    A quantizer sees one method. Like stock's, it takes the buffers that this only reads for
    constants, unless `constant_buffers` is False.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        require_hooks(super(), "transform_for_annotation")
        self._bodies: list[GraphModule] = []

    def rewrite(self, model: GraphModule) -> tuple[GraphModule, list[Finding]]:
        """A copy of `model` with the rules applied. Override it to do more."""
        return self.apply(model, self.rules)

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        # torchao hands over each loop body again, after the model that the body belongs to.
        if model not in self._bodies:
            self.findings, self._bodies = [], []
            for step in (functionalize, self.rewrite):
                model, findings = step(model)
                self.report(findings)
        result: GraphModule = super().transform_for_annotation(model)  # type: ignore[misc]
        self._bodies += list(graph_modules(result))[1:]
        return result
