"""What an output stands for, as far as the operators that made it tell."""

import re
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from lowerbench._upstream import schema_name
from lowerbench.checks.accuracy import Meaning
from lowerbench.checks.blame import locate

_CASTS = {"to", "_to_copy", "type_as"}
_PROBABILITIES = {"softmax", "_softmax", "log_softmax", "_log_softmax"}
_LAYERS = {"linear", "addmm", "conv2d", "convolution"}
_AFTER_A_HEAD = {
    *("view", "reshape", "flatten", "squeeze", "clone", "contiguous", "dropout"),
    *("mean", "adaptive_avg_pool2d", "relu", "relu_", "dequantize_per_tensor"),
    "quantize_per_tensor",
}
_CLASSIFIER = re.compile("classif|logit|cls", re.I)
_OTHER_HEAD = re.compile("box|regr|proj|embed|pool|feat", re.I)
# A narrower head is as likely to give coordinates.
_FEWEST_CLASSES = 5


def meanings(program: ExportedProgram) -> list[Meaning]:
    """One for each flat output."""
    nodes = {node.name: node for node in program.graph.nodes}
    outputs = (nodes.get(name) for name in program.graph_signature.user_outputs)
    return [_meaning(node) if node else "values" for node in outputs]


def _meaning(node: Node) -> Meaning:
    if _is_integer(node):
        return "quantities" if _is_rounded_float(node) else "values"
    return "class scores" if _is_class_scores(node) else "values"


def _name(node: Node) -> str:
    return schema_name(node).rpartition("::")[2]


def _value(node: Node) -> Any:
    return node.meta.get("val")


def _is_integer(node: Node) -> bool:
    value = _value(node)
    return isinstance(value, Tensor) and not (value.is_floating_point() or value.is_complex())


def _is_rounded_float(output: Node) -> bool:
    """Whether the integers come from casting floats, and none from an argmax or a comparison."""
    waiting, seen, is_cast = [output], {output}, False
    while waiting:
        node = waiting.pop()
        sources = [s for s in node.all_input_nodes if not isinstance(_value(s), int)]
        for source in sources[:1] if _name(node) in _CASTS else sources:
            if not _is_integer(source):
                if _name(node) not in {*_CASTS, "quantize_per_tensor"} or _holds_labels(source):
                    return False
                is_cast = True
            elif source not in seen:
                seen.add(source)
                waiting.append(source)
    return is_cast and _value(output).dtype != torch.bool


def _holds_labels(node: Node) -> bool:
    """Floats that are labels in another type, as in `argmax(1).float().view(-1)`."""
    while len(node.all_input_nodes) == 1:
        (node,) = node.all_input_nodes
        if _is_integer(node):
            return _name(node) in {"argmax", "argmin", "argsort", "getitem"}
    return False


def _is_class_scores(node: Node) -> bool:
    value = _value(node)
    if not isinstance(value, Tensor) or value.dim() != 2 or not isinstance(value.shape[1], int):
        return False
    while _name(node) in _AFTER_A_HEAD:
        node = node.all_input_nodes[0]
    if _name(node) in _PROBABILITIES:
        return True
    module = locate(node).module
    if _name(node) not in _LAYERS:
        return False
    is_likely = _name(node) in {"linear", "addmm"} and value.shape[1] >= _FEWEST_CLASSES
    return bool(_CLASSIFIER.search(module)) or (is_likely and not _OTHER_HEAD.search(module))
