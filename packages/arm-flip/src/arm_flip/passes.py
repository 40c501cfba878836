"""The passes that we add to Arm's backend, which it runs on each delegate.

The last one sees exactly the TOSA that stock would hand to Vela, so it can tell what a change
saves. The backend keeps one list of added passes for the whole process, so ours touch only
the nodes that our partitioners and quantizers have marked.
"""

from executorch.exir.pass_base import ExportPass, PassResult
from torch.export import ExportedProgram
from torch.fx import GraphModule

from arm_flip._upstream import arm_pass_manager, arm_passes, inserted_passes
from arm_flip.activations import KeepActivationsPass
from arm_flip.candidates.conv3d import without_conv3d
from arm_flip.cost.model import CostModel, in_tosa, is_too_wide
from arm_flip.cost.reports import findings_of
from arm_flip.cost.search import choose
from arm_flip.defaults import spell_out_defaults
from arm_flip.tosa.graphs import read, write
from arm_flip.tosa.ir import Value, in_order
from arm_flip.tosa.marks import is_ours, mark_of
from arm_flip.tosa.reverse import HandFlipsToVisitorPass, reverse_operator
from core_dimorder import require_hooks


class SpellOutDefaultsPass(ExportPass):  # type: ignore[misc]
    """Put back the arguments that export dropped, which Arm's passes read by position."""

    def call(self, graph_module: GraphModule) -> PassResult:
        changed = spell_out_defaults(filter(is_ours, graph_module.graph.nodes))
        return PassResult(graph_module, changed)


class ChooseCandidatesPass(ExportPass):  # type: ignore[misc]
    """Take the cheapest candidates, and write each flip in a way that the target accepts."""

    #: Arm's pass manager sets this for a delegate, and not for the body of its control flow.
    exported_program: ExportedProgram | None = None

    def call(self, graph_module: GraphModule) -> PassResult:
        graph, program = graph_module.graph, self.exported_program
        marks = (mark_of(node) for node in graph.nodes if node.op == "call_function")
        if not (mark := next(filter(None, marks), None)):
            return PassResult(graph_module, False)
        values = read(graph, program)
        outputs = values.pop(graph.output_node()).args[0]
        # An operator without users, such as an assertion on a shape, stays.
        idle = [v for n, v in values.items() if n.op == "call_function" and not n.users]
        results = given = [*outputs, *(value for value in idle if isinstance(value, Value))]
        if mark.target.tosa_spec.is_U55_subset:
            results = without_conv3d(results)
        # A body is only a part of what Vela compiles, so its peak of memory is unknown.
        if program or not mark.target.vela_flags:
            with CostModel(mark.target) as costs:
                outcome = choose(results, costs)
            mark.findings.extend(findings_of(outcome, mark.target))
            results = list(outcome.results)
        if results == given and not any(
            v.op == "FLIP" or is_too_wide(v) for v in in_order(results)
        ):
            return PassResult(graph_module, False)
        results = in_tosa(results, mark.target)
        graph_module.graph = write(results, len(outputs), graph, program)
        return PassResult(graph_module, True)


# Each of our passes, whether it runs before or after one of Arm's, and that pass.
_PLACES = (
    (SpellOutDefaultsPass, "before", "FuseQuantizedActivationPass"),
    (KeepActivationsPass, "before", "FuseQuantizedActivationPass"),
    (HandFlipsToVisitorPass, "before", "ExirToTosaPass"),
    (ChooseCandidatesPass, "after", "EnsureUniqueOutputNodesPass"),
)


def require_places() -> None:
    """Fail early if this ExecuTorch lacks a place that one of our passes needs."""
    for _, side, name in _PLACES:
        require_hooks(arm_pass_manager, f"register_pass_insertions_{side}")
        require_hooks(arm_passes, name)


def install() -> None:
    """Add our passes to Arm's backend, unless they are there. A user may have cleared the list."""
    reverse_operator()
    for ours, side, name in _PLACES:
        theirs = getattr(arm_passes, name)
        if not any(isinstance(each, ours) for each in inserted_passes(theirs)):
            getattr(arm_pass_manager, f"register_pass_insertions_{side}")(theirs, [ours()])
