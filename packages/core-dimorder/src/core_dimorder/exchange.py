"""What the switch does with a call: stock's partitioners and quantizers become ours.

An add-on names an entry point after the stock package that it serves. That loads a table from each
stock class to a function, which makes our class for an object of stock's.
"""

import copy
import re
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from importlib.metadata import EntryPoint, entry_points
from typing import Any
from weakref import WeakKeyDictionary

from torchao.quantization.pt2e.quantizer import ComposableQuantizer

from core_dimorder._upstream import pytree
from core_dimorder.findings import Finding
from core_dimorder.manager import LayoutProgramManager
from core_dimorder.rules.bases import RulePartitioner, RuleQuantizer

_GROUP = "core_dimorder.counterparts"
_OWN = EntryPoint("executorch.backends.xnnpack", "core_dimorder.xnnpack.counterparts:TABLE", _GROUP)
_ADD_ONS = {
    "executorch.backends.arm": "arm-flip",
    "executorch.backends.apple.coreml": "coreml-padfix",
}
_BACKEND = re.compile(r"executorch\.backends\.(?!transforms)(apple\.)?\w+")
_RUN_RULES = RulePartitioner | RuleQuantizer
# Our functions call stock's, which must then be stock's.
_is_inside = ContextVar("is_inside", default=False)


class Exchange:
    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self._notes: set[str] = set()
        self._has_lowered = self._has_other_backend = False
        self._tables = {each.name: each for each in (_OWN, *entry_points(group=_GROUP))}
        # A quantizer remembers a model's branches from call to call, so ours is made once.
        self._ours: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

    def call(self, original: Any, ours: Any, args: Any, kwargs: Any) -> Any:
        if _is_inside.get():
            return original(*args, **kwargs)
        self._has_lowered |= not original.__name__.startswith("prepare")
        used: list[Any] = []
        args, kwargs = pytree.tree_map(lambda given: self._exchanged(given, used), (args, kwargs))
        # Such as Cortex-M, whose passes need the channels_last that our entry point takes away.
        if self._has_other_backend and not any(isinstance(each, _RUN_RULES) for each in used):
            ours = original
        token = _is_inside.set(True)
        try:
            result = ours(*args, **kwargs)
        finally:
            _is_inside.reset(token)
        for each in (*used, result):
            if isinstance(each, _RUN_RULES | LayoutProgramManager):
                known = set(map(id, self.findings))  # A partitioner can serve several methods.
                self.findings += [finding for finding in each.findings if id(finding) not in known]
        return result

    def _exchanged(self, given: Any, used: list[Any]) -> Any:
        result = given
        if type(given) is ComposableQuantizer:
            result = copy.copy(given)
            result.quantizers = [self._exchanged(each, used) for each in given.quantizers]
        elif not isinstance(given, _RUN_RULES) and (make := self._maker(type(given))):
            result = self._ours.setdefault(given, make(given))
            vars(result).update(vars(given))  # The caller's settings, however they were made.
        used.append(result)
        return result

    def _maker(self, kind: type) -> Any:
        matches = (_BACKEND.match(base.__module__) for base in kind.__mro__)
        package = next((match[0] for match in matches if match), None)
        if package in self._tables:
            if kind in (table := self._tables[package].load()):
                return table[kind]
            if issubclass(kind, tuple(table)):
                self._notes.add(f"{kind.__name__} was left alone, since it is your own subclass")
        elif package in _ADD_ONS:
            self._notes.add(f"{kind.__name__} stayed stock's: install {_ADD_ONS[package]}")
        elif package:
            self._has_other_backend = True
            self._notes.add(f"lowerkit has nothing for {package}, so that stayed stock's")
        return None

    def summary(self) -> Iterator[str]:
        if not self._has_lowered:
            yield "saw no lowering: no to_edge_transform_and_lower or to_backend in this process"
        for kind in ("rewritten", "refused"):
            counts = Counter(finding.rule for finding in self.findings if finding.kind == kind)
            if counts or (kind == "rewritten" and self._has_lowered):
                rules = ", ".join(f"{count} {rule}" for rule, count in counts.most_common())
                yield f"{kind}: {rules or 'nothing'}"
        yield from sorted(self._notes)
