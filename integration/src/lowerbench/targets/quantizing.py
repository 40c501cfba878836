"""From the exported program to the one that an integer target lowers."""

from collections.abc import Sequence
from typing import NamedTuple

from torch.export import ExportedProgram
from torchao.quantization.pt2e import FakeQuantizeBase, ObserverBase
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import Quantizer

import core_dimorder
from core_dimorder import Finding, RuleQuantizer
from lowerbench.accuracy.verdict import Quantized, rewrite_fault
from lowerbench.models.model import call_once, observe, restoring_buffers
from lowerbench.models.sizes import export_like
from lowerbench.models.subject import Subject
from lowerbench.targets import int8_io
from lowerbench.targets.base import Target
from lowerbench.targets.int8_io import Boundary


class Prepared(NamedTuple):
    """The program to lower, the module to compare it with, and what its caller quantizes."""

    program: ExportedProgram
    quantized: Quantized | None = None
    boundary: Boundary = Boundary()
    findings: Sequence[Finding] = ()


def prepare(subject: Subject, target: Target, fixed: bool) -> Prepared:
    """Quantize the model, if the target or the recipe asks for that."""
    if subject.is_quantized:
        wants_integers = target.settings.int8_io
        return quantize(subject, target, None) if wants_integers else Prepared(subject.program)
    usual = target.quantizer(fixed) if target.entry.quantized else None
    own = subject.recipe.quantizer and subject.recipe.quantizer(target.entry.name, usual)
    return quantize(subject, target, own or usual) if own or usual else Prepared(subject.program)


def quantize(subject: Subject, target: Target, quantizer: Quantizer | None) -> Prepared:
    """With no `quantizer`, the model came already quantized."""
    program, wants_integers = subject.program, target.settings.int8_io
    # The guards are a submodule, which Arm's passes cannot trace.
    module = program.module(check_guards=False)
    calibrating, compared = subject.calibrating, subject.compared
    fault = ""
    if quantizer:
        is_fixed = isinstance(quantizer, RuleQuantizer)
        observed = (core_dimorder.prepare_pt2e if is_fixed else prepare_pt2e)(module, quantizer)
        # Calibration must leave no trace in the model's state.
        with restoring_buffers(observed, but=(ObserverBase, FakeQuantizeBase)):
            first, *_ = (call_once(observed, call) for call in calibrating)
        fault = rewrite_fault(subject, first)
        module = convert_pt2e(observed)
    if wants_integers:
        int8_io.quantize_boundary(module, calibrating)
    quantized = Quantized(module, compared, observe(module, compared), fault)
    boundary = Boundary()
    if wants_integers:
        module, boundary = int8_io.strip(module)
    program = export_like(program, module, boundary.encode(subject.example))
    return Prepared(program, quantized, boundary, getattr(quantizer, "findings", ()))
