"""From a source to an exported program, with inputs to try it on and eager's outputs."""
