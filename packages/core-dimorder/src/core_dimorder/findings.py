"""What a rule or a pass did to a model, told in the terms of that model."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Literal, Self

import executorch
import torch
from torch.fx import Node

from core_dimorder._upstream import NO_MODULE, OpOverload

Kind = Literal["rewritten", "refused", "copy", "notice", "violation"]

_FRAME = re.compile(r'File "(?P<file>.+)", line (?P<line>\d+)')
_TOOLCHAIN = [Path(folder) for package in (torch, executorch) for folder in package.__path__]
_TOOLCHAIN.append(Path(torch.__file__).parents[1] / "torchao")


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing that happened to one operator, where the user wrote it, and why.

    `kind` is one of:

    - `rewritten`: a rule replaced the operator.
    - `refused`: the operator needs a rule that cannot apply, or stays off its delegate.
    - `copy`: a layout copy of `nbytes` bytes runs because of the operator.
    - `notice`: something that the caller of the lowered program must know.
    - `violation`: the lowered program breaks a rule of its backend.
    """

    rule: str
    kind: Kind
    operator: str
    reason: str
    module: str = ""
    file: str = ""
    line: int | None = None
    nbytes: int | None = None
    #: The cycles that a rewrite saves, as the backend's compiler estimates them.
    cycles: int | None = None

    @classmethod
    def at(
        cls,
        node: Node,
        *,
        rule: str,
        kind: Kind,
        reason: str,
        nbytes: int | None = None,
        cycles: int | None = None,
    ) -> Self:
        """Describe `node`, taking its operator, module path and source line from the graph."""
        file, line = _source_line(node)
        return cls(
            rule=rule,
            kind=kind,
            operator=_operator(node),
            reason=reason,
            module=_module_path(node),
            file=file,
            line=line,
            nbytes=nbytes,
            cycles=cycles,
        )

    def __str__(self) -> str:
        source = f"{PurePath(self.file).name}:{self.line}" if self.file else ""
        where = "  ".join(part for part in (source, self.module, self.operator) if part)
        size = "" if self.nbytes is None else f" ({self.nbytes:,} bytes)"
        saving = "" if self.cycles is None else f" (saves about {self.cycles:,} cycles)"
        return f"{where}\n  {self.reason}{size}{saving}"


def _operator(node: Node) -> str:
    if node.op == "placeholder":
        return f"input {node.name}"
    if node.op == "output":
        return "output"
    if isinstance(node.target, OpOverload | str):
        return str(node.target)
    return str(getattr(node.target, "__name__", node.target))


def _module_path(node: Node) -> str:
    """In a model with a shared layer, export may record a path from the caller, not the root."""
    stack = node.meta.get("nn_module_stack") or {}
    root = outer = ""
    for path in (path for path, _ in stack.values() if path != NO_MODULE):
        path = path.removeprefix("L['self']").lstrip(".")
        if outer and "." not in path:
            root = f"{root}{outer}."
        outer = path
    return root + outer


def _source_line(node: Node) -> tuple[str, int | None]:
    """The innermost frame of the user's: `self.conv(x)`, and not the body of `nn.Conv2d`."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    frames = [(file, line) for file, line in frames if not file.startswith("<eval_with_key>")]
    own = [
        (file, line) for file, line in frames if not any(map(Path(file).is_relative_to, _TOOLCHAIN))
    ]
    # A layer in an `nn.Sequential` has no such frame, and its module path says more than torch's.
    if not own:
        return "", None
    file, line = own[-1]
    return file, int(line)
