"""What a caller of the `.pte` must know: its inputs, its outputs, and the kernels to link."""

from collections.abc import Mapping, Sequence
from typing import Any

from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type

from core_dimorder.graph import QParams
from lowerbench.inspection.pte import Pte
from lowerbench.report.format import Port, Signature

# The runtime registers these by itself, so selective build must not be asked for them.
BUILT_IN = "executorch_prim::"


def describe(
    pte: Pte, names: Sequence[str], given: Mapping[int, QParams], taken: Mapping[int, QParams]
) -> Signature:
    """`names` are the inputs'. `given` and `taken` are the quantized inputs and outputs."""
    written = [_port(f"written {names[n]}", pte.inputs[n], None) for n in pte.written_inputs]
    outputs = [_port(f"output {n}", value, taken.get(n)) for n, value in enumerate(pte.outputs)]
    kernels = {
        f"{operator.name}.{operator.overload}".rstrip(".")
        for operator in pte.plan.operators
        if not operator.name.startswith(BUILT_IN)
    }
    return Signature(
        inputs=tuple(_port(names[n], value, given.get(n)) for n, value in enumerate(pte.inputs)),
        outputs=(*written, *outputs),
        kernels=tuple(sorted(kernels)),
    )


def _port(name: str, value: Any, qparams: QParams | None) -> Port:
    if not isinstance(value, schema.Tensor):
        return Port(name=name, dtype=type(value).__name__)
    return Port(
        name=name,
        dtype=str(get_scalar_type(value.scalar_type)).removeprefix("torch."),
        shape=tuple(value.sizes),
        dim_order=tuple(value.dim_order),
        dynamic=value.shape_dynamism != schema.TensorShapeDynamism.STATIC,
        scale=qparams.scale if qparams else None,
        zero_point=qparams.zero_point if qparams else None,
    )
