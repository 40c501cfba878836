"""Learn whether a model will work on each ExecuTorch target, and why not.

The public surface is the `lowerbench` command and the format of `report.json`.
"""

__all__: list[str] = []
