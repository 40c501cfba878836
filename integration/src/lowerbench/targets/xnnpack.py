"""XNNPACK, in fp32 and int8. It runs on this machine's runtime."""

import logging
from collections.abc import Callable
from typing import Any

from executorch.backends.xnnpack.partition.graphs import bilinear_2d, sdpa
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from executorch.exir.backend.utils import WhyNoPartition
from torch.export import ExportedProgram
from torch.fx import Node
from torchao.quantization.pt2e.quantizer import Quantizer

from core_dimorder import xnnpack as ours
from lowerbench.inspection.reasons import attach, xnnpack_reason
from lowerbench.targets.base import Target


class Xnnpack(Target):
    watched = XnnpackPartitioner

    def warm_up(self) -> None:
        # The backend traces these patterns once in a process, which takes seconds.
        bilinear_2d.get_graphs_dict()
        sdpa.get_graphs()

    def quantizer(self, fixed: bool) -> Quantizer:
        quantizer = ours.XNNPACKQuantizer() if fixed else XNNPACKQuantizer()
        return quantizer.set_global(get_symmetric_quantization_config(is_per_channel=True))

    def partitioner(self, fixed: bool) -> Partitioner:
        return ours.XnnpackPartitioner() if fixed else XnnpackPartitioner()

    def partition(
        self, partitioner: Any, program: ExportedProgram, run: Callable[[], PartitionResult]
    ) -> PartitionResult:
        logger = logging.getLogger("executorch.backends.xnnpack.partition.config")
        listener, level = _Listener(), logger.level
        logger.addHandler(listener)
        logger.setLevel(logging.DEBUG)
        try:
            result = run()
        finally:
            logger.removeHandler(listener)
            logger.setLevel(level)
        taken = partitioner.target_partitioner_configs
        for node in program.graph.nodes:
            attach(node, xnnpack_reason(node, taken, listener.reasons.get(node, "")))
        return result


class _Listener(logging.Handler):
    """XNNPACK's checks log an object that holds the node and the reason."""

    def __init__(self) -> None:
        super().__init__()
        self.reasons: dict[Node, str] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if isinstance(record.msg, WhyNoPartition):
            self.reasons.setdefault(record.msg.node, record.msg.reason)
