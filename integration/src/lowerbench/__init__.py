"""Learn whether a model will work on each ExecuTorch target, and why not.

The public surface is the `lowerbench` command, `run`, and the format of `report.json`.
"""

from lowerbench.api import run
from lowerbench.errors import BadInputError
from lowerbench.report.format import Report, Result

__all__ = ["BadInputError", "Report", "Result", "run"]
