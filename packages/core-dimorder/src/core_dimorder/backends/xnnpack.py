"""Keep an XNNPACK partition clear of that backend's own faults with layouts."""

from torch.export import ExportedProgram
from torch.fx import Node

from core_dimorder._upstream import SOFTMAX, edge
from core_dimorder.backends.delegates import TAG
from core_dimorder.findings import Finding
from core_dimorder.graph import provenance, tensor_of
from core_dimorder.layout.boundary import RULE
from core_dimorder.layout.kernels import CONVERTING
from core_dimorder.layout.rewrite import insert_copy
from core_dimorder.layout.strides import Layout, restrided


def mend_partitions(program: ExportedProgram) -> None:
    _release_pass_through_clones(program)
    _shield_softmaxes(program)


def dequantizes(node: Node) -> bool:
    """XNNPACK mistakes a copy after a dequantize for an integer one, and fails to run it."""
    value = tensor_of(node.all_input_nodes[0]) if node.all_input_nodes else None
    return value is not None and not value.is_floating_point()


def _release_pass_through_clones(program: ExportedProgram) -> None:
    """XNNPACK drops a clone, and then fails if that leaves an input of its own as an output."""
    for node in program.graph.nodes:
        tag = node.meta.get(TAG)
        if tag is None or all(user.meta.get(TAG) == tag for user in node.users):
            continue
        clones, source = [], node
        while source.target in CONVERTING and source.meta.get(TAG) == tag:
            clones.append(source)
            source = source.all_input_nodes[0]
        if source.meta.get(TAG) != tag:
            for clone in clones:
                del clone.meta[TAG]


def _shield_softmaxes(program: ExportedProgram) -> None:
    """After a convolution XNNPACK holds NHWC, and takes a softmax over W for one over C.

    Ahead of a reshape or a copy to contiguous it transposes back, if it has to.
    """
    graph = program.graph
    for node in graph.find_nodes(op="call_function", target=SOFTMAX):
        source = node.all_input_nodes[0]
        value = source.meta["val"]
        if TAG not in node.meta or source.meta.get(TAG) != node.meta[TAG] or value.dim() != 4:
            continue
        sizes = [size if isinstance(size, int) else -1 for size in value.shape]
        if not dequantizes(source):
            shield = insert_copy(source, Layout.CONTIGUOUS, before=node)
        elif sizes.count(-1) <= 1:
            with graph.inserting_before(node):
                shield = graph.call_function(edge.aten.view_copy.default, (source, sizes))
            shield.meta = provenance(node) | {"val": restrided(value, Layout.CONTIGUOUS)}
        else:
            reason = (
                "cannot be lowered: XNNPACK may take it over the wrong axis here. "
                "Flatten its operand to rank 3 in the model."
            )
            raise ValueError(str(Finding.at(node, rule=RULE, kind="refused", reason=reason)))
        shield.meta[TAG] = node.meta[TAG]
        node.replace_input_with(source, shield)
