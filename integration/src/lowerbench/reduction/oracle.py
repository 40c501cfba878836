"""Lower and check a model or a case exactly as `lowerbench run` does."""

import re
import traceback
from dataclasses import replace
from pathlib import Path

from lowerbench.accuracy.verdict import against_stock
from lowerbench.models import loading
from lowerbench.models.model import Recipe
from lowerbench.models.sources import Source
from lowerbench.models.subject import Subject, prepare
from lowerbench.reduction.outcome import Request
from lowerbench.report.format import Result, Variant
from lowerbench.runs.trial import Trial, blank_result, run_trials


class Oracle:
    """Says how a model or a case fares. It counts its `lowerings`, and keeps the last `log`."""

    def __init__(self, request: Request, scratch: Path) -> None:
        self._request = request
        self._scratch = scratch
        self._target = request.target.open(request.settings)
        self._target.warm_up()
        self.lowerings = 0
        self.log = scratch / f"{request.variant}.log"
        # A case's values already have the shape, the layout and the pixels that were asked for.
        self.case_settings = replace(
            request.settings,
            channels_last=False,
            input_shapes=(),
            image_folder=None,
            images=(),
            mean=None,
            std=None,
            bgr=False,
            pretrained=True,
        )

    def model(self, subject: Subject, with_stock: bool = True) -> Result:
        """`with_stock` also holds a fixed variant to stock's exactness, for one more lowering."""
        result = self._trial(subject, self._request.variant)
        if with_stock and result.variant == "fixed" and result.status == "ok":
            return against_stock(self._trial(subject, "stock"), result)
        return result

    def case(self, path: Path, recipe: Recipe, with_stock: bool) -> Result | None:
        """None if the cut has left something that PyTorch itself cannot run or export."""
        try:
            model = loading.load(Source("script", path), self.case_settings)
            subject = prepare(replace(model, recipe=recipe), self.case_settings)
        except Exception:
            traceback.print_exc()
            return None
        return self.model(subject, with_stock)

    def _trial(self, subject: Subject, variant: Variant) -> Result:
        self.lowerings += 1
        request, log = self._request, self._scratch / f"{variant}.log"
        log.write_bytes(b"")
        blank = blank_result(request.source, request.target.name, variant)
        trial = Trial(subject, self._target, blank, log.with_suffix(".pte"))
        (result,) = run_trials([(trial, log)], timeout=request.settings.timeout)
        return result


def fail_alike(one: Result, other: Result) -> bool:
    """Whether both stop at the same stage for the same reason, whatever the names and sizes."""

    def way(result: Result) -> tuple[str, ...]:
        if (failure := result.failure) is None:
            return ()
        # Native code, a crash and a hang leave nothing but words.
        return result.status, failure.stage, failure.origin or re.sub(r"\d+", "", failure.cause)

    return way(one) == way(other)
