"""Compile a flip that stock leaves to the CPU for Ethos-U55, with an installed arm-flip."""

import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec
from executorch.backends.arm.quantizer import get_symmetric_quantization_config
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from arm_flip import EthosUPartitioner, EthosUQuantizer
from core_dimorder import to_edge_transform_and_lower


class Mirror(torch.nn.Module):
    def forward(self, x):
        return (x + x).flip(3)


inputs = (torch.randn(1, 2, 4, 4),)
spec = EthosUCompileSpec("ethos-u55-128")
quantizer = EthosUQuantizer(spec)
quantizer.set_global(get_symmetric_quantization_config())
observed = prepare_pt2e(torch.export.export(Mirror(), inputs).module(), quantizer)
observed(*inputs)
program = torch.export.export(convert_pt2e(observed), inputs)
lowered = to_edge_transform_and_lower(program, partitioner=[EthosUPartitioner(spec)])
plan = lowered.to_executorch().executorch_program.execution_plan[0]
assert len(plan.delegates) == 1
assert all("quantize" in operator.name for operator in plan.operators), plan.operators
