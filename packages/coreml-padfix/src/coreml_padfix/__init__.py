"""Every pad loads on Core ML and stays delegated, with ExecuTorch."""

from coreml_padfix.load_rules import check

__all__ = ["check"]
