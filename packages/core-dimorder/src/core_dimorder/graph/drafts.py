"""An editable copy of a model. Its graphs are its own, and its tensors are the caller's.

An `ExportedProgram` takes constants as placeholders that its signature lists, and a
`GraphModule` reads them as attributes. A draft hides that difference.
"""

import copy
import dataclasses
import hashlib
import itertools
from typing import Any, Protocol

import torch
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ConstantArgument,
    ExportGraphSignature,
    InputKind,
    InputSpec,
    TensorArgument,
)
from torch.fx import GraphModule, Node

from core_dimorder._upstream import fake_mode_of
from core_dimorder.graph.walk import graph_modules, graph_outputs

_STORED = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
#: How the name of a constant that a rule added begins.
ADDED = "_rewritten_"


class Draft(Protocol):
    root: GraphModule
    fake_mode: Any

    def stored(self, node: Node) -> Tensor | None:
        """The tensor that `node` reads from the model, unless the signature lists it as mutated."""

    def buffers(self) -> dict[Node, str]:
        """The nodes that read a buffer, each with the buffer's name in the model."""

    def tensors(self) -> list[Tensor]:
        """The dense weights, buffers and literals that the root graph reads."""
        found = map(self.stored, self.root.graph.nodes)
        return [each for each in found if each is not None and each.layout == torch.strided]

    def state_by_name(self) -> dict[str, Tensor]:
        """The tensors that the root graph takes as placeholders from the model, mutated or not."""
        return {}

    def store(self, tensor: Tensor) -> Node:
        """Add a constant to the model, and return the node of the root graph that reads it."""

    def discard(self, node: Node) -> None:
        """Remove a placeholder or attribute that has lost its last user, if it is a constant."""


def copy_graphs(root: GraphModule) -> GraphModule:
    attributes = (value for module in root.modules() for value in vars(module).values())
    parts = itertools.chain(root.parameters(), root.buffers(), root.modules(), attributes)
    shared = {id(part): part for part in parts if isinstance(part, Tensor | LoweredBackendModule)}
    result = copy.deepcopy(root, shared)
    # The copy makes a buffer of each plain tensor, which Arm's passes would take for state.
    buffers = dict(root.named_buffers(remove_duplicate=False))
    for target, tensor in list(result.named_buffers(remove_duplicate=False)):
        if target not in buffers:
            path, _, name = target.rpartition(".")
            delattr(result.get_submodule(path), name)
            setattr(result.get_submodule(path), name, tensor)
    for original, module in zip(graph_modules(root), graph_modules(result), strict=True):
        for source, node in zip(original.graph.nodes, module.graph.nodes, strict=True):
            # A copy renames `input`, which shadows a builtin, and the signature goes by name.
            if node.op == "placeholder":
                node.name = source.name
            # Quantizers write into this dictionary, and a copy of a graph shares it.
            if "custom" in node.meta:
                node.meta["custom"] = dict(node.meta["custom"])
    return result


def digest(tensor: Tensor) -> str:
    """A short text that is the same for equal tensors, and for no others."""
    result = hashlib.blake2b(repr((tensor.dtype, tensor.shape, tensor.stride())).encode())
    if type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta:
        packed = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        result.update(packed.flatten().view(torch.uint8).numpy().data)
    return result.hexdigest()[:16]


def _name_for(tensor: Tensor, taken: set[str]) -> str:
    """Methods that share a weights file share its names, so a name must follow from the tensor."""
    stem = f"{ADDED}{digest(tensor)}"
    return next(name for i in itertools.count() if (name := f"{stem}_{i}") not in taken)


def _unshared(tensor: Tensor) -> Tensor:
    """Of a part of a larger tensor, ExecuTorch 1.5.1 gives XNNPACK the first bytes of the whole."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.is_contiguous()
    if not is_plain or tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor
    return copy.deepcopy(tensor) if isinstance(tensor, nn.Parameter) else tensor.clone()


class ModuleDraft(Draft):
    def __init__(self, module: GraphModule, *, in_place: bool = False) -> None:
        self.root = module if in_place else copy_graphs(module)
        self.fake_mode = fake_mode_of(self.root)

    def stored(self, node: Node) -> Tensor | None:
        if node.op != "get_attr" or node.graph is not self.root.graph:
            return None
        path, _, name = str(node.target).rpartition(".")
        value = getattr(self.root.get_submodule(path), name)
        return value if isinstance(value, Tensor) else None

    def buffers(self) -> dict[Node, str]:
        names = dict(self.root.named_buffers(remove_duplicate=False))
        return {n: n.target for n in self.root.graph.find_nodes(op="get_attr") if n.target in names}

    def store(self, tensor: Tensor) -> Node:
        tensor = _unshared(tensor)
        name = _name_for(tensor, set(dir(self.root)))
        if isinstance(tensor, nn.Parameter):
            self.root.register_parameter(name, tensor)
        else:
            self.root.register_buffer(name, tensor)
        graph = self.root.graph
        with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
            node = graph.get_attr(name)
        node.meta["val"] = self.fake_mode.from_tensor(tensor, static_shapes=True)
        return node

    def discard(self, node: Node) -> None:
        if self.stored(node) is None:
            return
        graph = self.root.graph
        graph.erase_node(node)
        if all(other.target != node.target for other in graph.find_nodes(op="get_attr")):
            path, _, name = str(node.target).rpartition(".")
            delattr(self.root.get_submodule(path), name)

    def finish(self) -> GraphModule:
        for module in graph_modules(self.root):
            module.graph.lint()
            module.recompile()
        return self.root


class ProgramDraft(Draft):
    def __init__(self, program: ExportedProgram, *, in_place: bool = False) -> None:
        self.program = program
        self.root = program.graph_module if in_place else copy_graphs(program.graph_module)
        self.fake_mode = fake_mode_of(self.root)
        signature = copy.deepcopy(program.graph_signature)
        placeholders = self.root.graph.find_nodes(op="placeholder")
        self.inputs = dict(zip(placeholders, signature.input_specs, strict=True))
        self.outputs = signature.output_specs
        self._mutated = {spec.target for spec in self.outputs}
        self._state_dict = dict(program.state_dict)
        self._constants = dict(program.constants)

    def stored(self, node: Node) -> Tensor | None:
        spec = self.inputs.get(node)
        if spec is None or spec.target in self._mutated:
            return None
        return self.state(node)

    def state(self, node: Node) -> Tensor | None:
        """The tensor that `node` reads from the model on the first run, mutated or not."""
        spec = self.inputs.get(node)
        if spec is None or spec.kind not in _STORED:
            return None
        value: Tensor = self._table(spec)[str(spec.target)]
        return value

    def buffers(self) -> dict[Node, str]:
        return {n: str(s.target) for n, s in self.inputs.items() if s.kind is InputKind.BUFFER}

    def state_by_name(self) -> dict[str, Tensor]:
        return {n.name: value for n in self.inputs if (value := self.state(n)) is not None}

    def set_state(self, node: Node, tensor: Tensor) -> None:
        """Have the placeholder `node` read `tensor`, and leave the caller's own untouched."""
        spec = self.inputs[node]
        old = self.state(node)
        if isinstance(old, nn.Parameter) and not isinstance(tensor, nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=old.requires_grad)
        self._table(spec)[str(spec.target)] = tensor
        node.meta["val"] = self.fake_mode.from_tensor(tensor, static_shapes=True)

    def store(self, tensor: Tensor) -> Node:
        tensor = _unshared(tensor)
        target = _name_for(tensor, {*self._state_dict, *self._constants})
        trainable = isinstance(tensor, nn.Parameter)
        graph = self.root.graph
        # Export expects parameters first, and every stored tensor ahead of the user's inputs.
        ahead = (InputKind.TOKEN, InputKind.PARAMETER) if trainable else (InputKind.TOKEN, *_STORED)
        successor = next(
            node
            for node in graph.nodes
            if node not in self.inputs or self.inputs[node].kind not in ahead
        )
        with graph.inserting_before(successor):
            node = graph.placeholder(f"c{target}")
        node.target = node.name
        kind = InputKind.PARAMETER if trainable else InputKind.CONSTANT_TENSOR
        self.inputs[node] = InputSpec(kind, TensorArgument(node.name), target)
        (self._state_dict if trainable else self._constants)[target] = tensor
        node.meta["val"] = self.fake_mode.from_tensor(tensor, static_shapes=True)
        return node

    def discard(self, node: Node) -> None:
        if self.stored(node) is not None:
            spec = self.inputs.pop(node)
            del self._table(spec)[str(spec.target)]
            self.root.graph.erase_node(node)

    def finish(self) -> ExportedProgram:
        for module in graph_modules(self.root):
            module.recompile()
        graph = self.root.graph
        outputs = [
            spec
            if isinstance(spec.arg, ConstantArgument)
            else dataclasses.replace(spec, arg=dataclasses.replace(spec.arg, name=value.name))
            for spec, value in zip(self.outputs, graph_outputs(graph), strict=True)
        ]
        inputs = [self.inputs[node] for node in graph.find_nodes(op="placeholder")]
        return ExportedProgram(
            root=self.root,
            graph=graph,
            graph_signature=ExportGraphSignature(inputs, outputs),
            state_dict=self._state_dict,
            range_constraints=dict(self.program.range_constraints),
            module_call_graph=copy.deepcopy(self.program.module_call_graph),
            example_inputs=self.program.example_inputs,
            constants=self._constants,
            verifiers=self.program.verifiers,
        )

    def _table(self, spec: InputSpec) -> dict[str, Any]:
        return self._state_dict if spec.target in self._state_dict else self._constants
