"""Results arranged for reading: stock beside fixed, for each model and target."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from lowerbench.report.format import Report, Result


@dataclass
class Cell:
    model: str
    target: str
    stock: Result | None = None
    fixed: Result | None = None

    @property
    def is_one_program(self) -> bool:
        return bool(self.stock and self.fixed and self.fixed.same_as_stock)

    @property
    def shown(self) -> list[Result]:
        """The results that differ."""
        return self.results[-1:] if self.is_one_program else self.results

    @property
    def results(self) -> list[Result]:
        return [result for result in (self.stock, self.fixed) if result]


def arrange(reports: Sequence[Report]) -> dict[str, list[Cell]]:
    """Each model's cells. If two reports differ on one cell, both are kept, and numbered."""
    models: dict[str, dict[str, Cell]] = {}
    for result in (result for report in reports for result in report.results):
        name = result.model + (" (channels_last)" if result.channels_last else "")
        for label in itertools.chain([name], (f"{name} #{n}" for n in itertools.count(2))):
            cell = models.setdefault(label, {}).setdefault(
                result.target, Cell(label, result.target)
            )
            if getattr(cell, result.variant) in (None, result):
                setattr(cell, result.variant, result)
                break
    return {model: list(cells.values()) for model, cells in models.items()}


def all_cells(reports: Sequence[Report]) -> list[Cell]:
    return [cell for cells in arrange(reports).values() for cell in cells]


def target_names(reports: Sequence[Report]) -> list[str]:
    return list(dict.fromkeys(result.target for report in reports for result in report.results))
