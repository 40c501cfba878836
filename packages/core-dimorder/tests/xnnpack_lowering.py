"""Lower a model with stock's XNNPACK classes or with ours, in floats or in int8."""

import copy

import torch
from dimorder_harness import Pte, export
from executorch import exir
from executorch.backends.xnnpack.partition import xnnpack_partitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from torch.utils._pytree import tree_leaves
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from core_dimorder.xnnpack import XnnpackPartitioner

StockPartitioner = xnnpack_partitioner.XnnpackPartitioner
StockQuantizer = xnnpack_quantizer.XNNPACKQuantizer
int8_config = xnnpack_quantizer.get_symmetric_quantization_config


def lower(model, *inputs, partitioner=None, entry=exir.to_edge_transform_and_lower, **options):
    """The `.pte`, with the partitioner's `findings`. A quantized model has no `.eval()`."""
    partitioner = partitioner or XnnpackPartitioner()
    program = torch.export.export(model, copy.deepcopy(inputs), **options)
    pte = Pte(entry(program, partitioner=[partitioner]))
    pte.findings = getattr(partitioner, "findings", [])
    return pte


def quantize(model, *inputs, quantizer):
    quantizer.set_global(int8_config(is_per_channel=True))
    # Stock exports these patterns anew on each call, which takes seconds. They never match, since
    # batch norms are folded before calibration.
    quantizer.SUPPORTED_PATTERNS = [p for p in quantizer.SUPPORTED_PATTERNS if "bn" not in p.name]
    prepared = prepare_pt2e(export(copy.deepcopy(model), *inputs).module(), quantizer)
    prepared(*copy.deepcopy(inputs))
    return convert_pt2e(prepared)


def norm(channels, kind=torch.nn.BatchNorm2d):
    result = kind(channels)
    for tensor in (result.weight, result.bias, result.running_mean, result.running_var):
        tensor.data.uniform_(0.5, 2)
    return result


def rewrites(findings):
    return {finding.rule for finding in findings if finding.kind == "rewritten"}


def error(run, model, *inputs):
    """The largest relative distance of an output of `run` from eager's."""
    with torch.no_grad():
        expected = tree_leaves(model(*copy.deepcopy(inputs)))
    actual = tree_leaves(run(*copy.deepcopy(inputs)))[-len(expected) :]
    pairs = [(a.double(), b.double()) for a, b in zip(actual, expected, strict=True)]
    assert [a.shape for a, _ in pairs] == [b.shape for _, b in pairs]
    return max(float((a - b).norm() / b.norm().clamp(min=1e-12)) for a, b in pairs)
