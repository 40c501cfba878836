"""The operators around a flip that can run in any layout, and the layouts at their edges.

By now Arm's backend has wrapped each convolution in permutes, and has cancelled those that meet.
It moves none across a flip, so they pile up on both sides of one:

    conv -> permute -> [ flip -> add ] -> permute -> conv
            `source'     `members'        `sink'
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from executorch.backends.arm.tosa.mapping import TosaSpecialDtype
from torch.fx import Node

from arm_flip._upstream import exir_ops
from arm_flip.lowering.target import is_marked
from core_dimorder.graph import arguments, dtype, is_static, operand, rank, shape
from core_dimorder.movement.flips import flipped_axes
from core_dimorder.movement.symmetries import is_pointwise

# A layout: the axis of the region at each position in memory, or None for an axis of size 1.
Layout = tuple[int | None, ...]

FLIP = exir_ops.edge.aten.flip.default
PERMUTE = exir_ops.edge.aten.permute_copy.default
VIEW = exir_ops.edge.aten.view_copy.default
CAT = exir_ops.edge.aten.cat.default
SLICE = exir_ops.edge.aten.slice_copy.Tensor

_LAYERS = {"CONV2D", "DEPTHWISE_CONV2D", "TRANSPOSE_CONV2D", "AVG_POOL2D", "MAX_POOL2D", "RESIZE"}


@dataclass(frozen=True)
class Port:
    """`node` holds the elements of the region's `value`, arranged in `layout`."""

    node: Node
    value: Node
    layout: Layout


@dataclass(frozen=True)
class Region:
    """`nodes` are the `members` and the permutes and views out to the ports, in graph order."""

    members: list[Node]
    sources: list[Port]
    sinks: list[Port]
    nodes: list[Node]

    @classmethod
    def around(cls, members: Iterable[Node]) -> "Region":
        inside = set(members)
        ports = [port for member in sorted(inside) for port in _downstream(member)]
        outbound = {port.node for port in ports}
        sinks = [
            port
            for port in ports
            if any(
                user not in outbound or (user in inside and port.node not in inside)
                for user in port.node.users
            )
        ]
        outside = {value for member in inside for value in data_operands(member)} - inside
        chains = [_upstream(value, stop=outbound) for value in sorted(outside)]
        inbound = {port.node for chain in chains for port in chain[:-1]}
        sources = [chain[-1] for chain in chains]
        return cls(sorted(inside), sources, sinks, sorted(inbound | outbound))


def flips_with(flip: Node) -> set[Node]:
    """The run of flips of different axes that `flip` is part of."""
    return _connected(flip, lambda a, b: continues(a, b) or continues(b, a))


def movable_with(flip: Node) -> set[Node]:
    """All that is connected to `flip` through operators that can run in any layout."""
    return _connected(flip, lambda _, other: _is_movable(other))


def continues(first: Node, second: Node) -> bool:
    """Whether two flips can be read as one."""
    if not is_marked(first) or not is_marked(second) or list(first.users) != [second]:
        return False
    return not set(flipped_axes(first)) & set(flipped_axes(second))


def data_operands(node: Node) -> list[Node]:
    """The operands that share the layout of `node`. A lookup table does not."""
    return node.all_input_nodes[:1] if _tosa_name(node) == "TABLE" else node.all_input_nodes


def has_fixed_size(node: Node) -> bool:
    """Only a tensor of known, non-zero size has a layout and a cost."""
    return is_static(node) and 0 not in shape(node)


def is_layer(node: Node) -> bool:
    return _tosa_name(node) in _LAYERS


def layer_ended_by(node: Node) -> Node | None:
    """The convolution or the like that `node` is, or that it joins as a rescale or activation."""
    while _is_elementwise(node) and len(data_operands(node)) == len(operand(node).users) == 1:
        node = operand(node)
    return node if is_layer(node) else None


def dense_weight(layer: Node) -> Node | None:
    """The (outputs, height, width, inputs) weight of `layer`, if it is a plain convolution."""
    return layer.all_input_nodes[1] if _tosa_name(layer) == "CONV2D" else None


def _tosa_name(node: Node) -> str:
    """CONV2D for the operator `tosa.CONV2D.default`, and nothing outside that dialect."""
    dialect, _, rest = getattr(node.target, "__name__", "").partition(".")
    return rest.partition(".")[0] if dialect == "tosa" else ""


def _is_elementwise(node: Node) -> bool:
    return is_pointwise(node) or _tosa_name(node) in ("RESCALE", "TABLE")


def _is_movable(node: Node) -> bool:
    if not (is_marked(node) or node.target in (CAT, SLICE) or _is_elementwise(node)):
        return False
    values = (node, *data_operands(node))
    if not all(map(has_fixed_size, (node, *node.all_input_nodes))):
        return False
    if any(rank(value) != rank(node) for value in values):
        return False
    if any(dtype(v) == torch.bool or v.meta.get(TosaSpecialDtype.meta_key()) for v in values):
        return False
    if _tosa_name(node) == "RESCALE" and len(node.args[2]) > 1:  # type: ignore[arg-type]
        return False  # Its scales run along the last axis.
    return layer_ended_by(node) is None


def _connected(start: Node, joins: Callable[[Node, Node], bool]) -> set[Node]:
    found, pending = {start}, [start]
    while pending:
        node = pending.pop()
        users = [user for user in node.users if node in data_operands(user)]
        fresh = {other for other in (*data_operands(node), *users) if joins(node, other)} - found
        found |= fresh
        pending += fresh
    return found


def _rearranges(node: Node) -> bool:
    return node.target in (PERMUTE, VIEW) and all(map(has_fixed_size, (node, operand(node))))


def _upstream(value: Node, stop: set[Node]) -> list[Port]:
    """The ports from `value` up through permutes and views, for as far as they have a layout."""
    ports: list[Port] = []
    node, steps = value, list[Node]()
    while port := _port(node, value, steps, undo=False):
        ports.append(port)
        if node in stop or not _rearranges(node):
            break
        node, steps = operand(node), [node, *steps]
    return ports


def _downstream(value: Node, steps: Sequence[Node] = ()) -> list[Port]:
    """The ports from `value` down through permutes and views. `steps` starts at the far end."""
    node = steps[0] if steps else value
    port = _port(node, value, steps, undo=True)
    if port is None:
        return []
    further = (_downstream(value, [user, *steps]) for user in node.users if _rearranges(user))
    return [port, *(each for ports in further for each in ports)]


def _port(node: Node, value: Node, steps: Sequence[Node], *, undo: bool) -> Port | None:
    """Read the layout off the strides that a tensor has after `steps`, from `node` to `value`."""
    probe = torch.empty(shape(node), device="meta")
    for step in steps:
        if step.target == PERMUTE:
            dims = [dim % rank(step) for dim in arguments(step)["dims"]]
            probe = probe.permute([dims.index(i) for i in range(len(dims))] if undo else dims)
            continue
        try:
            probe = probe.view(shape(operand(step) if undo else step))
        except (RuntimeError, ValueError):  # It merges axes that are apart in memory.
            return None
    axes = [axis for axis, size in enumerate(probe.shape) if size > 1]
    order = sorted(axes, key=probe.stride, reverse=True)
    if [size for size in shape(node) if size > 1] != [probe.shape[axis] for axis in order]:
        return Port(node, value, tuple(order))
    return Port(node, value, tuple(order.pop(0) if size > 1 else None for size in shape(node)))
