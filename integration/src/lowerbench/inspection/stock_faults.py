"""The faults of stock ExecuTorch that show in a `.pte`. Core ML's are among its load rules."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from executorch.exir import schema

from core_dimorder import Finding
from core_dimorder.layout.kernels import ELEMENTWISE, REDUCTIONS, SPATIAL
from lowerbench.inspection.pte import CORE_ML, Pte

_ELEMENTWISE, _BY_STRIDES = (
    {operator.__name__.split(".")[1] for operator in table}  # type: ignore[attr-defined]
    for table in (ELEMENTWISE, SPATIAL | REDUCTIONS)
)
# How the names of the operators end that XNNPACK runs in NHWC.
_IN_NHWC = ("2d", "2D", "PReLU")
_TO_NCHW = [0, 3, 1, 2]


def find(pte: Pte) -> list[Finding]:
    faults = [
        *_layouts(pte),
        *_state(pte),
        *(f for g in pte.xnnpack_graphs for f in _in_xnnpack(g)),
    ]
    return [
        Finding(rule=rule, kind="notice", operator=operator, reason=reason)
        for rule, operator, reason in faults
    ]


def _layouts(pte: Pte) -> Iterator[tuple[str, str, str]]:
    for name, arguments in pte.kernel_calls.values():
        tensors, kernel = _tensors(pte, arguments), name.partition("::")[2]
        is_uniform = len({str((x.sizes, x.dim_order)) for x in tensors}) == 1
        is_flat = is_uniform and kernel in (*_ELEMENTWISE, "copy", "copy_")
        converts = name.startswith("dim_order_ops::") or kernel == "sym_size"
        if not (is_flat or converts or kernel in _BY_STRIDES or all(map(_is_contiguous, tensors))):
            yield "dim-order", name, "it may refuse channels_last, or give wrong numbers in it"
    for call in pte.calls_of(CORE_ML).values():
        if not all(map(_is_contiguous, _tensors(pte, call.arguments))):
            yield "dim-order", call.backend, "Core ML takes a channels_last tensor for contiguous"


def _state(pte: Pte) -> Iterator[tuple[str, str, str]]:
    written_back = (c.arguments[0] for c in pte.kernel_calls.values() if c.name == "aten::copy_")
    for state in pte.values([index for index in written_back if index not in pte.plan.inputs]):
        if not state.data_buffer_idx:
            reason = "its initial value is not in the file, which is right only for zeros"
            yield "initial-state", f"buffer {state.sizes}", reason


def _in_xnnpack(graph: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    in_nhwc, readers = set(), defaultdict(set)
    for node in graph["xnodes"]:
        kind, fields = node["xnode_union_type"], node["xnode_union"]
        follows = any(key.startswith("input") and x in in_nhwc for key, x in fields.items())
        if follows and kind == "XNNSoftmax":
            reason = "it follows a convolution or a pool, so XNNPACK takes it over the wrong axis"
            yield "softmax-in-nhwc", kind, reason
        leaves = kind == "XNNStaticReshape" or fields.get("perm") == _TO_NCHW
        if kind.endswith(_IN_NHWC) or (follows and not leaves):
            in_nhwc.add(fields.get("output_id"))
        if "filter_id" in fields:
            readers[fields["filter_id"]].add(kind)
    for kinds in readers.values():
        if len(kinds) > 1:
            reason = "they share a weight, which XNNPACK has transposed for only one of them"
            yield "unshare-weight", " and ".join(sorted(kinds)), reason


def _tensors(pte: Pte, arguments: Any) -> list[schema.Tensor]:
    """The tensors among a call's `arguments`, with those in lists."""
    values = pte.values(arguments)
    values += [x for v in values if isinstance(v, schema.TensorList) for x in pte.values(v.items)]
    return [value for value in values if isinstance(value, schema.Tensor)]


def _is_contiguous(tensor: schema.Tensor) -> bool:
    return bool(tensor.dim_order == sorted(tensor.dim_order))
