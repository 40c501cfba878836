"""What each backend does with layouts. One that has no row takes and gives contiguous tensors."""

from dataclasses import dataclass

import torch

XNNPACK = "XnnpackBackend"


@dataclass(frozen=True)
class Backend:
    #: The types in which it honours the dim order of a partition's 4-D inputs and outputs.
    transposes: tuple[torch.dtype, ...] = ()
    #: Whether it can also transpose a result that it has just dequantized.
    transposes_dequantized: bool = True
    #: Whether a delegate that is wholly elementwise runs in any layout.
    is_flat: bool = False


_ARM = Backend(transposes=(torch.float32, torch.int8, torch.int16))
_BACKENDS = {
    XNNPACK: Backend(
        transposes=(torch.float32, torch.float16),
        transposes_dequantized=False,  # It takes that copy for an integer one, and fails to run it.
        is_flat=True,  # It reads its sizes in dim order on every run.
    ),
    "TOSABackend": _ARM,
    "EthosUBackend": _ARM,
    "VgfBackend": _ARM,
}


def backend(name: str) -> Backend:
    return _BACKENDS.get(name, Backend())
