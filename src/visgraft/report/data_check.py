"""What the run was given: counts for each split and class, and what was left out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from visgraft.core.errors import first_few
from visgraft.report.markup import Html, fold, join, note, table, tag

_MOST_SKIPPED = 200


@dataclass(frozen=True)
class Split:
    """`counts` has the images, or the boxes, of each class that has any."""

    name: str
    source: str
    images: int
    counts: Mapping[str, int]


@dataclass(frozen=True)
class DataCheck:
    """The report's section on the data.

    Attributes:
        unit: What the splits count, such as "images" or "boxes".
        skipped: A sentence for each image left out.
        noun: What one class is called, and several.
    """

    splits: Sequence[Split]
    unit: str
    notes: Sequence[str] = ()
    skipped: Sequence[str] = ()
    noun: tuple[str, str] = ("class", "classes")

    def draw(self, classes: Sequence[str]) -> Html:
        one, several = self.noun
        header = ["Split", "Source", "Images", several.capitalize(), f"{self.unit.capitalize()} a {one}"]
        overview = [
            (split.name, split.source, f"{split.images:,}", f"{len(split.counts):,}", _range(split.counts))
            for split in self.splits
        ]
        findings = [*self._absent(classes), *self.notes]
        rows = [(name, *(f"{split.counts.get(name, 0):,}" for split in self.splits)) for name in classes]
        counts = table([one.capitalize(), *(split.name for split in self.splits)], rows)
        return join([
            table(header, overview, "pairs"),
            *(tag("p", finding, class_="finding") for finding in findings),
            self._skipped(),
            fold(f"{self.unit.capitalize()} of each {one}", counts),
        ])  # fmt: skip

    def _absent(self, classes: Sequence[str]) -> list[str]:
        absent = {split.name: [name for name in classes if name not in split.counts] for split in self.splits}
        return [
            f"The {split} split has no {self.unit} of {first_few(names)}." for split, names in absent.items() if names
        ]

    def _skipped(self) -> Html:
        if not self.skipped:
            return note("Every image could be read. To look for duplicates too, run visgraft data check.")
        reasons = [tag("li", reason) for reason in self.skipped[:_MOST_SKIPPED]]
        if len(self.skipped) > _MOST_SKIPPED:
            reasons.append(tag("li", f"and {len(self.skipped) - _MOST_SKIPPED:,} more, which summary.json lists"))
        finding = tag("p", f"Unreadable images that were skipped: {len(self.skipped):,}.", class_="finding")
        return join([finding, fold("Skipped images", tag("ul", *reasons))])


def _range(counts: Mapping[str, int]) -> str:
    fewest, most = min(counts.values(), default=0), max(counts.values(), default=0)
    return f"{most:,}" if fewest == most else f"{fewest:,} to {most:,}"
