"""Find the calls of Core ML delegates in a `.pte`, and unpack their payloads."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from coremltools.proto import Model_pb2
from executorch.exir import schema
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from coreml_padfix._upstream import deserialize_pte_binary

_BACKEND = "CoreMLBackend"
# A payload with this prefix names a model that several methods share.
_REFERENCE = b"CMJR"
_MAX_INDEX_BYTES = 1 << 20
_MODEL = "model.mlpackage/Data/com.apple.CoreML/"


class UnreadablePayloadError(ValueError):
    """A delegate's payload holds no MIL that can be read here."""


@contextlib.contextmanager
def reading_a_payload() -> Iterator[None]:
    """Turn whatever a malformed payload causes into `UnreadablePayloadError`."""
    try:
        yield
    except UnreadablePayloadError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError, DecodeError) as error:
        raise UnreadablePayloadError(f"it is damaged, or of a newer format ({error})") from error


@dataclass(frozen=True)
class Package:
    """One function of an `.mlpackage`, with the names that ExecuTorch calls it by."""

    function: Any
    description: Any
    inputs: list[str]
    outputs: list[str]
    files: Mapping[str, memoryview]

    @property
    def block(self) -> Any:
        return self.function.block_specializations[self.function.opset]

    def weights(self, name: str) -> memoryview:
        return self.files[name.replace("@model_path/", _MODEL)]


@dataclass(frozen=True)
class DelegateCall:
    """One call of a Core ML delegate. `arguments` are its inputs and then its outputs."""

    method: str
    index: int
    arguments: list[Any]
    payload: bytes
    named_data: Mapping[str, bytes]

    @reading_a_payload()
    def unpack(self) -> Package:
        payload, name = self.payload, None
        if payload.startswith(_REFERENCE):
            reference = json.loads(payload[len(_REFERENCE) :])
            if reference["key"] not in self.named_data:
                raise UnreadablePayloadError("its model is stored outside the .pte")
            payload, name = self.named_data[reference["key"]], reference["functionName"]
        files = _files(payload)
        if any(path.startswith("model.mlmodelc/") for path in files):
            raise UnreadablePayloadError("it is a compiled model; lower with MODEL_TYPE.MODEL")
        spec = Model_pb2.Model.FromString(bytes(files[_MODEL + "model.mlmodel"]))
        names, description = json.loads(bytes(files["metadata.json"])), spec.description
        if name is not None:
            names = names["methods"][name]
            description = {function.name: function for function in description.functions}[name]
        function = dict(spec.mlProgram.functions)[name or "main"]
        if function.opset not in function.block_specializations:
            raise KeyError(function.opset)
        return Package(function, description, names["inputNames"], names["outputNames"], files)


def delegate_calls(pte_bytes: bytes) -> dict[str, list[DelegateCall]]:
    """The Core ML calls of each method, in the order of its instructions."""
    pte = _deserialize(pte_bytes)
    store = pte.named_data
    entries = store.pte_data if store else {}
    named_data = {key: store.buffers[entry.buffer_index] for key, entry in entries.items()}
    return {
        plan.name: [
            DelegateCall(plan.name, index, arguments, payload, named_data)
            for index, (arguments, payload) in enumerate(_calls(pte.program, plan))
        ]
        for plan in pte.program.execution_plan
    }


def _deserialize(pte_bytes: bytes) -> Any:
    if not isinstance(pte_bytes, bytes | bytearray | memoryview):
        raise TypeError(
            f"Expected the bytes of a .pte, not {type(pte_bytes).__name__}. "
            "Pass Path(...).read_bytes(), or the .buffer of to_executorch()."
        )
    data = bytes(pte_bytes)
    if data[4:6] != b"ET":
        raise ValueError("This is not a .pte file: it lacks ExecuTorch's file identifier.")
    try:
        pte = deserialize_pte_binary(data)
        # Only an extended header gives the length. Without one, a cut string reads as a short one.
        if data[8:10] != b"eh" and deserialize_pte_binary(data + b"?" * 4).program != pte.program:
            raise ValueError("it ends inside a string")
    # The reader follows offsets without verifying them, so damage raises anything at all.
    except Exception as error:
        raise ValueError(f"This .pte file is truncated or damaged: {error}") from error
    return pte


def _calls(program: Any, plan: Any) -> Iterator[tuple[list[Any], bytes]]:
    for chain in plan.chains:
        for instruction in chain.instructions:
            call = instruction.instr_args
            if not isinstance(call, schema.DelegateCall):
                continue
            delegate = plan.delegates[call.delegate_index]
            if delegate.id == _BACKEND:
                payload = program.backend_delegate_data[delegate.processed.index].data
                yield [plan.values[index].val for index in call.args], bytes(payload)


def _files(payload: bytes) -> dict[str, memoryview]:
    """The files of a flattened directory: their contents, then a JSON index written backwards.

    ExecuTorch's own reader writes them to disk, and ends the process if the index is damaged.
    """
    tail = payload[-_MAX_INDEX_BYTES:][::-1].lstrip(b"\0")
    index, _ = json.JSONDecoder().raw_decode(tail.decode("latin-1"))
    nodes, view = index["nodes"], memoryview(payload)

    def walk(node: Any, path: str) -> Iterator[tuple[str, memoryview]]:
        region = node["dataRegion"]
        yield path, view[region["offset"] : region["offset"] + region["size"]]
        for name, child in node["children"].items():
            yield from walk(nodes[child], f"{path}/{name}".lstrip("/"))

    children = {child for node in nodes for child in node["children"].values()}
    (root,) = set(range(len(nodes))) - children
    return dict(walk(nodes[root], ""))
