"""Formats the measures' figures as Markdown tables, beside their targets."""

import dataclasses
import operator
import statistics
from collections.abc import Iterable, Mapping, Sequence

from benchmarks.harness.session import Figures

_RELATIONS = {"at most": operator.le, "at least": operator.ge, "under": operator.lt}
TIMES = "\N{MULTIPLICATION SIGN}"


@dataclasses.dataclass(frozen=True)
class Target:
    relation: str
    limit: float
    unit: str = TIMES

    def cells(self, value: float) -> list[str]:
        met = _RELATIONS[self.relation](value, self.limit)
        return [f"{self.relation} {self.limit:g}{self.unit}", "yes" if met else "**no**"]


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 or isinstance(value, int) else f"{value:.2f}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def column(rounds: Iterable[Figures], key: str) -> list[float]:
    return [figures[key] for figures in rounds]


def compared(measure: str, ours: Sequence[float], theirs: Sequence[float], target: Target | None) -> list[str]:
    """A row of `comparison`. Its ratio is the median of the rounds' own ratios."""
    ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
    ratio = statistics.median(ratios)
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    medians = [number(statistics.median(values)) for values in (ours, theirs)]
    return [measure, *medians, f"{ratio:.2f}{spread}", *(target.cells(ratio) if target else ["", ""])]


def comparison(peer: str, *rows: Sequence[str], ours: str = "Ours") -> str:
    return table(["Measure", ours, peer, "Ratio", "Target", "Met"], rows)


def breakdown(results: Mapping[str, Sequence[Figures]], title: str = "Seconds from the call") -> str:
    """The median of every mark, side by side."""
    medians = {
        side: {mark: statistics.median(column(rounds, mark)) for mark in rounds[0]} for side, rounds in results.items()
    }
    marks = dict.fromkeys(mark for figures in medians.values() for mark in figures)
    rows = ([mark, *(number(each[mark]) if mark in each else "" for each in medians.values())] for mark in marks)
    return table([title, *results], rows)
