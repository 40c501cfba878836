"""Read the Core ML programs in a `.pte`, and evaluate them on any platform."""

from coreml_padfix.mil.program import MilProgram, delegates

__all__ = ["MilProgram", "delegates"]
