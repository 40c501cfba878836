"""Lower a circular pad, on which stock fails, with an installed coreml-padfix."""

import torch

from core_dimorder import to_edge_transform_and_lower
from coreml_padfix import CoreMLPartitioner, check

program = torch.export.export(torch.nn.CircularPad2d(1), (torch.randn(1, 2, 4, 4),))
lowered = to_edge_transform_and_lower(program, partitioner=[CoreMLPartitioner()]).to_executorch()
plan = lowered.executorch_program.execution_plan[0]
assert (len(plan.delegates), plan.operators) == (1, [])
assert not check(lowered.buffer)
