"""Every import of a private name of ExecuTorch or torch, so that a release breaks one file."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
import torch.utils._pytree as pytree
from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from executorch.exir.dialects._ops import ops
from executorch.exir.program._program import lift_constant_tensor_pass
from executorch.exir.verification.verifier import EXIREdgeDialectVerifier
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv

__all__ = [
    "allow_any_operator",
    "edge",
    "fake_mode_of",
    "faking",
    "is_fake",
    "lift_constant_tensor_pass",
    "method_names",
    "overwritten_operand",
    "pytree",
    "rejects_copies",
    "set_programs",
    "skips_dim_order",
    "unverified",
    "writes_in_place",
]

edge = ops.edge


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


def writes_in_place(node: torch.fx.Node) -> bool:
    """Whether an Edge node overwrites an operand, by its schema or after `reinplace_pass`."""
    schema = getattr(node.target, "_schema", None)
    return bool(schema and schema.is_mutable) or "_share_alloc_with_arg_idx" in node.meta


def overwritten_operand(node: torch.fx.Node) -> torch.fx.Node | None:
    """The first operand, if the operator's schema writes to it. An `out` argument is not one."""
    arguments = getattr(getattr(node.target, "_schema", None), "arguments", ())
    first = node.args[0] if arguments and node.args and arguments[0].is_write else None
    return first if isinstance(first, torch.fx.Node) else None


def set_programs(manager: EdgeProgramManager, programs: dict[str, ExportedProgram]) -> None:
    manager._edge_programs = programs


def method_names(manager: EdgeProgramManager) -> list[str]:
    """In the order in which `to_executorch` lowers them; the public `methods` is a set."""
    return list(manager._edge_programs)


def skips_dim_order(config: EdgeCompileConfig | None) -> bool:
    return config is not None and bool(config._skip_dim_order)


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
