"""From what a program did to its verdict.

Each step from the model to the program is held to the narrowest limit that suits it, so that the
noise of a later step cannot hide a fault of an earlier one:

    eager -> exported program -> the quantizer's float rewrite -> quantized module -> program
"""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace
from torch.fx import GraphModule

from lowerbench.accuracy import rounding
from lowerbench.accuracy.kinds import output_kinds, output_origins
from lowerbench.accuracy.outputs import OutputKind, Outputs, Verdict, compare, worst
from lowerbench.errors import UnverifiableError, root_cause
from lowerbench.models.model import Call, Observed, observe
from lowerbench.models.subject import Subject
from lowerbench.report.format import Accuracy, Difference, Failure, Result
from lowerbench.settings import Tolerance

# Fixed is clearly less exact if its error is this many times stock's, and more than a precision's
# plain rounding, which it may add by delegating what stock leaves to the CPU.
_TIMES_STOCK = 4
_PLAIN_ROUNDING = {"fp32": 1e-4, "fp16": 0.01, "int8": 0.05}


@dataclass(frozen=True)
class Quantized:
    """A quantized module, what it did on `calls`, and how its quantizer changed the model."""

    module: GraphModule
    calls: Sequence[Call]
    observed: Sequence[Observed]
    rewrite_fault: str = ""


@functools.lru_cache(maxsize=1)
def check_export(subject: Subject, tolerance: Tolerance) -> str:
    """How the exported program differs from eager, if it does. The answer is kept for `judge`.

    Ask before lowering, since a stock partitioner may change the program in place.
    """
    try:
        exported = observe(subject.program.module(check_guards=False), subject.compared)
        # A quantized model's own roundings may fall differently when operators are fused.
        precision = "int8" if subject.is_quantized else "fp32"
        return _compare_calls(subject, exported, subject.eager, precision, tolerance).fault
    except UnverifiableError:
        return ""
    except Exception as error:
        return f"it fails with {root_cause(error)}"


def rewrite_fault(subject: Subject, rewritten: Observed) -> str:
    """Judge the float module that a quantizer prepared, by its first calibrating call."""
    (exported,) = observe(subject.program.module(check_guards=False), subject.calibrating[:1])
    try:
        # Quantizers approximate a little on purpose, as when they replace an infinity.
        rows = [rewritten.outputs], [exported.outputs]
        return compare(*rows, "fp16", kinds=output_kinds(subject.program)).fault
    except UnverifiableError:
        return ""


def judge(
    subject: Subject,
    actual: Sequence[Observed],
    precision: str,
    tolerance: Tolerance,
    quantized: Quantized | None,
    *,
    checked_on: str,
    is_emulated: bool,
) -> tuple[Accuracy, Failure | None]:
    calls, export_fault = subject.compared, check_export(subject, tolerance)
    if quantized is None and subject.is_quantized:
        quantized = Quantized(subject.program.module(check_guards=False), calls, subject.eager)
    if quantized is None:
        # A device's own fp16 kernels may round more than can be foreseen here.
        rounded = []
        if precision == "fp16" and is_emulated:
            rounded = rounding.in_half(subject.program.module(check_guards=False), calls)
        limits = "quantized alone" if precision == "int8" else precision
        near = eager = _compare_calls(
            subject, actual, subject.eager, limits, tolerance, None, rounded
        )
        faults = [("eager", "", near.fault)]
    else:
        exact, others = rounding.in_int8(quantized.module, quantized.calls)
        expected = _allowing_eager(subject, actual, quantized.observed)
        near = _compare_calls(subject, actual, expected, "int8", tolerance, exact, others)
        faults = [("quantized module", "against the quantized module, ", near.fault)]
        eager = Verdict(Difference(), "")
        if not subject.is_quantized:
            eager = _compare_calls(subject, actual, subject.eager, "quantized")
            if not export_fault:
                faults += [
                    ("quantization", "quantization loses the result: against eager, ", eager.fault),
                    ("quantization", "the quantizer changes the model: ", quantized.rewrite_fault),
                ]
    faults.insert(0, ("export", "the exported program differs from eager: ", export_fault))
    failures = [
        Failure(stage="compare", cause=opening + fault, origin=origin)
        for origin, opening, fault in faults
        if fault
    ]
    if subject.is_constant and not failures:
        raise UnverifiableError("no output depends on the inputs, so nothing was compared")
    plain = len(calls) - subject.resized
    calibrated = {id(call) for call in subject.calibrating}
    is_calibrated = quantized is not None and not subject.is_quantized
    return Accuracy(
        checked_on=checked_on,
        samples=plain,
        eager=eager.difference,
        quantized=near.difference if quantized else None,
        precision="int8" if quantized else precision,
        float_reference=not subject.is_quantized,
        held_out=sum(id(c) not in calibrated for c in calls[:plain]) if is_calibrated else None,
        other_sizes=tuple(tuple(tuple(x.shape) for x in call.tensors()) for call in calls[plain:]),
        unseen_share=near.unseen,
    ), next(iter(failures), None)


def _allowing_eager(
    subject: Subject, actual: Sequence[Observed], quantized: Sequence[Observed]
) -> list[Observed]:
    """The quantized module's results, with eager's wherever the program gives that very integer.

    The module dequantizes a rounded 3 to 2.99, and its cast then truncates that.
    """

    def allowed(kind: OutputKind, got: Any, eager: Any, own: Any) -> Any:
        is_alike = kind == "quantities" and got.shape == eager.shape == own.shape
        return eager.where(got == eager, own) if is_alike else own

    kinds = output_kinds(subject.program)
    return [
        own._replace(outputs=list(map(allowed, kinds, got.outputs, eager.outputs, own.outputs)))
        if len(got.outputs) == len(kinds)
        else own
        for got, eager, own in zip(actual, subject.eager, quantized, strict=True)
    ]


def against_stock(stock: Result, fixed: Result) -> Result:
    """`fixed`, as a mismatch if it is clearly less exact than a stock variant that is ok."""
    if not (stock.status == fixed.status == "ok" and stock.accuracy and fixed.accuracy):
        return fixed
    plain = _PLAIN_ROUNDING[fixed.accuracy.precision]
    was, now = (
        side.eager if side.float_reference else side.quantized or Difference()
        for side in (stock.accuracy, fixed.accuracy)
    )
    for what, before, after in (
        ("largest error is {:.3g}% of the range", was.max_share, now.max_share),
        ("RMS error is {:.3g}% of the standard deviation", was.rms_share, now.rms_share),
    ):
        if before is not None and after is not None and after > max(_TIMES_STOCK * before, plain):
            ours = what.format(100 * after)
            cause = f"less exact than stock: the {ours}, and stock's {100 * before:.3g}%"
            failure = Failure(stage="compare", cause=cause, origin="stock")
            return replace(fixed, status="mismatch", failure=failure)
    return fixed


def _compare_calls(
    subject: Subject,
    actual: Sequence[Observed],
    expected: Sequence[Observed],
    precision: str,
    tolerance: Tolerance | None = None,
    exact: Sequence[Observed] | None = None,
    rounded: Sequence[Sequence[Observed]] = (),
) -> Verdict:
    """Compare outputs and written inputs: the plain calls together, and each other size alone."""
    calls, outputs = subject.compared, len(expected[0].outputs)
    if len(actual[0].outputs) != outputs:
        return Verdict(Difference(), f"{len(actual[0].outputs)} outputs, not {outputs}")
    written = sorted({position for seen in (*actual, *expected) for position in seen.written})
    names = [f"output {n}" for n in range(outputs)] + [f"written input {n}" for n in written]
    kinds: list[OutputKind] = output_kinds(subject.program)
    origins = output_origins(subject.program)
    kinds += ["values" for _ in names[len(kinds) :]]

    def rows(run: Sequence[Observed], group: slice) -> Outputs:
        return [
            [*seen.outputs, *(seen.written.get(n, call.leaves()[n]) for n in written)]
            for seen, call in zip(run[group], calls[group], strict=True)
        ]

    def judged(group: slice) -> Verdict:
        return compare(
            rows(actual, group),
            rows(expected, group),
            precision,
            tolerance,
            rows(exact, group) if exact else None,
            [rows(run, group) for run in rounded],
            kinds,
            names,
            origins if group.start is None else (),
        )

    plain = len(calls) - subject.resized
    verdicts = [judged(slice(plain))]
    fault = verdicts[0].fault
    for position in range(plain, len(calls)):
        with contextlib.suppress(UnverifiableError):
            verdicts.append(verdict := judged(slice(position, position + 1)))
            shapes = ", ".join(str(list(x.shape)) for x in calls[position].tensors())
            fault = fault or (verdict.fault and f"at input shape {shapes}, {verdict.fault}")
    return Verdict(worst([v.difference for v in verdicts]), fault, verdicts[0].unseen)
