"""Every pad loads on Core ML and stays delegated, with ExecuTorch."""

from coreml_padfix import mil
from coreml_padfix.load_rules import check
from coreml_padfix.partitioner import CoreMLPartitioner
from coreml_padfix.rules import RULES

__all__ = ["RULES", "CoreMLPartitioner", "check", "mil"]
