"""Find the user's operator behind a node, or behind an exception of a toolchain."""

import ast
import inspect
import linecache
import traceback
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath
from types import FrameType

from torch.fx import Graph, Node

from core_dimorder import Finding
from lowerbench.errors import innermost, root_cause
from lowerbench.report.format import Failure


def locate(node: Node) -> Finding:
    """Where the user wrote `node`."""
    return Finding.at(node, rule="", kind="notice", reason="")


def where(place: Finding) -> str:
    """The source line, the module and the operator, as a finding starts."""
    # The first layer of a bare `nn.Sequential` would be placed at "0".
    return ("module " if place.module and not place.file else "") + str(place).rstrip()


def failure(stage: str, error: BaseException) -> Failure:
    """The root cause, after the place of the operator that the toolchain was working on."""
    inner = innermost(error)
    origin = type(inner).__name__
    for frame in traceback.extract_tb(inner.__traceback__)[-1:]:
        origin += f" in {PurePath(frame.filename).name}:{frame.name}"
    if (node := _culprit(error)) is None:
        return Failure(stage=stage, cause=root_cause(error), origin=origin)
    place = locate(node)
    cause = f"{where(replace(place, operator=_as_exported(node)))}: {root_cause(error)}"
    return Failure(stage=stage, cause=cause, origin=origin, file=place.file, line=place.line)


def _culprit(error: BaseException) -> Node | None:
    """The innermost node in hand; or its user, if a caller has that in hand."""
    culprit = None
    for frame, line in _frames(error):
        for node in filter(None, map(_as_node, _in_hand(frame, line))):
            if node.op != "call_function" or not (trace := node.meta.get("stack_trace")):
                continue
            if culprit is None or node in culprit.users:
                culprit = node
            elif "from_node" not in culprit.meta and trace == culprit.meta["stack_trace"]:
                culprit = node  # The same place, and it may know its module and its operator too.
    return culprit


def _frames(error: BaseException) -> Iterator[tuple[FrameType, int]]:
    """From the innermost frame of the innermost error outwards."""
    if error.__cause__ is not None:
        yield from _frames(error.__cause__)
    yield from reversed(list(traceback.walk_tb(error.__traceback__)))


def _in_hand(frame: FrameType, line: int) -> list[object]:
    """The variables of the loops that the frame is in, and then its arguments.

    Any other variable may be left over from a node that gave no trouble.
    """
    source = "".join(linecache.getlines(frame.f_code.co_filename))
    try:
        statements = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        statements = []
    names = [
        name.id
        for loop in reversed(statements)
        if isinstance(loop, ast.For) and loop.lineno <= line <= (loop.end_lineno or 0)
        for name in ast.walk(loop.target)
        if isinstance(name, ast.Name)
    ]
    return [frame.f_locals.get(name) for name in (*names, *inspect.getargvalues(frame).args)]


def _as_node(value: object) -> Node | None:
    """coremltools has nodes of its own: its frontend's keep `meta`, and MIL's a stack trace."""
    if isinstance(value, Node):
        return value
    if not type(value).__module__.startswith("coremltools."):
        return None
    fields = getattr(value, "__dict__", {})
    scopes = {source.name: data for source, data in (fields.get("scopes") or {}).items()}
    node = Graph().create_node("call_function", _as_node)
    node.target = fields.get("kind") or type(value).__name__
    node.meta = fields.get("meta") or {"stack_trace": scopes.get("EXIR_STACK_TRACE", [""])[0]}
    return node


def _as_exported(node: Node) -> str:
    """The operator that `node` was before any decomposition, which is the one the user called."""
    name = locate(node).operator
    sources = node.meta.get("from_node")
    while sources:
        if sources[0].target.startswith("aten."):
            name = sources[0].target
        sources = sources[0].from_node
    return name
