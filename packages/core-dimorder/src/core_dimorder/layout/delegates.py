"""What a lowered delegate takes and gives. Its layouts were settled when it was lowered."""

from typing import Any, cast

from executorch.exir.delegate import executorch_call_delegate
from torch.fx import GraphModule, Node

from core_dimorder.findings import Finding
from core_dimorder.graph import tensor_of
from core_dimorder.layout.boundary import RULE, user_inputs, user_outputs
from core_dimorder.layout.strides import Layout, declared_layout


def lowered_module(call: Node) -> Any:
    return getattr(call.graph.owning_module, str(call.all_input_nodes[0].target))


def inner_input(call: Node, operand: Node) -> Node:
    """The placeholder through which the delegate's own program reads `operand`."""
    return user_inputs(lowered_module(call).original_module)[call.args[1:].index(operand)]


def inner_output(result: Node) -> Node:
    """The node of the delegate's own program that computes `result`, an item of its call."""
    call, index = result.all_input_nodes[0], cast("int", result.args[1])
    return user_outputs(lowered_module(call).original_module)[index]


def results(module: GraphModule) -> list[Node]:
    return [user for call in _calls(module) for user in call.users if tensor_of(user) is not None]


def refuse_foreign_layouts(module: GraphModule) -> None:
    """Raise if a delegate was lowered for a channels_last tensor that a custom operator makes.

    In `module` everything else is contiguous. A copy after that operator would be no remedy, since
    the partitioner could take the copy too.
    """
    for call in _calls(module):
        for operand in call.all_input_nodes[1:]:
            values = [tensor_of(operand), tensor_of(inner_input(call, operand))]
            if all(v is not None and declared_layout(v) is Layout.CHANNELS_LAST for v in values):
                reason = (
                    "cannot be lowered: it makes a channels_last tensor from contiguous ones, "
                    f"which {lowered_module(call).backend_id} may misread. Have it return a "
                    "contiguous tensor."
                )
                finding = Finding.at(operand, rule=RULE, kind="refused", reason=reason)
                raise ValueError(str(finding))


def _calls(module: GraphModule) -> list[Node]:
    return list(module.graph.find_nodes(op="call_function", target=executorch_call_delegate))
