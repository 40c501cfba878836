"""Run a graph in PyTorch, and leave its weights, its buffers and the random state as they are."""

import copy
import itertools
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Interpreter, Node

from core_dimorder._upstream import COND, pytree, version_of
from core_dimorder.graph import aliasing
from core_dimorder.graph.calls import operator_of

# On inputs that its author did not expect, a loop may never end.
_MAX_BODY_CALLS = 2_000

Visitor = Callable[[Node, Any], None]


def run(
    root: GraphModule, given: Mapping[str, Any], visit: Visitor = lambda node, result: None
) -> dict[str, Any]:
    """All that `root` gives, by name: its outputs, and the inputs and buffers that it changes.

    `given` has a value for each placeholder. `visit` sees each operator's result, and may edit it.
    An operator from outside PyTorch that fails raises NotImplementedError.
    """
    runner = _Runner(root, visit)
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        inputs = {n: runner.own(n, given[n.name]) for n in root.graph.find_nodes(op="placeholder")}
        outputs = runner.run(initial_env=inputs, enable_io_processing=False)
    results = {f"output {i}": value for i, value in enumerate(pytree.tree_leaves(outputs))}
    for name, (start, now) in runner.copies.items():
        if version_of(now) and not torch.equal(start, now):
            results[f"what is written to {name}"] = now
    return results | {f"branch result {i}": value for i, value in enumerate(runner.untaken)}


class _Runner(Interpreter):
    def __init__(self, module: GraphModule, visit: Visitor, outer: "_Runner | None" = None) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.copies: dict[str, tuple[Tensor, Tensor]] = {}
        self.untaken: list[Any] = outer.untaken if outer else []
        self._calls: itertools.count[int] = outer._calls if outer else itertools.count()
        self._visit = visit

    def own(self, node: Node, value: Any) -> Any:
        """A copy of what may be written. No schema says that a batch norm writes its buffers."""
        is_weight = isinstance(value, nn.Parameter) and not aliasing.is_written(node)
        if is_weight or not isinstance(value, Tensor):
            return value
        if (name := str(node.target)) not in self.copies:
            self.copies[name] = value, value.detach().clone()
        return self.copies[name][1]

    def run_node(self, node: Node) -> Any:
        try:
            result = super().run_node(node)
        except Exception as error:
            if getattr(operator_of(node), "namespace", "aten") != "aten":
                raise NotImplementedError(f"{node.target} fails: {error}") from error
            raise
        if isinstance(result, GraphModule):
            return partial(self._call_body, result)
        if node.op == "call_function":
            self._visit(node, result)
        return self.own(node, result) if node.op == "get_attr" else result

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is not COND:
            return target(*args, **kwargs)
        is_true, if_true, if_false, operands = args
        taken, other = (if_true, if_false) if is_true else (if_false, if_true)
        try:
            self.untaken += pytree.tree_leaves(other(*operands))
        except (IndexError, RuntimeError):  # The condition may be there to prevent this.
            self.untaken.append(None)
        return taken(*operands)

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        return copy.deepcopy(self.fetch_attr(target))(*args, **kwargs)  # It may be an observer.

    def _call_body(self, body: GraphModule, *operands: Any) -> Any:
        if next(self._calls) > _MAX_BODY_CALLS:
            raise RuntimeError(f"a loop has not ended after {_MAX_BODY_CALLS:,} steps")
        return _Runner(body, self._visit, self).run(*operands, enable_io_processing=False)
