"""What XNNPACK gets wrong. Two rules mend shared constants, and the gate refuses the rest."""

from collections.abc import Collection

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from core_dimorder._upstream import EDGE_DEQUANTIZE, SOFTMAX, TAG, xnnpack_layout_operators
from core_dimorder.graph import (
    CONVOLUTIONS,
    arguments,
    is_convolution,
    is_dequantize,
    is_tensor,
    name_of,
    operand,
    operator_of,
    packet_of,
    rank,
)
from core_dimorder.graph.restriding import insert_call
from core_dimorder.graph.state import buffers_of
from core_dimorder.rules.context import Context
from core_dimorder.rules.rule import Rewrite, Rule

aten = torch.ops.aten

_CONVOLUTIONS = CONVOLUTIONS - {aten.conv3d, aten.conv_transpose3d}  # XNNPACK has neither.
_LAYERS = {*_CONVOLUTIONS, aten.linear}
_OTHER_STORERS = ("addmm", "mm", "matmul", "prelu")
_OVER_CHANNELS = "in NHWC would take it over the channels"
_OVERTAKES = "would transpose its operand for the sake of a later reader"


def stores(reader: Node, tensor: Node) -> bool:
    """Whether XNNPACK keeps its own copy of `tensor` for `reader`. Others it reads on each run."""
    name = name_of(reader)
    takes_weights = packet_of(reader) in _LAYERS or name in _OTHER_STORERS or "batch_norm" in name
    is_weight = takes_weights and (name == "addmm" or tensor is not operand(reader))
    return is_dequantize(reader) or (is_weight and (name != "matmul" or rank(tensor) == 2))


def read_on_each_run(program: ExportedProgram, buffers: Collection[str]) -> None:
    """Put a clone between these buffers and the readers for which XNNPACK would store them."""
    for node, name in buffers_of(program).items():
        for reader in [user for user in node.users if name in buffers and stores(user, node)]:
            reader.replace_input_with(node, insert_call(reader, aten.clone.default, node))
            program.graph_module.recompile()


def wrong_among(program: ExportedProgram, share: Collection[Node]) -> dict[Node, str]:
    """The nodes of XNNPACK's `share` that it gets wrong for their neighbours' sake, and how."""
    context = Context.of(program)
    sharers = (n for n in share if _unshare_weight(n, context) or _unshare_bias(n, context))
    found = dict.fromkeys(sharers, "would change a constant that it shares with another operator")
    found |= dict.fromkeys(_overtaken_readers(share), _OVERTAKES)
    return found | dict.fromkeys(_exposed_softmaxes(share), _OVER_CHANNELS)


def _unshare_weight(node: Node, context: Context) -> Rewrite | None:
    """XNNPACK stores a constant once, transposed as the first of its readers wants it."""
    if packet_of(node) not in _CONVOLUTIONS:
        return None
    reader, weight = node, arguments(node)["weight"]
    if is_dequantize(weight) and len(weight.users) == 1:
        reader, weight = weight, operand(weight)
    if len(_forms(weight, node.meta.get(TAG))) < 2 or (value := context.stored(weight)) is None:
        return None
    reason = "given its own copy of a shared weight, which XNNPACK would transpose for all readers"
    return Rewrite(reason, {}, constants={(reader, weight): value.detach().clone()}, is_needed=True)


def _unshare_bias(node: Node, context: Context) -> Rewrite | None:
    """XNNPACK stores a bias once, as integers at the scale of the first layer that reads it."""
    given = arguments(node) if packet_of(node) in _LAYERS else {}
    if (bias := given.get("bias")) is None or not is_dequantize(given["weight"]):
        return None
    readers = [user for user in bias.users if _tag_of(user) == _tag_of(node)]
    if len(readers) < 2 or (value := context.stored(bias)) is None:
        return None
    reason = "given its own copy of a shared bias, which XNNPACK would quantize for all readers"
    return Rewrite(reason, {}, constants={(node, bias): value.detach().clone()}, is_needed=True)


UNSHARE = (
    Rule("unshare-weight", _CONVOLUTIONS, _unshare_weight),
    Rule("unshare-bias", _LAYERS, _unshare_bias),
)


def _forms(weight: Node, tag: object) -> set[object]:
    """The forms in which the readers of `weight` in one partition need it."""
    found: set[object] = set()
    for user in (user for user in weight.users if user.meta.get(TAG) == tag):
        if is_dequantize(user):
            found |= _forms(user, tag)
        elif is_convolution(user) and (given := arguments(user))["weight"] is weight:
            # A 1-D convolution adds an axis to the stored tensor, once for each reader.
            form = operator_of(user), given.get("transposed"), given["groups"]
            found.add(user if rank(weight) == 3 else form)
        else:
            found.add(None)
    return found


def _tag_of(node: Node) -> object:
    return node.meta.get(TAG)


def _in_nhwc(share: Collection[Node]) -> set[Node]:
    """The values that XNNPACK holds in NHWC, as it does from a convolution on."""
    makes_nhwc, makes_nchw = xnnpack_layout_operators()
    found: set[Node] = set()
    for node in (node for node in share if node.target not in makes_nchw):
        sources = [n for n in node.all_input_nodes if _tag_of(n) == _tag_of(node)]
        keeps_rank = not is_tensor(node) or rank(node) == 4
        if keeps_rank and (node.target in makes_nhwc or not found.isdisjoint(sources)):
            found.add(node)
    return found


def _exposed_softmaxes(share: Collection[Node]) -> list[Node]:
    """In NHWC, XNNPACK takes a softmax over W for one over C."""
    return [n for n in sorted(_in_nhwc(share)) if n.target == SOFTMAX and n.args[1] in (3, -1)]


def _overtaken_readers(share: Collection[Node]) -> list[Node]:
    """Each reader of a dequantize that would get it in another layout than it was built for.

    When one reader needs a transpose, XNNPACK gives that to all of them, the earlier ones too.
    """
    in_nhwc, members, found = _in_nhwc(share), set(share), []
    makes_nhwc, _ = xnnpack_layout_operators()
    for value in (node for node in share if node.target == EDGE_DEQUANTIZE):
        inside = sorted(u for u in value.users if u in members and _tag_of(u) == _tag_of(value))
        layouts = [user in in_nhwc or user.target in makes_nhwc for user in inside]
        if len(value.users) > len(inside):
            layouts.append(False)  # A delegate's results come last, and are in NCHW.
        if len(set(layouts)) > 1 and (value in in_nhwc) == layouts[0]:
            found += inside[: layouts.index(not layouts[0])]
    return found
