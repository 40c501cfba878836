"""Every use of a private name of ExecuTorch or torch, so that a release breaks one file.

A backend's names are imported when they are used, since its toolchain may not be installed.
"""

import json
import re
import tempfile
from importlib import resources
from pathlib import Path
from typing import Any

import torch
import torch.utils._pytree as pytree
from executorch.exir import EdgeCompileConfig
from executorch.exir._serialize._flatbuffer import _flatc_decompile
from executorch.exir._serialize._program import (
    PTEFile,
    deserialize_pte_binary,
    serialize_pte_binary,
)
from executorch.extension.pybindings import portable_lib
from torch.fx import Node

from core_dimorder import require_hooks

__all__ = ["PTEFile", "deserialize_pte_binary", "pytree", "serialize_pte_binary"]

# What registers the `quantized_decomposed` operators, and what `torch._check` is exported as.
QUANTIZED_OPERATORS = "torch.ao.quantization.fx._decomposed"
ASSERT_SCALAR = torch.ops.aten._assert_scalar.default

# The compile spec that tells Arm's backends where to keep their intermediate files.
ARM_DUMP_KEY = "debug_artifact_path"
# Those that hold Vela's flags, and that ask for a record of each TOSA operator's origin.
ARM_FLAGS_KEY, ARM_DEBUG_KEY = "compile_flags", "dump_debug_info"

set_runtime_threads = portable_lib._unsafe_reset_threadpool  # type: ignore[attr-defined]


def xnnpack_graph(payload: bytes) -> Any:
    """The graph of an XNNPACK delegate, as JSON. ExecuTorch has no reader for it."""
    from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import XNNHeader

    header = XNNHeader.from_bytes(payload[: XNNHeader.EXPECTED_LENGTH])
    schema = resources.files("executorch.backends.xnnpack.serialization") / "schema.fbs"
    with tempfile.TemporaryDirectory() as folder:
        graph = Path(folder, "graph.bin")
        graph.write_bytes(payload[header.flatbuffer_offset :][: header.flatbuffer_size])
        _flatc_decompile(folder, str(schema), str(graph))
        return json.loads(re.sub(r"\b(inf|nan)\b", "0", graph.with_suffix(".json").read_text()))


def unchecked_edge_config() -> EdgeCompileConfig:
    return EdgeCompileConfig(_check_ir_validity=False)


def schema_name(node: Node) -> str:
    """`aten::add` for every overload of it, in the ATen and edge dialects; else the plain name."""
    if (signature := getattr(node.target, "_schema", None)) is not None:
        return str(signature.name)
    return str(getattr(node.target, "__name__", node.target))


def is_mutating(node: Node) -> bool:
    return bool(getattr(getattr(node.target, "_schema", None), "is_mutable", False))


def with_rejections(partitioner: type[Any]) -> type[Any]:
    """A subclass of an Arm partitioner that keeps its reasons, by node, in `rejections`."""
    require_hooks(partitioner, "_tag_module")

    class Reporting(partitioner):  # type: ignore[misc]
        def _tag_module(self, module: Any, program: Any, reporter: Any, *rest: Any) -> Any:
            self.rejections = reporter._rejected_nodes
            return super()._tag_module(module, program, reporter, *rest)

    return Reporting


def coreml_rejection(node: Node) -> str:
    """What Core ML's support check says about `node`. It logs each text once, without the node."""
    from executorch.backends.apple.coreml.partition.coreml_partitioner import (
        _OperatorsSupportedForCoreMLBackend as Support,
    )

    require_hooks(Support, "log_once")
    said = []

    class Listening(Support):  # type: ignore[misc]
        def log_once(self, msg: str) -> None:
            said.append(msg)

    Listening().is_node_supported({}, node)
    return said[0] if said else ""


def is_torch_operator(target: Any) -> bool:
    """Whether `target` is found under `torch.ops`."""
    return isinstance(target, torch._ops.OperatorBase)


def size_bounds(size: int | torch.SymInt) -> tuple[int, int | None] | None:
    """The range of a size that follows the inputs' sizes. None if it is fixed, or set by data."""
    if not isinstance(size, torch.SymInt) or not size.node.has_hint() or size.node.expr.is_number:
        return None
    environment: Any = size.node.shape_env
    bounds = environment.bound_sympy(size.node.expr)
    lower = max(0, int(bounds.lower)) if bounds.lower.is_Integer else 0
    return lower, int(bounds.upper) if bounds.upper.is_Integer else None
