"""What `evaluate` adds to the figures: the images that a review would flag, a report, and a row for each image."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from visgraft.core.errors import ConfigError, first_few
from visgraft.core.figures import counted
from visgraft.core.files import PathLike, expanded
from visgraft.core.outputs import Output
from visgraft.data.dataset import Dataset
from visgraft.data.formats.csv_out import write_csv
from visgraft.report.markup import join, long_table, note
from visgraft.report.page import headline, page_of_sections
from visgraft.runs.provenance import shareable
from visgraft.tasks.explaining import Explainer
from visgraft.tasks.figures import Evaluation, Metrics
from visgraft.tasks.findings import report_sections
from visgraft.tasks.presenter import DIGITS, Presenter
from visgraft.tasks.review import UNFAMILIAR, UNSURE, Reviewed, Reviewer, is_fitted_on


def evaluation_files(out: PathLike, overwrite: bool) -> tuple[Output, Output]:
    """Raises unless the report and the rows may go into the folder `out`."""
    folder = expanded(out)
    if folder.is_file() or (not folder.is_dir() and folder.suffix.lower() in (".csv", ".html", ".json")):
        raise ConfigError(f"cannot write the evaluation to {out}. Give --out a folder, for two files.")
    output = partial(Output, kind="evaluate", overwrite=overwrite)
    return output(folder / "report.html"), output(folder / "predictions.csv")


@dataclass(frozen=True)
class Assessment:
    """`marks` are each image's novelty and review, if the model can give them."""

    presenter: Presenter[Any]
    images: Dataset
    evaluation: Evaluation
    metrics: Metrics
    marks: tuple[list[float], list[str]] | None

    @classmethod
    def of(
        cls, presenter: Presenter[Any], images: Dataset, evaluation: Evaluation, reviewer: Reviewer | None, tests: bool
    ) -> "Assessment":
        """With `tests`, the metrics say how the `reviewer` did."""
        found, risks = evaluation.predictions, presenter.spec.risks
        metrics, outcomes = presenter.completed(evaluation.metrics, found, images), presenter.outcomes(found, images)
        # The confidence was fitted on these very images, so only the figure that left each one out is fair.
        if outcomes and risks and risks.ece is not None and is_fitted_on(risks, *outcomes):
            metrics["ece"] = risks.ece
        marks = reviewer.marks(found, outcomes and outcomes[0]) if reviewer else None
        if tests and marks and outcomes:
            kinds = {mark or "unmarked": outcomes[1][np.array(marks[1]) == mark] for mark in ("", UNSURE, UNFAMILIAR)}
            metrics["review"] = {
                kind: {"images": len(is_right), "error": float((~is_right).sum() / max(len(is_right), 1))}
                for kind, is_right in kinds.items()
            }
        unknown = _unknown_classes(images, len(presenter.spec.classes), marks and marks[1])
        return cls(presenter, images, evaluation, metrics | unknown, marks)

    @property
    def cautions(self) -> list[str]:
        metrics, cautions = self.metrics, self.presenter.cautions(self.metrics, self.images)
        if "unknown" not in metrics:
            return cautions
        names, flagged = first_few(map(repr, metrics["per_unknown_class"])), metrics.get("unknown_flagged", 0)
        fate = "The model has no means to flag them."
        if self.marks:
            others = sum(map(bool, self.marks[1])) - flagged
            fate = f"--review flags {flagged} of them, and {others} of the other {metrics['count']}."
        return [
            *cautions,
            f"the figures leave out {counted(metrics['unknown'], 'image')} of {names}, which the model does not know. "
            f"{fate} If a name is misspelt, correct it: the model has {first_few(self.presenter.spec.classes)}.",
        ]

    def write(self, report: Output, rows: Output, model: str, explainer: Explainer) -> None:
        images, found, metrics = self.images, self.evaluation.predictions, self.metrics
        header, cells = self.presenter.beside_truth(found, images)
        marks = [(round(novelty, DIGITS), mark) for novelty, mark in zip(*self.marks or ([], []), strict=True)]
        lines = ([images.full_name(at), *row, *(marks[at] if marks else ())] for at, row in enumerate(cells))
        write_csv(rows, ["path", *header, *Reviewed.COLUMNS * bool(marks)], lines)

        sections = report_sections(self.presenter, metrics, found, images, explainer)
        if unknown := metrics.get("per_unknown_class"):
            columns = ["Class", *map(str.capitalize, next(iter(unknown.values())))]
            sections["Unknown"] = long_table(columns, [(name, *row.values()) for name, row in unknown.items()])
        if notes := shareable([*images.notes, *self.evaluation.notes]):
            sections["Notes"] = join(map(note, notes))
        name, source = shareable([model, images.source])
        top = [note(f"{name}, evaluated on {source}"), headline(metrics, self.cautions, {})]
        with report.writing() as draft:
            draft.write_text(page_of_sections(Path(name).name, top, sections), encoding="utf-8")


def _unknown_classes(images: Dataset, known: int, marks: list[str] | None) -> Metrics:
    if images.labels is None or not (is_unknown := images.labels >= known).any():
        return {}
    kinds = {"images": is_unknown} | {each: np.array(marks) == each for each in (UNFAMILIAR, UNSURE) if marks}
    counts = {name: np.bincount(images.labels[each], minlength=len(images.classes)) for name, each in kinds.items()}
    rows = {
        images.classes[label]: {name: int(each[label]) for name, each in counts.items()}
        for label in np.unique(images.labels[is_unknown]).tolist()
    }
    flagged = {"unknown_flagged": sum(row[UNFAMILIAR] + row[UNSURE] for row in rows.values())} if marks else {}
    return {"unknown": int(is_unknown.sum()), **flagged, "per_unknown_class": rows}
