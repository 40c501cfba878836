"""Every import of a private name of ExecuTorch or torch, so that a release breaks one file."""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # Defines the quantized operators.
import torch.utils._pytree as pytree
from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from executorch.exir.dialects._ops import ops
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from executorch.exir.program._program import lift_constant_tensor_pass
from executorch.exir.verification.verifier import EXIREdgeDialectVerifier
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.wrap import wrap_with_autocast, wrap_with_set_grad_enabled
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

__all__ = ["OpOverload", "OpOverloadPacket", "is_fake", "lift_constant_tensor_pass", "pytree"]

edge = ops.edge
quantized = torch.ops.quantized_decomposed
_aten = torch.ops.aten

ASSERT_METADATA = _aten._assert_tensor_metadata.default
CORE_SOFTMAX, NEAREST_EXACT = _aten._softmax.default, _aten._upsample_nearest_exact2d.vec
PAD_ENUM, PAD_CIRCULAR = _aten._pad_enum.default, _aten._pad_circular.default
REGIONS = (wrap_with_autocast, wrap_with_set_grad_enabled)
COND = torch.ops.higher_order.cond
# Reshapes that share their operand's memory.
HIDDEN_VIEWS = (_aten._unsafe_view.default, _aten._reshape_alias.default)
SOFTMAX = edge.aten._softmax.default
EDGE_BATCH_NORM = edge.aten._native_batch_norm_legit_no_training.default
EDGE_DEQUANTIZE = edge.quantized_decomposed.dequantize_per_tensor.default
LAYOUT_COPY = edge.dim_order_ops._to_dim_order_copy.default
LAYOUT_CLONE = edge.dim_order_ops._clone_dim_order.default
LAYOUT_EMPTY = edge.dim_order_ops._empty_dim_order.default
FOURIER_TRANSFORMS = (edge.aten._fft_r2c.default, edge.aten._fft_c2r.default)
# The key of a node's metadata under which a partitioner names its partition.
TAG = "delegation_tag"
# The key that has the emitter store the first value of a written buffer.
INITIALIZED = "et_init_buffer"
# The module path that export gives to a node that it adds itself.
NO_MODULE = "_empty_nn_module_stack_from_metadata_hook"


def unwrapped(target: object) -> OpOverload | None:
    overload = target._op if isinstance(target, EdgeOpOverload) else target
    return overload if isinstance(overload, OpOverload) else None


def parameters_of(node: Node) -> list[Any]:
    """The parameters in the schema of the operator that `node` calls, if it calls one."""
    overload = unwrapped(node.target)
    return overload._schema.arguments if overload else []


def is_control_flow(node: Node) -> bool:
    """Whether `node` calls a subgraph or a delegate. An autocast region counts."""
    return isinstance(node.target, HigherOrderOperator)


def is_erased(node: Node) -> bool:
    return bool(node._erased)


def version_of(tensor: torch.Tensor) -> int:
    """How often the memory of `tensor` has been written in place."""
    return tensor._version


def fake_mode_of(module: GraphModule) -> FakeTensorMode:
    """The mode that the graph's fake values belong to."""
    # From the end: a constant's value can come from a mode of its own, with no symbolic shapes.
    for node in reversed(module.graph.nodes):
        if isinstance(value := node.meta.get("val"), FakeTensor):
            return value.fake_mode
    return FakeTensorMode(shape_env=ShapeEnv())


@contextlib.contextmanager
def faking(mode: FakeTensorMode) -> Iterator[None]:
    """Run operators as ExecuTorch's passes do, but add no guard to the caller's program."""
    guards = mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext()
    with mode, guards, enable_python_dispatcher(), torch.no_grad():
        yield


def writes_in_place(node: Node) -> bool:
    """Whether an Edge node overwrites an operand, by its schema or after `reinplace_pass`."""
    return any(p.is_write for p in parameters_of(node)) or "_share_alloc_with_arg_idx" in node.meta


def overwritten_operand(node: Node) -> Node | None:
    """The first operand, if the operator's schema writes to it. An `out` argument is not one."""
    arguments = parameters_of(node)
    first = node.args[0] if arguments and node.args and arguments[0].is_write else None
    return first if isinstance(first, Node) else None


def undecorated(function: Any) -> Any:
    """The function that does the work. ExecuTorch's `et_logger` wraps one without saying so."""
    function = inspect.unwrap(function)
    return inspect.getclosurevars(function).nonlocals.get("func", function)


def set_programs(manager: EdgeProgramManager, programs: dict[str, ExportedProgram]) -> None:
    manager._edge_programs = programs


def init_like(
    manager: EdgeProgramManager,
    like: EdgeProgramManager,
    programs: dict[str, ExportedProgram],
    config: EdgeCompileConfig,
) -> None:
    """Make `manager` hold `programs`, with the constant methods and the ETRecord of `like`."""
    EdgeProgramManager.__init__(manager, programs, like._config_methods, unverified(config))
    manager.compile_config, manager._etrecord = config, like._etrecord


def xnnpack_layout_operators() -> tuple[set[object], set[object]]:
    """The operators for which XNNPACK transposes to NHWC, and those for which it goes back."""
    from executorch.backends.xnnpack._passes import ChannelsLastTaggedReshapePass as Tagger

    return (
        {*Tagger.memory_sensitive_ops_nhwc, edge.aten.max_pool2d_with_indices.default},
        {*Tagger.memory_sensitive_ops_nchw, edge.aten.view_copy.default},
    )


def xnnpack_quantizes_pads() -> bool:
    """Whether XNNPACK gives an integer result to a pad after a dequantize, as it does from 1.6."""
    from executorch.backends.xnnpack import _passes

    return hasattr(_passes, "InsertPadQDQPass")


def rejects_copies(program: ExportedProgram) -> bool:
    """Whether the program's verifier was made with `_skip_dim_order`."""
    return not getattr(program.verifier(), "use_dim_order", True)


def unverified(config: EdgeCompileConfig) -> Any:
    return dataclasses.replace(config, _check_ir_validity=False)


def allow_any_operator(program: ExportedProgram) -> ExportedProgram:
    """`program`, with the verifier that stock itself uses once a program is partitioned."""
    config = unverified(EdgeCompileConfig())
    result = copy.copy(program)
    result._verifiers = [EXIREdgeDialectVerifier(edge_compile_config=config, class_only=True)]
    return result
