"""Lower and check a model or a case exactly as `lowerbench run` does."""

import re
import traceback
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path

from lowerbench.accuracy.verdict import against_stock
from lowerbench.models import loading
from lowerbench.models.model import Recipe
from lowerbench.models.sources import Source
from lowerbench.models.subject import Subject, prepare
from lowerbench.reduction.outcome import Request
from lowerbench.report.format import Result, Variant
from lowerbench.runs.events import Progress
from lowerbench.runs.examination import blank_result, examine
from lowerbench.runs.trial import Trial
from lowerbench.settings import Settings

Judging = Generator[Progress, None, Result]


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
        inputs = "channels_last input_shapes image_folder images mean std bgr pretrained"
        usual = {name: getattr(Settings, name) for name in inputs.split()}
        self.case_settings = replace(request.settings, **usual)

    def model(self, subject: Subject, with_stock: bool = True) -> Judging:
        """`with_stock` also holds a fixed variant to stock's exactness, for one more lowering."""
        result = yield from self._trial(subject, self._request.variant)
        if with_stock and result.variant == "fixed" and result.status == "ok":
            return against_stock((yield from self._trial(subject, "stock")), result)
        return result

    def case(
        self, path: Path, recipe: Recipe, with_stock: bool
    ) -> Generator[Progress, None, Result | None]:
        """None if the cut has left something that PyTorch itself cannot run or export."""
        try:
            model = loading.load(Source("script", path), self.case_settings)
            subject = prepare(replace(model, recipe=recipe), self.case_settings)
        except Exception:
            traceback.print_exc()
            return None
        return (yield from self.model(subject, with_stock))

    def _trial(self, subject: Subject, variant: Variant) -> Judging:
        self.lowerings += 1
        request, log = self._request, self._scratch / f"{variant}.log"
        log.write_bytes(b"")
        blank = blank_result(str(request.source), request.target.name, variant)
        trial = Trial(subject, self._target, blank, log.with_suffix(".pte"))
        for event in examine([(trial, log)], timeout=request.settings.timeout):
            if isinstance(event, Result):
                return event
            yield event
        raise AssertionError


def fail_alike(one: Result, other: Result) -> bool:
    """Whether both stop at the same stage for the same reason, whatever the names and sizes."""

    def way(result: Result) -> tuple[str, ...]:
        if (failure := result.failure) is None:
            return ()
        # Native code, a crash and a hang leave nothing but words.
        return result.status, failure.stage, failure.origin or re.sub(r"\d+", "", failure.cause)

    return way(one) == way(other)
