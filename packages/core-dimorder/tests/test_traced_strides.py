"""Which operators are traced with strides that their kernels do not write. A long sweep.

Given contiguous operands, every kernel of ExecuTorch writes a contiguous result.
"""

import contextlib
import itertools

import pytest
import torch
from executorch.runtime import Runtime
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from core_dimorder._upstream import FOURIER_TRANSFORMS
from core_dimorder.layout.contiguous import TRACED_OTHERWISE
from core_dimorder.layout.strides import memory_order

pytestmark = [pytest.mark.sweep, pytest.mark.filterwarnings("ignore")]


class KernelCalls(TorchDispatchMode):
    """Keeps one call of each operator that has a kernel, for each set of sizes."""

    def __init__(self):
        super().__init__()
        self.names = {name.split(".")[0] for name in Runtime.get().operator_registry.operator_names}
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op._schema.name in self.names and not (op.is_view or op._schema.is_mutable):
            call = tree_map_only(torch.Tensor, lambda t: (t.shape, t.dtype), (args, kwargs))
            if "memory_format" not in (kwargs or {}):
                self.calls[op, str(call)] = args, kwargs or {}
        return result


def test_the_table_lists_every_operator_that_is_traced_otherwise():
    from torch.testing._internal.common_methods_invocations import op_db

    recorder = KernelCalls()
    for op in (op for op in op_db if torch.float32 in op.supported_dtypes("cpu")):
        for sample in itertools.islice(op.sample_inputs("cpu", torch.float32), 12):
            with recorder, contextlib.suppress(RuntimeError, AssertionError):  # Some need a GPU.
                op(sample.input, *sample.args, **sample.kwargs)

    traced, found = set(), set()
    with FakeTensorMode(shape_env=ShapeEnv()), enable_python_dispatcher():
        for (op, _), call in recorder.calls.items():
            args, kwargs = tree_map_only(
                torch.Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype), call
            )
            with contextlib.suppress(RuntimeError):  # These cannot be exported either.
                results = [v for v in tree_leaves(op(*args, **kwargs)) if torch.is_tensor(v)]
                traced.add(op)
                if any(memory_order(v) != sorted(memory_order(v)) for v in results):
                    found.add(op)
    print(f"{len(traced)} operators, {len(recorder.calls)} calls")
    assert found == (TRACED_OTHERWISE | {op._op for op in FOURIER_TRANSFORMS}) & traced
    assert len(traced) > 150
