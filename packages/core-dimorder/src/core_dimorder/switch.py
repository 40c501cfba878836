"""The switch: while it is on, stock's lowering and quantization act as ours.

An exporter has often imported stock's functions already, so new values for their names would not
reach it. The function objects themselves get other code, which hands each call to `Exchange`.
"""

import contextlib
import sys
from collections.abc import Iterator
from functools import partial
from pkgutil import resolve_name
from types import FunctionType
from typing import Any

from core_dimorder._upstream import undecorated
from core_dimorder.findings import Finding

_TORCHAO = "torchao.quantization.pt2e.quantize_pt2e"
# Each function that takes a partitioner or a quantizer, and ours for it, if there is one.
_ROUTES = {
    "executorch.exir:to_edge_transform_and_lower": "core_dimorder:to_edge_transform_and_lower",
    "executorch.exir.backend.partitioner:Partitioner.__call__": None,  # Every `to_backend`.
    f"{_TORCHAO}:prepare_pt2e": "core_dimorder:prepare_pt2e",
    f"{_TORCHAO}:prepare_qat_pt2e": None,
    "core_dimorder:to_edge_transform_and_lower": None,
    "core_dimorder:prepare_pt2e": None,
    "core_dimorder.manager:LayoutProgramManager.to_backend": None,
}
_undo = contextlib.ExitStack()
_open_blocks: list[Any] = []


@contextlib.contextmanager
def enabled() -> Iterator[list[Finding]]:
    """Turn the switch on for the whole process, and end by saying on stderr what it did.

    Yields a list that collects the findings of each lowering and quantization.
    """
    from core_dimorder.exchange import Exchange  # It imports torchao, which takes seconds.

    exchange = _open_blocks[0] if _open_blocks else Exchange()
    _open_blocks.append(exchange)
    try:
        if len(_open_blocks) == 1:
            for name, ours in _ROUTES.items():
                _redirect(undecorated(resolve_name(name)), exchange, ours and resolve_name(ours))
        yield exchange.findings
    finally:
        _open_blocks.pop()
        if not _open_blocks:
            _undo.close()
            for line in exchange.summary():
                print(f"core_dimorder: {line}", file=sys.stderr)


def _redirect(function: Any, exchange: Any, ours: Any) -> None:
    original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    # The new code runs with the function's old globals, so a default is how it finds its way.
    target = {"_target": partial(exchange.call, original, ours or original)}
    for name, value in (("__kwdefaults__", target), ("__code__", _forward.__code__)):
        _undo.callback(setattr, function, name, getattr(function, name))
        setattr(function, name, value)


def _forward(*args: Any, _target: Any, **kwargs: Any) -> Any:
    return _target(args, kwargs)
