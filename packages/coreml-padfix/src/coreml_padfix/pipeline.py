"""Find the coremltools passes that would break a legal partition, so that it can go without them.

In doubt a pass is left out. That loses at most a fusion, while keeping it could stop the program
from loading.
"""

import re
from collections.abc import Iterator, Sequence

import torch
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from core_dimorder import Finding
from core_dimorder.graph import arguments, is_tensor, operator_of, reachable, shape
from core_dimorder.movement import Pad
from coreml_padfix.limits import NATIVE_AXES, fits

aten = torch.ops.aten

# Operators that are sure to reach MIL, and so keep their neighbours apart. Most others can vanish
# on the way: a clone, a cast, a reshape there and back, a product with one.
_BARRIERS = re.compile(r"conv(?!ert)|linear\.|mm\.|matmul|norm|relu|silu|gelu|sigmoid|tanh|softmax")
_TRANSPOSES = re.compile(r"\.(permute|transpose|t|einsum)(_copy)?\.")
_GATHERS = (aten.index_select.default, aten.index.Tensor)
_INT16_MAX = torch.iinfo(torch.int16).max


def _name(node: Node) -> str:
    return str(operator_of(node) or node.target)


def _adjacent(node: Node) -> Iterator[Node]:
    """The nodes that may read `node` in MIL, with at most pads and transposes in between."""

    def readers(source: Node) -> list[Node]:
        tag = node.meta["delegation_tag"]
        return [user for user in source.users if user.meta.get("delegation_tag") == tag]

    between = reachable([node], lambda n: [user for user in readers(n) if _may_vanish(user, n)])
    return (user for source in between for user in readers(source))


def _may_vanish(node: Node, operand: Node) -> bool:
    """Whether coremltools might remove `node`, or move it out of the way as it does a pad."""
    before, after = operand.meta.get("val"), node.meta.get("val")
    if _BARRIERS.search(_name(node)) or not isinstance(after, Tensor | list | tuple):
        return False
    if isinstance(before, Tensor) and isinstance(after, Tensor):
        return bool(Pad.of(node)) or not statically_known_true(before.numel() != after.numel())
    return True


def _transposes_before_a_convolution(node: Node) -> Iterator[Node]:
    for user in _adjacent(node):
        if _TRANSPOSES.search(_name(user)) and any("conv" in _name(n) for n in _adjacent(user)):
            yield user


def _keeps_the_last_axes_last(transpose: Node) -> bool:
    if operator_of(transpose) is not aten.permute_copy.default:
        return False
    order = arguments(transpose)["dims"]
    return all(axis % len(order) >= len(order) - NATIVE_AXES for axis in order[-NATIVE_AXES:])


def _moves_a_pad(node: Node) -> bool:
    pad = Pad.of(node)
    if pad is None or pad.mode == "constant":
        return False
    return not all(map(_keeps_the_last_axes_last, _transposes_before_a_convolution(node)))


def _merges_pads(node: Node) -> bool:
    if (first := Pad.of(node)) is None:
        return False
    for second in filter(None, map(Pad.of, _adjacent(node))):
        if first.is_symbolic or second.is_symbolic:
            return True
        if first.mode == second.mode != "constant" and _outgrows(second, first.tensor):
            return True
    return False


def _outgrows(pad: Pad, x: Tensor) -> bool:
    return any(
        amount > 0 and not (-axis <= x.dim() and fits(pad.mode, amount, x.shape[axis]))
        for axis, pair in pad.widths.items()
        for amount in pair
    )


def _mistakes_a_concat(node: Node) -> bool:
    """The pass looks for a tensor between single slices of itself, and trusts what it finds."""
    if operator_of(node) is not aten.cat.default:
        return False
    parts = arguments(node)["tensors"]
    middle = len(parts) // 2
    slices = [
        arguments(part)
        for part in parts
        if operator_of(part) is aten.slice_copy.Tensor and part.args[0] is parts[middle]
    ]
    if len(parts) % 2 == 0 or not slices:
        return False
    if any(isinstance(bounds[key], Node) for bounds in slices for key in ("start", "end")):
        return True
    x = parts[middle].meta["val"]
    if slices[0]["start"] != middle or slices[0]["dim"] % x.dim() < x.dim() - NATIVE_AXES:
        return False
    return not x.is_floating_point() or any(_transposes_before_a_convolution(node))


def _narrows_integers(node: Node) -> bool:
    target = operator_of(node)
    if target in _GATHERS and not node.meta["val"].is_floating_point():
        return True
    # coremltools reads a size with a gather as well.
    reads_sizes = target in (*_GATHERS, aten.full.default) or (
        (pad := Pad.of(node)) is not None and pad.is_symbolic
    )
    return reads_sizes and not all(
        isinstance(size, int) or statically_known_true(size <= _INT16_MAX)
        for value in filter(is_tensor, (node, *node.all_input_nodes))
        for size in shape(value)
    )


def _mixes_groups(node: Node) -> bool:
    """These passes read a transposed convolution's weight as if it had one group."""
    given = arguments(node)
    is_transposed = given.get("transposed") or "conv_transpose" in _name(node)
    return bool(is_transposed) and given["groups"] > 1 and shape(given["weight"])[1] > 1


# Each pass, the node at which it would go wrong, and what it could do there.
_HAZARDS = (
    ("fuse_pad_conv", _moves_a_pad, "move this pad off the last two axes"),
    ("merge_consecutive_paddings", _merges_pads, "make one illegal pad of this and the next"),
    ("use_reflection_padding", _mistakes_a_concat, "fail on this concat, or make an illegal pad"),
    ("add_int16_cast", _narrows_integers, "cut integers or sizes to 16 bits"),
    ("fuse_conv_batchnorm", _mixes_groups, "scale the wrong channels of this convolution"),
    ("fuse_conv_scale", _mixes_groups, "scale the wrong channels of this convolution"),
)


def safe_specs(
    nodes: Sequence[Node], specs: list[CompileSpec]
) -> tuple[list[CompileSpec], list[Finding]]:
    """The user's `specs`, less the passes that would break the partition `nodes`."""
    passes = list(CoreMLBackend.pass_pipeline_from_compile_specs(specs).passes)
    findings = []
    for name, is_at_risk, harm in _HAZARDS:
        if f"common::{name}" in passes and (node := next(filter(is_at_risk, nodes), None)):
            passes = [other for other in passes if other != f"common::{name}"]
            reason = f"common::{name} is left out of this delegate: it could {harm}"
            findings.append(Finding.at(node, rule="leave-out-pass", kind="notice", reason=reason))
    if not findings:
        return specs, []
    pipeline = CoreMLBackend.generate_pass_pipeline_compile_spec(passes)
    return [*(spec for spec in specs if spec.key != pipeline.key), pipeline], findings
