"""Apply rules to a model until none of them changes it, and drop the rewrites that are wrong.

The values are checked once, at the end. A rewrite cannot be undone, so after a difference the
driver starts again from the model, and checks at shorter intervals until one rewrite is left.
"""

import contextlib
import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, TypeVar, cast

from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from core_dimorder._upstream import OpOverload, is_erased
from core_dimorder.findings import Finding
from core_dimorder.graph import all_nodes, graph_modules
from core_dimorder.graph.drafts import Draft, ModuleDraft, ProgramDraft, copy_graphs
from core_dimorder.rules.budget import unused_after
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Refusal, Rewrite, Rule
from core_dimorder.rules.scope import Scope
from core_dimorder.rules.splicing import RESTORES_STRIDES, leaves_of, splice
from core_dimorder.rules.structure import why_unsound
from core_dimorder.rules.values import Reference

Model = TypeVar("Model", bound=ExportedProgram | GraphModule)
# A rule's place in the list, a graph's among the model's, and a node's name. Replays repeat these.
_Place = tuple[int, int, str]

_MAX_REWRITES_PER_NODE = 20


def apply_rules(
    model: Model,
    rules: Iterable[Rule[Any]],
    *,
    target: object = None,
    keep_output_strides: bool = True,
    scope: Scope | None = None,
) -> tuple[Model, list[Finding]]:
    """Return a copy of `model` with `rules` applied, and what they did or refused to do.

    `model` is an `ExportedProgram` before `to_edge`, or the `GraphModule` that its `.module()`
    gives. It is left unchanged, and shares its tensors with the copy. At each node the first rule
    that offers a rewrite wins. Rules see `target` as `Context.target`. `scope` tells of the
    model's other methods, and without it `model` is taken for the only one.

    Keeping the strides of the model's outputs can take a copy. A partitioner has no use for them,
    since ExecuTorch makes the result of every view contiguous.
    """
    if not isinstance(model, ExportedProgram | GraphModule):
        raise TypeError(
            f"apply_rules takes an ExportedProgram or its .module(), not {type(model).__name__}. "
            "Call torch.export.export first."
        )
    if isinstance(model, ExportedProgram) and model.dialect == "EDGE":
        raise ValueError("Rules match ATen operators. Apply them before to_edge, not after.")
    rules, search = list(rules), None
    while True:
        draft = ProgramDraft(model) if isinstance(model, ExportedProgram) else ModuleDraft(model)
        _fill_in_values(draft)
        root = model.graph_module if isinstance(model, ExportedProgram) else model
        search = search or _Search(Reference(root, draft.state_by_name()))
        driver = _Driver(draft, rules, Context(draft, target, scope), keep_output_strides, search)
        with contextlib.suppress(_ReplayError):
            findings = driver.run()
            break
    if scope:
        scope.extra_bytes += sum(rewrite.extra_bytes for *_, rewrite in driver.made)
    for finding in search.dropped.values():
        warnings.warn(str(finding), stacklevel=2)
    return cast("Model", draft.finish()), [*findings, *search.dropped.values()]


class _ReplayError(Exception):
    """The draft is spoilt, and the driver starts again."""


@dataclass
class _Search:
    """What is known of the wrong rewrites. It outlives each replay."""

    original: Reference
    dropped: dict[_Place, Finding] = field(default_factory=dict)
    #: So many rewrites from the start are right.
    passed: int = 0
    #: The rewrites from one check to the next.
    interval: float = math.inf

    def drop(self, place: _Place, finding: Finding, cause: str) -> None:
        reason = f"the rewrite by rule {finding.rule!r} was dropped: {cause}"
        self.dropped[place] = replace(finding, kind="refused", reason=reason, cycles=None)


class _Driver:
    def __init__(
        self,
        draft: Draft,
        rules: list[Rule[Any]],
        context: Context,
        keep_output_strides: bool,
        search: _Search,
    ) -> None:
        self._draft, self._rules, self._context, self._search = draft, rules, context, search
        self._keep_output_strides = keep_output_strides
        self._graphs = [module.graph for module in graph_modules(draft.root)]
        #: None after a rewrite that changes the values on purpose.
        self._reference: Reference | None = search.original
        self.made: list[tuple[_Place, Finding, Rewrite]] = []
        self._rewrites: list[Finding] = []
        self._refusals: list[Finding] = []
        self._max_rewrites = _MAX_REWRITES_PER_NODE * len(self._nodes())
        self._obstacle: str | None = None

    def run(self) -> list[Finding]:
        done = -1
        while done < len(self.made):
            # Only a sweep that changes nothing knows which refusals still stand.
            self._refusals.clear()
            self._context.memo.clear()
            done = len(self.made)
            pending = self._nodes()[::-1]
            while pending:
                pending += reversed(self._visit(pending.pop()))
        self._check_values()
        if self._obstacle:
            reason = f"the rewrites are unchecked, as the graph cannot run here: {self._obstacle}"
            output = self._draft.root.graph.output_node()
            self._refusals.append(Finding.at(output, rule="check", kind="notice", reason=reason))
        return self._rewrites + self._refusals

    def _nodes(self) -> list[Node]:
        return list(all_nodes(self._draft.root))

    def _visit(self, node: Node) -> list[Node]:
        """Offer `node` to its rules, and return the nodes that took its place."""
        if is_erased(node) or RESTORES_STRIDES in node.meta:
            return []
        held_back: list[Finding] = []
        for index, rule in enumerate(self._rules):
            if not rule.matches(node):
                continue
            place = index, self._graphs.index(node.graph), node.name
            answer = None if place in self._search.dropped else self._ask(rule, node, place)
            if isinstance(answer, Rewrite) and (obstacle := self._admit(node, answer)):
                answer = Refusal(f"left as it is: {obstacle}")
                held_back.append(Finding.at(node, rule=rule.name, kind="refused", reason=obstacle))
            if isinstance(answer, Rewrite):
                self._rewrites += held_back  # No later sweep will meet this node again.
                return self._rewrite(node, rule, answer, place)
            if answer is not None:
                finding = Finding.at(node, rule=rule.name, kind="refused", reason=answer.reason)
                self._refusals.append(finding)
        return []

    def _ask(self, rule: Rule[Any], node: Node, place: _Place) -> Rewrite | Refusal | None:
        try:
            answer = rule.check(node, self._context)
            if not isinstance(answer, Rewrite | Refusal | None):
                raise TypeError(f"it returned {answer!r}, not a Rewrite, a Refusal or None")
            if not isinstance(answer, Rewrite):
                return answer
            cause = why_unsound(answer, has_writes=self._context.has_writes)
        except Exception as error:
            self._drop_or_raise(rule, node, place, error, may_drop=rule.is_optional)
            return None
        if cause is None:
            return answer
        if rule.is_optional and not answer.is_needed:
            return Refusal(f"left as it is: {cause}")
        finding = Finding.at(node, rule=rule.name, kind="refused", reason=answer.reason)
        if answer.is_needed:
            _fail(finding, cause)
        self._search.drop(place, finding, cause)
        return None

    def _admit(self, node: Node, rewrite: Rewrite) -> str | None:
        """Charge `rewrite` to the budget, or say why it cannot be made."""
        operands = [leaf for each in rewrite.replacements.values() for leaf in leaves_of(each)]
        operands += rewrite.constants.values()
        added = list(dict.fromkeys(each for each in operands if isinstance(each, Tensor)))
        read = {each for each in operands if isinstance(each, Node)} - rewrite.replacements.keys()
        if added and node.graph is not self._draft.root.graph:
            return "a constant cannot be added inside control flow"
        # A delegate keeps its own copy of a buffer that it reads, so no rule may bring one there.
        reasons = filter(None, map(self._context.why_variable, sorted(read)))
        if not rewrite.is_needed and (reason := next(reasons, None)):
            return reason
        if not (added or rewrite.extra_bytes):
            return None
        swapped = {old for _, old in rewrite.constants} - read
        gone = {old for old in swapped if all((u, old) in rewrite.constants for u in old.users)}
        gone.update(unused_after([*rewrite.replacements, *rewrite.removed], read))
        freed = [tensor for each in gone if (tensor := self._draft.stored(each)) is not None]
        return self._context.budget.spend(
            added, freed, rewrite.extra_bytes, force=rewrite.is_needed
        )

    def _rewrite(self, node: Node, rule: Rule[Any], rewrite: Rewrite, place: _Place) -> list[Node]:
        finding = Finding.at(
            node, rule=rule.name, kind="rewritten", reason=rewrite.reason, cycles=rewrite.cycles
        )
        if len(self.made) >= self._max_rewrites:
            raise RuntimeError(f"Rule {rule.name!r} never stops rewriting:\n{finding}")
        draft, search = self._draft, self._search
        if rewrite.changes_values:
            self._check_values()
            self._reference, search.passed = None, max(search.passed, len(self.made) + 1)
        elif self._reference is None:
            self._reference = Reference(copy_graphs(draft.root), draft.state_by_name())
        self.made.append((place, finding, rewrite))
        self._rewrites.append(finding)
        readers = [user for old in rewrite.replacements for user in old.users]
        try:
            added = splice(draft, rewrite, keep_output_strides=self._keep_output_strides)
        except Exception as error:
            may_drop = rule.is_optional and not rewrite.is_needed
            self._drop_or_raise(rule, node, place, error, may_drop=may_drop)
            search.passed = min(search.passed, len(self.made) - 1)
            raise _ReplayError from error
        self._context._update([*added, *readers, *(user for user, _ in rewrite.constants)])
        if len(self.made) - search.passed >= search.interval:
            self._check_values()
        return added

    def _check_values(self) -> None:
        search = self._search
        if self._reference is None or (unchecked := len(self.made) - search.passed) <= 0:
            return
        cause = self._reference.difference(self._draft)
        self._obstacle = self._obstacle or self._reference.obstacle
        if cause is None:
            search.passed, search.interval = len(self.made), 2 * search.interval
            return
        search.interval = max(unchecked // 8, 1)
        if unchecked == 1:
            place, finding, rewrite = self.made[-1]
            if rewrite.is_needed:
                _fail(finding, cause)
            search.drop(place, finding, f"{cause}. If it is meant to, set changes_values=True")
        raise _ReplayError

    def _drop_or_raise(
        self, rule: Rule[Any], node: Node, place: _Place, error: Exception, *, may_drop: bool
    ) -> None:
        finding = Finding.at(node, rule=rule.name, kind="refused", reason=f"at node {node.name}")
        cause = f"{type(error).__name__}: {error}"
        if not may_drop:
            raise RuntimeError(f"Rule {rule.name!r} failed: {cause}\n{finding}") from error
        self._search.drop(place, finding, f"it raised {cause}")


def _fail(finding: Finding, cause: str) -> NoReturn:
    raise RuntimeError(
        f"The program needs rule {finding.rule!r}, whose rewrite is wrong: {cause}\n{finding}"
    )


def _fill_in_values(draft: Draft) -> None:
    """Give a fake value to the nodes that lack one, as those that `convert_pt2e` adds do."""
    for node in draft.root.graph.nodes:
        if "val" in node.meta:
            continue
        if (tensor := draft.stored(node)) is not None:
            node.meta["val"] = draft.fake_mode.from_tensor(tensor, static_shapes=True)
        elif isinstance(node.target, OpOverload) and all(
            "val" in operand.meta for operand in node.all_input_nodes
        ):
            args, kwargs = map_arg((node.args, node.kwargs), lambda operand: operand.meta["val"])
            with draft.fake_mode:
                node.meta["val"] = node.target(*args, **kwargs)
