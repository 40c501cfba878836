"""Judge smaller and smaller cases cut from a failing model, and keep the smallest that fails."""

import shutil
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch.fx import Node

from lowerbench.inspection.places import locate, where
from lowerbench.models.subject import Subject
from lowerbench.reduction import search
from lowerbench.reduction.case import Author
from lowerbench.reduction.oracle import Oracle, fail_alike
from lowerbench.reduction.outcome import Outcome, verdict_of
from lowerbench.reduction.pieces import Cut
from lowerbench.report.format import Result
from lowerbench.report.units import plural
from lowerbench.runs.events import Progress

Try = Generator[Outcome | Progress, None, bool]

_MOST_SAMPLES = 3


@dataclass
class Shrinker:
    """Searches for a case that fails as `whole` did. `log` gets the output of the smallest."""

    subject: Subject
    whole: Result
    oracle: Oracle
    author: Author
    log: Path

    def __post_init__(self) -> None:
        self._origin = self.whole.failure and self.whole.failure.origin
        self._verdict = verdict_of(self.whole)
        self._operators = self.author.cutter.operators
        self._smallest = Cut(self._operators, self.subject.example)
        self._found: Outcome | None = None
        self._tried: dict[tuple[object, ...], bool] = {}
        self._right: list[Cut] = []

    def run(self) -> Iterator[Outcome | Progress]:
        # A case has the values of one call, and the failure may show on only some.
        for call in self.subject.compared[:_MOST_SAMPLES]:
            yield from self._choose_operators(Cut(self._operators, call))
            if self._found:
                break
        else:
            summary = (
                "No case fails in the same way, not even one of the whole model. The failure needs "
                "something that a case lacks, such as your calibration images or module names."
            )
            yield Outcome(self._verdict, summary, is_answer=False)
            return
        assert self._found is not None
        yield replace(self._found, summary=self._summary(), is_answer=True)

    def _choose_operators(self, cut: Cut) -> Iterator[Outcome | Progress]:
        def fails(operators: Sequence[Node]) -> Try:
            return self._fails(replace(cut, operators=operators))

        stretch = yield from search.halve(cut.operators, fails)
        if (yield from fails(stretch)):
            yield from search.pick(stretch, fails)

    def _fails(self, cut: Cut) -> Try:
        key = id(cut.call), frozenset(cut.operators)
        # A part of a case that is right is taken to be right, which saves a third of the tries.
        is_cleared = any(
            right.call is cut.call and set(right.operators).issuperset(cut.operators)
            for right in self._right
        )
        if cut.operators and not is_cleared and key not in self._tried:
            self._tried[key] = yield from self._try(cut)
        return self._tried.get(key, False)

    def _try(self, cut: Cut) -> Try:
        number = len(self._tried) + 1
        case = self.author.write(cut, self._verdict)
        # A new name each time, since Python keeps the lines of a file that it has read.
        path = self.oracle.log.with_name(f"case{number}.py")
        path.write_text(case, encoding="utf-8")
        result = yield from self.oracle.case(path, self.subject.recipe, self._origin == "stock")
        path.unlink()
        step = f"[{number}] {self._name(cut)}"
        if result is None:
            yield Progress(f"{step}: cannot stand alone")
            return False
        if result.failure is None:
            self._right.append(cut)
            yield Progress(f"{step}: ok")
            return False
        if not fail_alike(result, self.whole):
            yield Progress(f"{step}: {result.status}, but not in the same way")
            return False
        if len(cut.operators) <= len(self._smallest.operators):
            *needed, culprit = (where(locate(node)) for node in cut.operators)
            self._smallest = cut
            so_far = f"The smallest case so far has {self.author.share(cut)}."
            outcome = Outcome(self._verdict, so_far, case=case, is_answer=False)
            self._found = replace(outcome, culprit=culprit, neighbours=tuple(needed))
            shutil.copyfile(self.oracle.log, self.log)
            yield outcome
        yield Progress(f"{step}: fails in the same way")
        return True

    def _name(self, cut: Cut) -> str:
        first, last = (self._operators.index(cut.operators[end]) + 1 for end in (0, -1))
        name = f"operator {first}" if first == last else f"operators {first} to {last}"
        if last - first + 1 > len(cut.operators):
            return f"{len(cut.operators)} of {name}"
        return name

    def _summary(self) -> str:
        share, lowerings = self.author.share(self._smallest), self.oracle.lowerings
        parts = [f"The case has {share}, and took {plural(lowerings, 'lowering')} to find."]
        if self._origin == "quantization":
            parts.insert(0, "Quantization alone loses the result, before any lowering.")
        if len(self._smallest.operators) > search.MOST_PICKED:
            parts.append("The failure needs many operators, so it may build up along them.")
        if any(vars(self.subject.recipe).values()):
            parts.append("It was lowered with your recipe, so copy that into it.")
        return " ".join(parts)
