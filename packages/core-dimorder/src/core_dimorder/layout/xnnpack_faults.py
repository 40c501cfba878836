"""What XNNPACK gets wrong, and the mends that need no rule. `xnnpack_gate.py` refuses the rest."""

from collections.abc import Collection

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from core_dimorder._upstream import (
    EDGE_DEQUANTIZE,
    SOFTMAX,
    TAG,
    TO_COPY,
    edge,
    rejects_copies,
    xnnpack_layout_operators,
)
from core_dimorder.findings import Finding
from core_dimorder.graph import (
    CONVOLUTIONS,
    arguments,
    is_convolution,
    is_dequantize,
    is_static,
    is_tensor,
    name_of,
    operand,
    operator_of,
    packet_of,
    provenance,
    rank,
    shape,
)
from core_dimorder.graph.drafts import ProgramDraft
from core_dimorder.graph.restriding import insert_call
from core_dimorder.graph.state import buffers_of
from core_dimorder.layout.boundary import RULE
from core_dimorder.layout.rewrite import insert_copy
from core_dimorder.layout.strides import Layout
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


def resize_factors(node: Node) -> list[float]:
    """PyTorch copies an axis that keeps its size, whatever its factor."""
    x, _, _, factors = arguments(node).values()
    axes = zip(shape(x)[2:], shape(node)[2:], factors or (), strict=False)
    return [1.0 if old == new else factor for old, new, factor in axes]


def has_other_steps(node: Node) -> bool:
    """Whether PyTorch steps through a resize by its `scale_factor`, and XNNPACK by its sizes."""
    if operator_of(node) is not aten.upsample_bilinear2d.vec or not is_static(node):
        return False
    axes = zip(shape(operand(node))[2:], shape(node)[2:], resize_factors(node), strict=False)
    is_off = any(abs(old * factor - new) > 1e-6 for old, new, factor in axes)
    return is_off and not arguments(node)["align_corners"]


def mendable(program: ExportedProgram, share: Collection[Node]) -> dict[Node, str]:
    """The nodes among XNNPACK's `share` that `mend` would change, with what XNNPACK does wrong."""
    context = Context.of(program)
    sharers = (n for n in share if _unshare_weight(n, context) or _unshare_bias(n, context))
    found = dict.fromkeys(sharers, "would change a constant that it shares with another operator")
    found |= {reader: _OVERTAKES for _, reader in _overtaken_readers(share)}
    return found | dict.fromkeys(_exposed_softmaxes(share), _OVER_CHANNELS)


def mend(draft: ProgramDraft, share: Collection[Node]) -> list[Finding]:
    """Nodes that have no tag yet may all come to be in one partition."""
    context, findings = Context(draft, None), []
    for node in share:
        for unshare in (_unshare_weight, _unshare_bias):
            if rewrite := unshare(node, context):
                (((reader, shared), value),) = rewrite.constants.items()
                own = draft.store(value)
                own.meta |= provenance(shared) | _tag_of(node)
                reader.replace_input_with(shared, own)
                reason = rewrite.reason
                findings.append(Finding.at(node, rule=RULE, kind="rewritten", reason=reason))
    for shared, reader in _overtaken_readers(share):
        own = insert_call(reader, shared.target, operand(shared), *shared.args[1:], **shared.kwargs)
        own.meta |= _tag_of(reader)
        reader.replace_input_with(shared, own)
        reason = f"given a dequantize of its own: XNNPACK {_OVERTAKES}"
        findings.append(Finding.at(reader, rule=RULE, kind="rewritten", reason=reason))
    for node in _exposed_softmaxes(share):
        _shield(node, skips_dim_order=rejects_copies(draft.program))
        reason = f"given a contiguous operand: XNNPACK {_OVER_CHANNELS}"
        findings.append(Finding.at(node, rule=RULE, kind="rewritten", reason=reason))
    return findings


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


UNSHARE_WEIGHT = Rule("unshare-weight", _CONVOLUTIONS, _unshare_weight)
UNSHARE_BIAS = Rule("unshare-bias", _LAYERS, _unshare_bias)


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


def _tag_of(node: Node) -> dict[str, object]:
    return {TAG: node.meta[TAG]} if TAG in node.meta else {}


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


def _overtaken_readers(share: Collection[Node]) -> list[tuple[Node, Node]]:
    """Each dequantize with a reader that would get it in another layout than it was built for.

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
            found += [(value, user) for user in inside[: layouts.index(not layouts[0])]]
    return found


def _shield(softmax: Node, *, skips_dim_order: bool) -> None:
    """Ahead of a reshape or a copy to contiguous, XNNPACK transposes back."""
    source = operand(softmax)
    sizes = [size if isinstance(size, int) else -1 for size in shape(source)]
    if sizes.count(-1) <= 1:
        shield = insert_call(softmax, edge.aten.view_copy.default, source, sizes)
    elif is_dequantize(source):
        reason = (
            "cannot be lowered: XNNPACK would take it over the wrong axis here. "
            "Flatten its operand to rank 3 in the model."
        )
        raise ValueError(str(Finding.at(softmax, rule=RULE, kind="refused", reason=reason)))
    elif skips_dim_order:
        shield = insert_call(softmax, TO_COPY, source, memory_format=torch.contiguous_format)
    else:
        shield = insert_copy(source, Layout.CONTIGUOUS, before=softmax)
    shield.meta |= _tag_of(softmax)
    softmax.replace_input_with(source, shield)
