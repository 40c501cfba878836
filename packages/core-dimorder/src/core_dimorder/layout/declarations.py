"""Make the `.pte` declare what its kernels write, where ExecuTorch's tracer says otherwise.

These run just before memory planning. Nothing may trace the graph after them.
"""

import copy

from executorch.exir.tensor import TensorSpec, stride_from_dim_order
from torch.fx import GraphModule, Node

from core_dimorder._upstream import FOURIER_TRANSFORMS, LAYOUT_COPY, pytree
from core_dimorder.graph import all_nodes
from core_dimorder.layout.boundary import TO_CHANNELS_LAST_3D
from core_dimorder.layout.strides import Layout


def declare_true_layouts(root: GraphModule) -> None:
    for node in list(all_nodes(root)):
        if node.target in FOURIER_TRANSFORMS:
            _write_contiguous(node)
        if node.meta.get(TO_CHANNELS_LAST_3D) and node.target is LAYOUT_COPY:
            node.update_kwarg("dim_order", Layout.CHANNELS_LAST.dim_order(5))
            _declare(node.meta["spec"], Layout.CHANNELS_LAST)
        elif node.op == "call_function":
            # No kernel writes a third layout, but `nonzero` and what follows it are traced in one.
            for spec in pytree.tree_leaves(node.meta.get("spec")):
                if isinstance(spec, TensorSpec) and not _is_known(list(spec.dim_order)):
                    _declare(spec, Layout.CONTIGUOUS)


def _write_contiguous(node: Node) -> None:
    """An FFT over the channels is traced as channels_last, which its kernel refuses to write."""
    traced = node.meta["spec"]
    order = list(traced.dim_order)
    if order == sorted(order) or not _is_known(order):
        return
    if readers := [user for user in node.users if user.target is not LAYOUT_COPY]:
        with node.graph.inserting_after(node):
            as_traced = node.graph.call_function(LAYOUT_COPY, (node,), {"dim_order": order})
        as_traced.meta = dict(node.meta)
        for reader in readers:
            reader.replace_input_with(node, as_traced)
        node.meta["spec"] = copy.copy(traced)
    _declare(node.meta["spec"], Layout.CONTIGUOUS)


def _is_known(order: list[int]) -> bool:
    layouts = list(Layout) if len(order) in (4, 5) else [Layout.CONTIGUOUS]
    return any(order == layout.dim_order(len(order)) for layout in layouts)


def _declare(spec: TensorSpec, layout: Layout) -> None:
    order = layout.dim_order(len(spec.shape))
    spec.dim_order = tuple(order)
    spec.stride = tuple(stride_from_dim_order(spec.shape, order))
