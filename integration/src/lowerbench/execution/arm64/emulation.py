"""Call the aarch64 runner under QEMU, as one of the cores that phones have."""

import io
import re
import signal
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from shutil import which
from typing import Any, NamedTuple

import torch
from executorch.exir.scalar_type import ScalarType
from executorch.exir.tensor import get_scalar_type, scalar_type_enum
from torch import Tensor

from lowerbench.errors import NativeError, UnverifiableError
from lowerbench.execution.arm64 import build, host
from lowerbench.execution.dim_orders import from_memory, memory_of

# In the order of `Kind` in runner.cpp.
_KINDS: tuple[Any, ...] = (type(None), int, bool, float, Tensor)


class Run(NamedTuple):
    """Each call's outputs, and the instructions of one call, unless this QEMU cannot count."""

    outputs: list[list[Any]]
    instructions: int | None


def run(pte: bytes, calls: Sequence[Sequence[Any]], cpu: str = "cortex-a76") -> Run:
    """Make the calls in turn. Each tensor is handed over as it lies in memory, as C++ would.

    The count is for the first call's shapes, on one thread. It is taken on a call that follows one
    of the same shapes, so it leaves out loading, the packing of weights and other preparation.
    """
    shapes = [[getattr(x, "shape", None) for x in call] for call in calls[:2]]
    is_repeated = len(shapes) == 2 and shapes[0] == shapes[1]
    made = calls if is_repeated or not calls else [*calls, *[calls[0]] * min(len(calls), 2)]
    for step in build.steps():
        print(step)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "program.pte").write_bytes(pte)
        (folder / "calls").write_bytes(
            b"".join(_pack(len(c)) + b"".join(map(_encode, c)) for c in made)
        )
        counts = _emulate(folder, cpu)
        results = io.BytesIO((folder / "results").read_bytes())
    outputs = [[_decode(results) for _ in range(_take(results))] for _ in calls]
    return Run(outputs, counts[1 if is_repeated else -1] if counts else None)


def _emulate(folder: Path, cpu: str) -> list[int]:
    model, part = host.CORES[cpu]
    _describe_machine(folder / "root", part)
    # QEMU splits a plugin's path at commas, and a path's length would shift the stack.
    (folder / "built").symlink_to(build.folder())
    counter = ["-plugin", "built/counter.so"] if host.can_count() else []
    machine = [str(which(host.QEMU)), "-cpu", model, "-L", str(folder / "root"), *counter]
    ended = subprocess.run(
        [*machine, "built/runner"], cwd=folder, env={}, stdout=subprocess.PIPE, text=True
    )
    if ended.returncode < 0:
        raise NativeError(f"the runtime crashed ({signal.Signals(-ended.returncode).name})")
    if ended.returncode:
        raise NativeError(f"error {ended.returncode:#x}")
    return [int(count) for count in re.findall(r"^instructions (\d+)$", ended.stdout, re.M)]


def _describe_machine(root: Path, part: int) -> None:
    """Files that QEMU shows in place of the host's.

    XNNPACK takes the instruction sets from the emulated CPU. But it has kernels for each core too,
    and learns the core from /proc/cpuinfo.
    """
    fields = "implementer\t: 0x41", "architecture\t: 8", "variant\t: 0x0", f"part\t: {part:#x}"
    files = {
        "proc/cpuinfo": "\nCPU ".join(["processor\t: 0", *fields, "revision\t: 0\n"]),
        "sys/devices/system/cpu/possible": "0\n",
        "sys/devices/system/cpu/present": "0\n",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (root / "lib").symlink_to(host.loader().parent)


def _pack(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}q", *numbers)


def _take(stream: io.BytesIO, form: str = "q") -> Any:
    return struct.unpack(f"<{form}", stream.read(8))[0]


def _encode(value: Any) -> bytes:
    if isinstance(value, Tensor):
        memory = memory_of(value.detach(), value.dim_order()).view(torch.uint8)
        header = scalar_type_enum(value.dtype), value.dim(), *value.shape, len(memory)
        return _pack(_KINDS.index(Tensor), *header) + memory.numpy().tobytes()
    if type(value) not in _KINDS:
        raise UnverifiableError(f"the aarch64 runner takes no {type(value).__name__} as an input")
    number = b"" if value is None else struct.pack("<d" if type(value) is float else "<q", value)
    return _pack(_KINDS.index(type(value))) + number


def _decode(stream: io.BytesIO) -> Any:
    kind = _KINDS[_take(stream)]
    if kind is type(None):
        return None
    if kind is not Tensor:
        return kind(_take(stream, "d" if kind is float else "q"))
    dtype, rank = get_scalar_type(ScalarType(_take(stream))), _take(stream)
    sizes, order = ([_take(stream) for _ in range(rank)] for _ in range(2))
    data = bytearray(stream.read(_take(stream)))
    memory = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return from_memory(memory, sizes, order)
