"""The buffers that a program writes."""

from collections.abc import Collection

from torch import nn
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from core_dimorder._upstream import INITIALIZED
from core_dimorder.graph import aliasing
from core_dimorder.graph.drafts import ProgramDraft
from core_dimorder.graph.fake_tensors import tensor_of
from core_dimorder.graph.walk import graph_outputs, reachable


def buffers_of(program: ExportedProgram) -> dict[Node, str]:
    """The placeholders that read a buffer, each with the buffer's name in the model."""
    names = program.graph_signature.inputs_to_buffers
    return {n: names[n.name] for n in program.graph.find_nodes(op="placeholder") if n.name in names}


def written_buffers(program: ExportedProgram) -> set[str]:
    """The names of the buffers that `program` writes, in place or by its signature."""
    mutated = set(program.graph_signature.buffers_to_mutate.values())
    buffers = buffers_of(program).items()
    return {name for node, name in buffers if name in mutated or aliasing.is_written(node)}


def shared_buffers(methods: Collection[ExportedProgram]) -> set[str]:
    """The buffers that one of `methods` writes, and another only reads."""
    written, read = set[str](), set[str]()
    for method in methods if len(methods) > 1 else ():
        written |= (own := written_buffers(method))
        read |= set(buffers_of(method).values()) - own
    return written & read


def initialized_buffers(program: ExportedProgram) -> set[str]:
    """The written buffers that do not start at zero, as a runtime's own memory does."""
    written, draft = written_buffers(program), ProgramDraft(program, in_place=True)
    values = {name: draft.state(node) for node, name in buffers_of(program).items()}
    return {n for n in written if (v := values[n]) is not None and not v.is_meta and v.any()}


def store_initial_values(program: ExportedProgram, graph: Graph, names: set[str]) -> None:
    """Have the `.pte` hold the first values of these buffers. `graph` is or follows `program`'s."""
    buffers = program.graph_signature.inputs_to_buffers
    for node in graph.find_nodes(op="placeholder"):
        if buffers.get(node.name) in names:
            node.meta[INITIALIZED] = True


def without_gradients(program: ExportedProgram) -> ExportedProgram:
    """Freeze the weights if a value of theirs is written to a buffer or an input.

    That would then need a gradient too, and autograd stops ExecuTorch's passes from writing it.
    """
    inputs = program.graph.find_nodes(op="placeholder")
    outputs = zip(program.graph_signature.output_specs, graph_outputs(program.graph), strict=True)
    writes = [value for spec, value in outputs if spec.kind.name.endswith("MUTATION")]
    writes += [writer for node in inputs for writer in aliasing.writers(node)]
    sources = set(reachable(writes, lambda node: node.all_input_nodes)).intersection(inputs)
    if not any(getattr(node.meta.get("val"), "requires_grad", False) for node in sources):
        return program
    draft = ProgramDraft(program)
    for node in draft.inputs:
        if isinstance(value := draft.state(node), nn.Parameter):
            draft.set_state(node, nn.Parameter(value.detach(), requires_grad=False))
        elif (fake := tensor_of(node)) is not None:
            node.meta["val"] = fake.detach()
    return draft.finish()
