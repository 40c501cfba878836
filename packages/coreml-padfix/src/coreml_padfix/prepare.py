"""Rewrite an ATen program for Core ML, before ExecuTorch decomposes it."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from core_dimorder import Context, Finding, Refusal, Rewrite, Rule, RulePartitioner, apply_rules
from core_dimorder.graph import all_nodes
from core_dimorder.movement import Pad
from coreml_padfix import gate
from coreml_padfix.decompositions import with_portable_kernels
from coreml_padfix.rules.division import IN_PLACE
from coreml_padfix.rules.padding import why_refused
from coreml_padfix.rules.sizes import exact_sizes, python_function

aten = torch.ops.aten

_BOUND_FOR_CPU = "coreml_padfix_bound_for_cpu"
_apply = partial(apply_rules, keep_output_strides=False)


def prepare(
    program: ExportedProgram, partitioner: RulePartitioner, skipped: Collection[str], target: object
) -> tuple[ExportedProgram, list[Finding]]:
    """A copy of `program` with the rules applied, but not to the operators named in `skipped`."""
    if _in_subgraphs(program) or any(node.target in IN_PLACE for node in program.graph.nodes):
        # This also inlines autocast and no_grad regions. Only control flow keeps its subgraphs.
        program = program.run_decompositions({})
    in_control_flow = [
        gate.finding(node, "Core ML's partitioner does not enter control flow")
        for node in _in_subgraphs(program)
        if (pad := Pad.of(node)) and not why_refused(pad)
    ]
    rules = [_without(rule, skipped) for rule in partitioner.rules]
    program, findings = partitioner.apply(program, rules, target)
    if findings and any(map(_reads_a_divided_size, program.graph.nodes)):
        # Every retrace turns such a read into arithmetic on the inputs' sizes. Have that now.
        program, _ = _apply(program.run_decompositions({}), [exact_sizes])
    context = Context.of(program, target)
    for node in program.graph.nodes:
        if isinstance(gate.objection(node, context), Refusal):
            gate.pin(node)
    return _with_cpu_kernels(program), findings + in_control_flow


def bound_for_cpu(program: ExportedProgram, gated: Collection[Node] = ()) -> set[Node]:
    """The nodes of an ATen program that are already sure to stay off the delegate."""
    start = gate.ends(program).union(gated, filter(gate.is_pinned, program.graph.nodes))
    return gate.with_followers(program, start) | set(_in_subgraphs(program))


def _in_subgraphs(program: ExportedProgram) -> list[Node]:
    return [node for node in all_nodes(program.graph_module) if node.graph is not program.graph]


def is_skipped(operator: object, skipped: Collection[str]) -> bool:
    """Stock matches `pad.default` before `to_edge`, and `aten.pad.default` after it."""
    return getattr(operator, "__name__", "").lower() in skipped


def _without(rule: Rule, skipped: Collection[str]) -> Rule:
    names = {name.removeprefix("aten.") for name in skipped}

    def check(node: Node, context: Context) -> Rewrite | Refusal | None:
        return None if is_skipped(node.target, names) else rule.check(node, context)

    return replace(rule, check=check)


def _reads_a_divided_size(node: Node) -> bool:
    if node.target is not aten.sym_size.int or node.all_input_nodes[0].op == "placeholder":
        return False
    size = node.meta["val"]
    return isinstance(size, torch.SymInt) and not size.node.expr.is_polynomial()


def _with_cpu_kernels(program: ExportedProgram) -> ExportedProgram:
    """Neither `aten.pad` nor our own operators have kernels, so only the delegate may keep them."""
    nodes = [node for node in bound_for_cpu(program) if Pad.of(node) or python_function(node)]
    for node in nodes:
        node.meta[_BOUND_FOR_CPU] = True
    rule = Rule("cpu-form", {node.target for node in nodes}, _cpu_form)
    return _apply(program, [rule])[0] if nodes else program


def _cpu_form(node: Node, context: Context) -> Rewrite | None:
    if not node.meta.get(_BOUND_FOR_CPU):
        return None
    if function := python_function(node):
        replacement = partial(function, *node.args)
    elif pad := Pad.of(node):
        replacement = pad.through(with_portable_kernels)
    return Rewrite("rewritten in operators that have CPU kernels", {node: replacement})
