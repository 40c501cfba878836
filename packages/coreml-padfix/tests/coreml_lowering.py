"""Lower a model with the real converter, and run the result in the best way that the host has."""

import functools
import operator
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path

import coremltools as ct
import torch
from executorch import exir
from executorch.backends.apple.coreml import partition as stock
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from executorch.exir.delegate import executorch_call_delegate
from executorch.runtime import Runtime
from torch import nn
from torch.export import Dim

from coreml_padfix import CoreMLPartitioner, check, mil
from coreml_padfix.mil import proto
from coreml_padfix.mil.pte import delegate_calls

FP32 = {"compute_precision": ct.precision.FLOAT32}
IOS18 = {"minimum_deployment_target": ct.target.iOS18}


class Model(nn.Module):
    """`function(x, *layers)` as a module."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function = function
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def as_module(model):
    return (model if isinstance(model, nn.Module) else Model(model)).eval()


def export(model, x, dynamic=None):
    """`dynamic` gives the least and the greatest size of each axis that varies."""
    axes = {axis: Dim.DYNAMIC(min=low, max=high) for axis, (low, high) in (dynamic or {}).items()}
    return torch.export.export(as_module(model), (x,), dynamic_shapes=(axes or None,))


def specs(**options):
    return CoreMLBackend.generate_compile_specs(**options)


@dataclass
class Lowered:
    edge: exir.EdgeProgramManager
    findings: list

    def __post_init__(self):
        programs = {name: self.edge.exported_program(name) for name in self.edge.methods}
        self.modules = {name: program.module() for name, program in programs.items()}
        for module in self.modules.values():  # They share their buffers with the model.
            for name, buffer in list(module.named_buffers()):
                owner, _, attribute = name.rpartition(".")
                setattr(module.get_submodule(owner), attribute, buffer.clone())
        calls = [
            node.target
            for p in programs.values()
            for node in p.graph.nodes
            if callable(node.target)
        ]
        plumbing = (executorch_call_delegate, operator.getitem)
        self.on_cpu = [target.__name__ for target in calls if target not in plumbing]
        self.delegates = calls.count(executorch_call_delegate)
        self.program = self.edge.to_executorch()
        self.pte = self.program.buffer
        # Both keep their state from one run to the next.
        self._mil = functools.cache(lambda method: mil.delegates(self.pte, method))
        self._loaded = functools.cache(
            lambda method: Runtime.get().load_program(self.pte).load_method(method)
        )

    @property
    def mil_operators(self):
        blocks = [call.unpack().block for call in delegate_calls(self.pte)["forward"]]
        kinds = [operation.type for block in blocks for operation in proto.operations(block)]
        return [kind for kind in kinds if kind not in ("const", "cast")]

    def of_kind(self, kind):
        return [finding for finding in self.findings if finding.kind == kind]

    def run(self, x, method="forward"):
        """On macOS, and without delegates, the runtime. Otherwise the graph around the MIL."""
        inputs = x if isinstance(x, tuple) else (x,)
        if sys.platform == "darwin" or not self.delegates:
            outputs = self._loaded(method).execute(inputs)
            return [output.clone() for output in outputs]
        outputs = _WithMil(self.modules[method], self._mil(method)).run(*inputs)
        return [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)

    def assert_matches(self, model, x, *, tolerance=2e-3, method="forward"):
        with torch.no_grad():
            assert_close(self.run(x, method), model(x), tolerance)


def assert_close(actual, expected, tolerance=2e-3):
    """`tolerance` is a share of each float output's greatest magnitude."""
    expected = [expected] if isinstance(expected, torch.Tensor) else expected
    for ours, eager in zip(actual, expected, strict=True):
        is_inexact = eager.is_floating_point() and eager.numel()
        scale = float(eager.nan_to_num(0, 0, 0).abs().max()) if is_inexact else 0
        torch.testing.assert_close(ours, eager, rtol=0, atol=tolerance * scale)


class _WithMil(torch.fx.Interpreter):
    def __init__(self, module, programs):
        super().__init__(module)
        self._programs = iter(programs)

    def call_function(self, target, args, kwargs):
        if target is executorch_call_delegate:
            return next(self._programs).run(args[1:])
        return super().call_function(target, args, kwargs)


def checked(edge, partitioner):
    """What our partitioner made, once it has passed the load rules."""
    lowered = Lowered(edge, partitioner.findings)
    assert check(lowered.pte) == []
    return lowered


def lower(programs, partitioner=None, **options):
    partitioner = partitioner or CoreMLPartitioner(compile_specs=specs(**options))
    return checked(
        exir.to_edge_transform_and_lower(programs, partitioner=[partitioner]), partitioner
    )


def lower_on_stock(programs, **options):
    partitioner = stock.CoreMLPartitioner(compile_specs=specs(**options))
    return Lowered(exir.to_edge_transform_and_lower(programs, partitioner=[partitioner]), [])


def assert_delegated(model, x, *others, dynamic=None, tolerance=2e-3, **options):
    """Lower `model`, and assert that it is legal, one delegate, and right on every input."""
    model = as_module(model)
    lowered = lower(export(model, x, dynamic), **options)
    assert (lowered.delegates, lowered.on_cpu) == (1, [])
    for sample in (x, *others):
        lowered.assert_matches(model, sample, tolerance=tolerance)
    return lowered


def stock_fails(model, x, dynamic=None, **options):
    """Whether stock cannot lower `model`, makes a program that will not load, or is wrong.

    Only an error from inside the toolchain's lowering counts. One in the model, in the options or
    in this harness is raised.
    """
    model = as_module(model)
    program = export(model, x, dynamic)
    partitioner = stock.CoreMLPartitioner(compile_specs=specs(**options))
    with torch.no_grad():
        expected = model(x)
    try:
        edge = exir.to_edge_transform_and_lower(program, partitioner=[partitioner])
    except Exception as error:
        if not raised_in_the_converter(error):
            raise
        return True
    lowered = Lowered(edge, [])
    if any(finding.kind == "violation" for finding in check(lowered.pte)):
        return True
    with torch.no_grad():
        actual = lowered.run(x)
    try:
        assert_close(actual, expected)
    except AssertionError:
        return True
    return False


def breaches_on_stock(model, x, dynamic=None):
    """The rules and kinds that `check` finds in stock's program."""
    pte = lower_on_stock(export(model, x, dynamic)).pte
    return {(finding.rule, finding.kind) for finding in check(pte)}


def assert_as_on_stock(model, x, dynamic=None):
    """Lower `model`, and assert that it is right and that the package changed nothing."""
    lowered = assert_delegated(model, x, dynamic=dynamic, tolerance=5e-3)
    assert lowered.findings == []
    assert lowered.mil_operators == lower_on_stock(export(model, x, dynamic)).mil_operators


def rules_of(lowered):
    return [finding.rule for finding in lowered.of_kind("rewritten")]


def raised_in_the_converter(error):
    """Whether `error` comes from ExecuTorch's Core ML backend, or from what that calls."""
    backend = Path(stock.__file__).parents[1]
    frames = traceback.extract_tb(error.__traceback__)
    return any(Path(frame.filename).is_relative_to(backend) for frame in frames)
