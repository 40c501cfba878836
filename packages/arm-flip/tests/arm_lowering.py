"""Lower a model for an Arm target, stock or fixed, and run it on the TOSA reference model."""

import contextlib
import csv
import functools
import shutil
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import executorch.exir
import numpy as np
import pytest
import torch
import tosa_reference_model
from executorch.backends.arm import ethosu, vgf
from executorch.backends.arm import quantizer as stock_quantizers
from executorch.backends.arm.tosa import partitioner as tosa_partitioner
from executorch.backends.arm.tosa.backend import TOSABackend
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from torch import nn
from torchao.quantization.pt2e import move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e
from tosa.Op import Op
from tosa.TosaGraph import TosaGraph

import arm_flip

U55, U65, U85 = "ethos-u55-128", "ethos-u65-256", "ethos-u85-256"
FP, INT = "TOSA-1.0+FP", "TOSA-1.0+INT+int16"
VGF_FP, VGF_INT = "vgf:TOSA-1.0+FP", "vgf:TOSA-1.0+INT"

STOCK_PARTITIONERS = {
    "TOSA": tosa_partitioner.TOSAPartitioner,
    "EthosU": ethosu.EthosUPartitioner,
    "Vgf": vgf.VgfPartitioner,
}
OPERATOR_NAMES = {code: name for name, code in vars(Op).items() if name.isupper()}


class Calls(nn.Module):
    """A model whose forward is `function(self, *inputs)`, with `parts` as attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Buffer(part) if type(part) is torch.Tensor else part)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def conv(inputs=8, outputs=8, kernel=3, **settings):
    return nn.Conv2d(inputs, outputs, kernel, **{"padding": kernel // 2, **settings})


def between_convolutions(function, channels=8, kernel=3):
    first, second = (conv(channels, channels, kernel) for _ in range(2))
    return Calls(lambda m, x: m.second(function(m.first(x))), first=first, second=second)


def family(target):
    return {"ethos": "EthosU", "TOSA": "TOSA", "vgf:TOSA": "Vgf"}[target.split("-")[0]]


def compile_spec(target):
    make = {"TOSA": TosaCompileSpec, "EthosU": ethosu.EthosUCompileSpec, "Vgf": vgf.VgfCompileSpec}
    return make[family(target)](target.removeprefix("vgf:"))


def make_quantizer(target, *, stock=False, bits=8, qat=False, **options):
    package = stock_quantizers if stock else arm_flip
    quantizer = getattr(package, f"{family(target)}Quantizer")(compile_spec(target), **options)
    if bits == 16:
        config = stock_quantizers.get_symmetric_a16w8_quantization_config(is_qat=qat)
    else:
        config = stock_quantizers.get_symmetric_quantization_config(is_qat=qat)
    return quantizer.set_global(config)


def make_partitioner(target, *, stock=False, checks=None, dump_to=None, **options):
    ours = getattr(arm_flip, f"{family(target)}Partitioner")
    spec = compile_spec(target).dump_intermediate_artifacts_to(dump_to)
    return (STOCK_PARTITIONERS[family(target)] if stock else ours)(spec, checks, **options)


def quantize(model, inputs, quantizer, train=None):
    """Calibrate on `inputs`, or if `train` is given, call it on the model prepared for QAT."""
    module = torch.export.export(model, inputs).module(check_guards=False)
    prepared = (prepare_qat_pt2e if train else prepare_pt2e)(module, quantizer)
    if train:
        train(prepared)
        move_exported_model_to_eval(prepared)
    prepared(*inputs)
    return convert_pt2e(prepared)


@dataclass
class Lowered:
    """A lowered model. `tosa` is what Vela or the VGF converter compiled."""

    reference: nn.Module
    edge: executorch.exir.EdgeProgramManager
    findings: list
    tosa: dict[tuple, bytes]
    cycles: int | None  # Vela's estimates, for the last delegate that it compiled
    sram_kib: float | None
    level: str = "EIGHTK"  # Stock's own graphs are not held to TOSA's limits.

    @property
    def calls(self):
        nodes = self.edge.exported_program().graph.nodes
        return [node.target.__name__ for node in nodes if node.op == "call_function"]

    @property
    def delegates(self):
        return self.calls.count("executorch_call_delegate")

    @property
    def cpu_operators(self):
        plumbing = ("executorch_call_delegate", "getitem", "quantized_decomposed")
        return [name for name in self.calls if not name.startswith(plumbing)]

    @property
    def is_whole(self):
        return self.delegates == 1 and not self.cpu_operators

    @property
    def tosa_operators(self):
        graphs = [TosaGraph.GetRootAs(data) for data in self.tosa.values()]
        blocks = [g.Regions(i).Blocks(0) for g in graphs for i in range(g.RegionsLength())]
        codes = [b.Operators(i).Op() for b in blocks for i in range(b.OperatorsLength())]
        return Counter(OPERATOR_NAMES[code] for code in codes)

    def __call__(self, *inputs):
        module = self.edge.exported_program().module()
        return _ReferenceModel(module, self.tosa, self.level).run(*inputs)

    def assert_matches(self, *inputs, steps=0):
        """Floats agree closely. Quantized outputs agree to within `steps` of their scale."""
        leaves = torch.utils._pytree.tree_leaves
        nodes = self.edge.exported_program().graph.nodes
        scales = [n.args[1] for n in nodes if "dequantize_per_tensor" in str(n.target)]
        tolerance = {"atol": (steps + 0.01) * max(scales), "rtol": 0} if scales else {}
        expected = leaves(self.reference(*inputs))
        torch.testing.assert_close(leaves(self(*inputs)), expected, **tolerance)


@functools.cache
def _converter_needs_a_newer_glibc():
    """The VGF converter that ExecuTorch 1.5.1 pins is built for glibc 2.38."""
    converter = shutil.which("model-converter")
    probe = converter and subprocess.run([converter, "--version"], capture_output=True)
    return bool(probe) and b"GLIBC" in probe.stderr


def _node_names(program):
    return tuple(node.name for node in program.graph.nodes)


@contextlib.contextmanager
def recording_tosa():
    """Keep each delegate's TOSA, by its nodes. The files that Arm dumps overwrite each other."""
    recorded, preprocess = {}, TOSABackend._preprocess

    def recording(program, spec):
        names = _node_names(program)
        result = preprocess(program, spec)
        recorded[names] = result.processed_bytes
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TOSABackend, "_preprocess", staticmethod(recording))
        yield recorded


def lower(model, inputs, target, *, stock=False, quantizer="auto", checks=None, **options):
    """Quantize for an integer target unless `quantizer` is None, and lower.

    `options` may hold `dynamic_shapes`, `compile_config`, and `using`, a stand-in for
    `to_edge_transform_and_lower`.
    """
    if family(target) == "Vgf" and _converter_needs_a_newer_glibc():
        pytest.skip("the VGF model converter needs a newer glibc than this system has")
    if quantizer == "auto":
        quantizer = None if "+FP" in target else make_quantizer(target, stock=stock)
    reference = quantize(model, inputs, quantizer) if quantizer else model
    shapes = options.pop("dynamic_shapes", None)
    program = torch.export.export(reference, inputs, dynamic_shapes=shapes)
    using = options.pop("using", executorch.exir.to_edge_transform_and_lower)
    if unknown := options.keys() - {"compile_config"}:
        raise TypeError(f"lower has no option {unknown}")
    with tempfile.TemporaryDirectory() as folder, recording_tosa() as tosa:
        partitioner = make_partitioner(target, stock=stock, checks=checks, dump_to=folder)
        edge = using(program, partitioner=[partitioner], **options)
        cycles = sram = None
        for summary in Path(folder).glob("output/*summary*.csv"):
            (row,) = csv.DictReader(summary.read_text().splitlines())
            cycles, sram = int(float(row["cycles_total"])), float(row["sram_memory_used"])
    findings = [*getattr(quantizer, "findings", ()), *getattr(partitioner, "findings", ())]
    return Lowered(reference, edge, findings, tosa, cycles, sram, "NONE" if stock else "EIGHTK")


def stock_and_fixed(model, x, target, *, bits=8, **options):
    """Both lowerings of the model as stock quantizes it."""
    quantized = quantize(model.eval(), (x,), make_quantizer(target, stock=True, bits=bits))
    return (
        lower(quantized, (x,), target, stock=s, quantizer=None, **options) for s in (True, False)
    )


def to_backend(program, partitioner):
    """For `using`: the route on which no rule runs."""
    is_ours = isinstance(*partitioner, arm_flip.TOSAPartitioner)
    with pytest.warns(UserWarning, match="did not run") if is_ours else contextlib.nullcontext():
        return executorch.exir.to_edge(program).to_backend(*partitioner)


def lower_on_stock(model, inputs, target, **options):
    """Stock's lowering, or None if stock fails. An error of the model or of the test is raised."""
    try:
        return lower(model, inputs, target, stock=True, **options)
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames]
        helpers = {"torch", "", *sys.stdlib_module_names}
        culprit = [package for package in packages if package not in helpers][-1]
        if culprit not in ("executorch", "torchao", "ethosu"):
            raise
        return None


class InvalidTosaError(AssertionError):
    pass


class _ReferenceModel(torch.fx.Interpreter):
    """Runs CPU operators in torch, and each delegate's TOSA on the reference model."""

    def __init__(self, module, tosa, level):
        super().__init__(module)
        self._tosa, self._level = tosa, level

    def call_function(self, target, args, kwargs):
        if target is not torch.ops.higher_order.executorch_call_delegate:
            return super().call_function(target, args, kwargs)
        program = args[0].original_module
        arrays = [_to_bits(tensor) for tensor in args[1:]]
        tosa = self._tosa[_node_names(program)]
        outputs, status = tosa_reference_model.run(tosa, arrays, tosa_level=self._level)
        if status != tosa_reference_model.GraphStatus.TOSA_VALID:
            raise InvalidTosaError(str(status))
        likes = [node.meta["val"] for node in program.graph.output_node().args[0]]
        return [_from_bits(array, like) for array, like in zip(outputs, likes, strict=True)]


def _to_bits(tensor):
    """A delegate reads memory as it lies, and NumPy has no bfloat16 or 8-bit floats."""
    tensor = tensor.detach().permute(tensor.dim_order()).contiguous()
    if tensor.dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2):
        tensor = tensor.view(torch.uint16 if tensor.element_size() == 2 else torch.uint8)
    return tensor.numpy()


def _from_bits(array, like):
    flat = torch.frombuffer(bytearray(np.ascontiguousarray(array).tobytes()), dtype=like.dtype)
    return flat.as_strided(like.shape, like.stride())
