"""Call a program on the ExecuTorch runtime, the way that a C++ caller would."""

import contextlib
import multiprocessing
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module, metadata
from typing import Any, TypeVar

from executorch.exir import schema
from executorch.runtime import Runtime
from packaging.version import Version
from torch import Tensor

from lowerbench._upstream import set_runtime_threads
from lowerbench.errors import NativeError, UnverifiableError
from lowerbench.execution.dim_orders import from_memory, is_laid_out, memory_of, usual_order
from lowerbench.inspection.pte import Pte

# This registers the quantized kernels, and must follow the import of the runtime. If their library
# is what loads XNNPACK, some of XNNPACK's symbols bind to torch's and it runs several times slower.
import_module("executorch.kernels.quantized")

T = TypeVar("T")

# From 1.6, the binding converts an input to the declared dim order. Before, it copies the bytes.
_BINDING_CONVERTS = Version(metadata.version("executorch")).release >= (1, 6)
# ExecuTorch's own libraries of kernels that an app links, and this runtime does not.
_OTHER_LIBRARY = re.compile(r"(llama|torchao|cadence|cortex_m)::(?!(de)?quantize_per_tensor)")


class Method:
    """A loaded method of a `.pte`."""

    def __init__(self, pte: bytes, name: str, threads: int) -> None:
        set_runtime_threads(threads)
        with _native_errors():
            self._program = Runtime.get().load_program(pte)
            self._method = self._program.load_method(name)

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        with _native_errors():
            return list(self._method.execute(arguments))


@contextlib.contextmanager
def _native_errors() -> Iterator[None]:
    """The runtime prints its reason. What it raises holds only a code."""
    try:
        yield
    except RuntimeError as error:
        code = re.search(r"0x[0-9a-f]+", str(error))
        raise NativeError(f"error {code[0]}" if code else "") from error


def require_parts(pte: Pte, emulated: Collection[int]) -> None:
    """Raise if the method needs what an app would bring: weights, kernels or a backend."""
    held = pte.file.named_data.pte_data if pte.file.named_data else {}
    keys = {x.get("named_key") for graph in pte.xnnpack_graphs for x in graph["constant_data"]}
    extras = filter(None, (getattr(x.val, "extra_tensor_info", None) for x in pte.plan.values))
    if keys - {*held, "", None} or any(extra.location for extra in extras):
        raise UnverifiableError("its weights are in a .ptd file, which lowerbench does not load")
    for operator in pte.plan.operators:
        if _OTHER_LIBRARY.match(operator.name):
            raise UnverifiableError(f"this machine's runtime does not link {operator.name}")
    for position, call in pte.delegate_calls.items():
        if not (position in emulated or Runtime.get().backend_registry.is_available(call.backend)):
            raise UnverifiableError(f"this machine's runtime has no {call.backend}")


def bind(declared: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
    """Arguments that put the caller's own bytes in each input, whatever the program declares.

    C++ converts nothing. Only a tensor with unusual strides, which no caller can hand over as it
    is, is first laid out as declared.
    """
    arguments = []
    for value, given in zip(declared, inputs, strict=True):
        if isinstance(given, Tensor):
            memory = memory_of(given, usual_order(given) or value.dim_order)
            given = as_argument(memory, given.shape, value.dim_order)
        arguments.append(given)
    return arguments


def as_argument(memory: Tensor, sizes: Sequence[int], order: Sequence[int]) -> Tensor:
    """What to give the binding, so that the runtime's tensor holds exactly `memory`."""
    return from_memory(memory, sizes, order) if _BINDING_CONVERTS else memory.reshape(tuple(sizes))


def layout_notes(what: str, declared: Sequence[Any], eager: Sequence[Any]) -> list[str]:
    """A warning for each input or output that the program lays out differently from the model."""
    return [
        f"The .pte declares dim order {tuple(value.dim_order)} for {what} {position}, which the "
        "model lays out differently. A C++ caller must follow the .pte."
        for position, (value, tensor) in enumerate(zip(declared, eager, strict=False))
        if isinstance(value, schema.Tensor)
        and isinstance(tensor, Tensor)
        and tensor.dim() == len(value.dim_order)
        and not is_laid_out(tensor, value.dim_order)
    ]


def away_from_forks(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function`; on macOS in a new interpreter, since its frameworks fail after a fork."""
    if sys.platform != "darwin":
        return function(*arguments)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def execute(pte: bytes, name: str, threads: int, calls: Sequence[Sequence[Any]]) -> list[list[Any]]:
    method = Method(pte, name, threads)
    outputs = []
    for arguments in calls:
        try:
            outputs.append(method(arguments))
        except NativeError as error:
            if (shapes := _shapes(arguments)) == _shapes(calls[0]):
                raise
            raise NativeError(f"{error}, at input shape {shapes}") from error
    return outputs


def _shapes(arguments: Sequence[Any]) -> str:
    return ", ".join(str(list(x.shape)) for x in arguments if isinstance(x, Tensor))
