"""Write a piece of a graph as one Python file that needs only torch."""

import base64
import io
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from operator import getitem
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from core_dimorder.graph import all_nodes
from lowerbench._upstream import (
    ASSERT_SCALAR,
    QUANTIZED_OPERATORS,
    is_torch_operator,
    schema_name,
    size_bounds,
)
from lowerbench.errors import printable
from lowerbench.inspection.places import locate, where
from lowerbench.reduction.outcome import FIRST_LINE, Request
from lowerbench.reduction.pieces import Cut, Cutter, Piece
from lowerbench.report.units import plural
from lowerbench.runs.jobs import lowering_flags
from lowerbench.settings import Settings

_BUILT_IN = ("aten", "prims", "higher_order")
_REGISTERED_BY = {
    "quantized_decomposed": QUANTIZED_OPERATORS,
    "torchao": "torchao.quantization",
    "torchvision": "torchvision",
}
_INDENT = " " * 4


@dataclass(frozen=True)
class Author:
    """Writes the `case.py` of a cut. Its header has the `lowerbench run` command for `settings`."""

    cutter: Cutter
    request: Request
    settings: Settings

    def share(self, cut: Cut) -> str:
        return f"{len(cut.operators)} of the {plural(len(self.cutter.operators), 'operator')}"

    def write(self, cut: Cut, verdict: str) -> str:
        source, target = self.request.source, self.request.target.name
        # A case is for others to read, and the user's folders are none of their business.
        model = replace(source, path=source.path and Path(source.path.name))
        flags = lowering_flags(self.settings, timeout="--timeout")
        header = [
            f"This is {self.share(cut)} of {model}.",
            f"On {target}, the {self.request.variant} variant of that model gives:",
            f"  {verdict}",
            ", ".join(f"{name} {metadata.version(name)}" for name in ("executorch", "torch")),
            "",
            f"  {shlex.join(['lowerbench', 'run', 'case.py', '-t', target, *flags])}",
        ]
        script = source.path if source.kind == "script" else None
        return _write(self.cutter.cut(cut), header, script)


def _write(piece: Piece, header: Sequence[str], script: Path | None) -> str:
    """`script` is the model's own file."""
    names, tensors = _name_values(piece)
    inputs = [node for node, value in piece.inputs.items() if isinstance(value, Tensor)]
    branches = {n.name: x for n, x in piece.constants.items() if isinstance(x, GraphModule)}

    lines = [FIRST_LINE, "#", *(f"# {printable(line)}".rstrip() for line in header), ""]
    lines += ["import base64", "import io", "from math import inf, nan"]
    lines += _imports([*piece.body, *(n for x in branches.values() for n in all_nodes(x))], script)
    lines.append("from torch import device")
    for name, branch in branches.items():
        lines += ["", "", *_function(name, branch)]
    lines += ["", "", "class Case(torch.nn.Module):"]
    lines += _indented(_constructor({k: x for k, (n, x) in tensors.items() if n not in inputs}))
    lines += _indented([f"def forward({', '.join(['self', *(node.name for node in inputs)])}):"])
    for node in piece.body:
        if node.meta.get("stack_trace") and node.target is not getitem:
            lines.append(f"{2 * _INDENT}# {printable(where(locate(node)))}")
        lines.append(2 * _INDENT + _statement(node, names, _target(node, piece)))
    results = dict.fromkeys(_literal(node, names) for node in piece.outputs)
    lines += [f"{2 * _INDENT}return {', '.join(results)}", "", ""]

    torch.save({name: x.detach().clone() for name, (_, x) in tensors.items()}, file := io.BytesIO())
    lines.append(f'SAVED = """\n{base64.encodebytes(file.getvalue()).decode()}"""')
    lines.append("VALUES = torch.load(io.BytesIO(base64.b64decode(SAVED)), weights_only=True)")
    lines.append("ModelUnderTest = Case().eval()")
    lines.append(f"ModelInputs = tuple(VALUES[name] for name in {[node.name for node in inputs]})")
    lines += _dynamic_shapes(inputs)
    return "\n".join([*lines, ""])


class _Name(str):
    def __repr__(self) -> str:
        return str(self)


def _literal(value: Any, names: Mapping[Node, str]) -> str:
    """An operator's argument. A node goes by its entry in `names`, or else by its own name."""
    return repr(map_arg(value, lambda node: _Name(names.get(node, node.name))))


def _name_values(piece: Piece) -> tuple[dict[Node, str], dict[str, tuple[Node, Tensor]]]:
    """How the body refers to what it does not compute, and the tensors among that by name."""
    names: dict[Node, str] = {}
    tensors: dict[str, tuple[Node, Tensor]] = {}
    for node, value in (*piece.inputs.items(), *piece.constants.items()):
        if isinstance(value, Tensor) and node in piece.inputs:
            tensors[node.name] = node, value
        elif isinstance(value, Tensor):
            # A computed constant is named after its operator, and `to` is taken in a module.
            own = node.name if node.op == "get_attr" else f"{node.name}_result"
            name = next((known for known, (_, tied) in tensors.items() if tied is value), own)
            names[node], tensors[name] = f"self.{name}", (node, value)
        elif not isinstance(value, GraphModule):
            names[node] = _literal(value, {})
    return names, tensors


def _indented(lines: Iterable[str]) -> list[str]:
    return [line and _INDENT + line for line in lines]


def _imports(nodes: Sequence[Node], script: Path | None) -> Iterator[str]:
    """An operator that the user registered is defined by running the user's own file."""
    targets = [node.target for node in nodes if callable(node.target)]
    operators: list[Any] = [target for target in targets if is_torch_operator(target)]
    modules = {_module_of(target) for target in targets if target not in (*operators, getitem)}
    modules |= {_REGISTERED_BY.get(target.namespace, "torch") for target in operators}
    foreign = [op for op in operators if op.namespace not in (*_BUILT_IN, *_REGISTERED_BY)]
    modules |= {"torch", *(["runpy", "sys"] if foreign and script else [])}
    yield from (f"import {module}" for module in sorted(modules))
    if foreign and script:
        namespace, name, _ = str(foreign[0]).split(".")
        yield from ("", f"if not hasattr(torch.ops.{namespace}, {name!r}):")
        yield f"{_INDENT}sys.path.append({str(script.absolute().parent)!r})"
        yield f"{_INDENT}runpy.run_path({str(script.absolute())!r})"


def _module_of(function: Any) -> str:
    """`operator` for a function that says it is from `_operator`."""
    return str(function.__module__).removeprefix("_")


def _constructor(constants: Mapping[str, Tensor]) -> Iterator[str]:
    if not constants:
        return
    yield from ("def __init__(self):", f"{_INDENT}super().__init__()")
    for name, tensor in constants.items():
        if isinstance(tensor, nn.Parameter):
            frozen = "" if tensor.requires_grad else ", requires_grad=False"
            yield f'{_INDENT}self.{name} = torch.nn.Parameter(VALUES["{name}"]{frozen})'
        else:
            yield f'{_INDENT}self.register_buffer("{name}", VALUES["{name}"])'
    yield ""


def _function(name: str, branch: GraphModule) -> Iterator[str]:
    """A branch of control flow, or the body of a loop."""
    parameters = (node.name for node in branch.graph.find_nodes(op="placeholder"))
    yield f"def {name}({', '.join(parameters)}):"
    for node in branch.graph.nodes:
        if node.op == "get_attr":
            inner: Any = branch.get_submodule(node.target)
            yield from _indented(_function(node.name, inner))
        elif node.op == "call_function":
            yield _INDENT + _statement(node, {}, node.target)
        elif node.op == "output":
            yield f"{_INDENT}return {_literal(node.args[0], {})}"


def _target(node: Node, piece: Piece) -> Any:
    """`relu` for a `relu_` whose operand was cut off, so that the case does not write its input."""
    operand = next(iter(node.args), None)
    is_cut = isinstance(operand, Node) and operand.op == "call_function"
    if is_cut and (operand in piece.inputs or operand in piece.constants):
        namespace, _, name = schema_name(node).partition("::")
        if namespace == "aten" and name.endswith("_") and not name.endswith("__"):
            overloads = getattr(torch.ops.aten, name.removesuffix("_"), None)
            return getattr(overloads, str(node.target).rpartition(".")[2], node.target)
    return node.target


def _statement(node: Node, names: Mapping[Node, str], target: Any) -> str:
    arguments = [_literal(argument, names) for argument in node.args]
    if target is getitem:
        return f"{node.name} = {arguments[0]}[{arguments[1]}]"
    if target is ASSERT_SCALAR:
        return f"torch._check({arguments[0]})"
    arguments += [f"{key}={_literal(value, names)}" for key, value in node.kwargs.items()]
    is_operator = is_torch_operator(target)
    owner = f"torch.ops.{target.namespace}" if is_operator else _module_of(target)
    return f"{node.name} = {owner}.{target.__name__}({', '.join(arguments)})"


def _dynamic_shapes(inputs: Sequence[Node]) -> list[str]:
    shapes = [
        [
            f"{axis}: torch.export.Dim.AUTO(min={bounds[0]}, max={bounds[1]})"
            for axis, size in enumerate(node.meta["val"].shape)
            if (bounds := size_bounds(size))
        ]
        for node in inputs
    ]
    if not any(shapes):
        return []
    return ["ModelDynamicShapes = (", *_indented(f"{{{', '.join(a)}}}," for a in shapes), ")"]
