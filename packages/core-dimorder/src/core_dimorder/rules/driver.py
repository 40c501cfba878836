"""Apply rules to a model until none of them changes it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar, cast

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from core_dimorder.findings import Finding
from core_dimorder.rules.context import Context
from core_dimorder.rules.drafts import Draft, ModuleDraft, ProgramDraft, graph_modules
from core_dimorder.rules.rule import Refusal, Rewrite, Rule
from core_dimorder.rules.splicing import adds_constants, splice

Model = TypeVar("Model", bound=ExportedProgram | GraphModule)

_MAX_REWRITES_PER_NODE = 20


def apply_rules(
    model: Model, rules: Iterable[Rule], *, target: object = None
) -> tuple[Model, list[Finding]]:
    """Return a copy of `model` with `rules` applied, and what they did or refused to do.

    `model` is an `ExportedProgram` before `to_edge`, or the `GraphModule` that its `.module()`
    gives. It is left unchanged, and shares its tensors with the copy. At each node the first rule
    that offers a rewrite wins. Rules see `target` as `Context.target`.
    """
    if not isinstance(model, ExportedProgram | GraphModule):
        raise TypeError(
            f"apply_rules takes an ExportedProgram or its .module(), not {type(model).__name__}. "
            "Call torch.export.export first."
        )
    if isinstance(model, ExportedProgram) and model.dialect == "EDGE":
        raise ValueError("Rules match ATen operators. Apply them before to_edge, not after.")
    draft = ProgramDraft(model) if isinstance(model, ExportedProgram) else ModuleDraft(model)
    _fill_in_values(draft)
    findings = _Driver(draft, rules, target).run()
    return cast("Model", draft.finish()), findings


class _Driver:
    def __init__(self, draft: Draft, rules: Iterable[Rule], target: object) -> None:
        self._draft = draft
        self._context = Context(draft, target)
        self._rules: dict[object, list[Rule]] = defaultdict(list)
        for rule in rules:
            for operator in rule.operators:
                self._rules[operator].append(rule)
        self._rewrites: list[Finding] = []
        self._refusals: list[Finding] = []
        self._budget = _MAX_REWRITES_PER_NODE * len(self._nodes())

    def run(self) -> list[Finding]:
        while True:
            # Only a sweep that changes nothing knows which refusals still stand.
            self._refusals.clear()
            done = len(self._rewrites)
            pending = self._nodes()[::-1]
            while pending:
                pending += reversed(self._visit(pending.pop()))
            if len(self._rewrites) == done:
                return self._rewrites + self._refusals

    def _nodes(self) -> list[Node]:
        return [node for module in graph_modules(self._draft.root) for node in module.graph.nodes]

    def _visit(self, node: Node) -> list[Node]:
        """Offer `node` to its rules, and return the nodes that took its place."""
        if node.op != "call_function" or node._erased:
            return []
        for rule in self._rules.get(node.target, ()):
            answer = rule.check(node, self._context)
            in_subgraph = node.graph is not self._draft.root.graph
            if isinstance(answer, Rewrite) and in_subgraph and adds_constants(answer):
                answer = Refusal("left as it is: a constant cannot be added inside control flow")
            if isinstance(answer, Rewrite):
                return self._rewrite(node, rule, answer)
            if answer is not None:
                finding = Finding.at(node, rule=rule.name, kind="refused", reason=answer.reason)
                self._refusals.append(finding)
        return []

    def _rewrite(self, node: Node, rule: Rule, rewrite: Rewrite) -> list[Node]:
        finding = Finding.at(node, rule=rule.name, kind="rewritten", reason=rewrite.reason)
        if len(self._rewrites) >= self._budget:
            raise RuntimeError(f"Rule {rule.name!r} never stops rewriting:\n{finding}")
        self._rewrites.append(finding)
        try:
            return splice(self._draft, rewrite)
        except Exception as error:
            raise RuntimeError(f"Rule {rule.name!r} failed: {error}\n{finding}") from error


def _fill_in_values(draft: Draft) -> None:
    """Give a fake value to the nodes that lack one, as those that `convert_pt2e` adds do."""
    for node in draft.root.graph.nodes:
        if "val" in node.meta:
            continue
        if (tensor := draft.stored(node)) is not None:
            node.meta["val"] = draft.fake_mode.from_tensor(tensor, static_shapes=True)
        elif isinstance(node.target, torch._ops.OpOverload) and all(
            "val" in operand.meta for operand in node.all_input_nodes
        ):
            args, kwargs = map_arg((node.args, node.kwargs), lambda operand: operand.meta["val"])
            with draft.fake_mode:
                node.meta["val"] = node.target(*args, **kwargs)
