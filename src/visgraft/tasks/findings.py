"""What the report of a run and that of an evaluation both show."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from visgraft.data.dataset import Dataset
from visgraft.models.review import Risks
from visgraft.report.curves import draw_coverage
from visgraft.report.markup import Html, join, note, share, table, tag
from visgraft.report.pictures import Facts, draw_gallery
from visgraft.tasks.explaining import Explainer
from visgraft.tasks.figures import Arrays, Metrics
from visgraft.tasks.intervals import wilson
from visgraft.tasks.presenter import Presenter
from visgraft.tasks.review import USUAL_MAX_ERROR, by_confidence, is_fitted_on, threshold_for

_MAX_ERRORS = (0.01, USUAL_MAX_ERROR, 0.05, 0.1)


def report_sections(
    presenter: Presenter[Any], metrics: Metrics, predictions: Arrays, images: Dataset, explainer: Explainer
) -> dict[str, Html]:
    def show(chosen: Sequence[tuple[int, Facts]]) -> Html:
        parts = ["the image as the model saw it"] + ["where it looked"] * explainer.has_gradients
        parts += ["the nearest training images"] * bool(explainer.neighbours)
        gallery = draw_gallery(explainer.illustrate(images, chosen), "strips")
        return join([note(f"From the left: {'; '.join(parts)}."), gallery])

    sections = presenter.sections(metrics, predictions, images, show)
    if outcomes := presenter.outcomes(predictions, images):
        sections["Review"] = _review(*outcomes, presenter.spec.risks)
    return sections


def _review(confidences: NDArray[Any], is_right: NDArray[np.bool_], risks: Risks | None) -> Html:
    _, counts, mistakes, _ = by_confidence(confidences, is_right)
    chart = draw_coverage(100 * counts / len(confidences), mistakes / counts)
    caption = "Take the model's surest answers as they are, and have a person look at the rest."
    if risks is None:
        return join([note(caption), tag("div", chart, class_="charts")])
    rows = []
    for max_error in _MAX_ERRORS:
        threshold = threshold_for(risks, max_error)
        kept = is_right[confidences.astype(np.float64) >= (np.inf if threshold is None else threshold)]
        error = float((~kept).mean()) if len(kept) else np.nan
        bounds = " to ".join(map(share, wilson(error, len(kept)))) if len(kept) else share(error)
        unsure = f"{len(is_right) - len(kept):,} of {len(is_right):,}"
        rows.append((max_error, share(np.nan if threshold is None else threshold), unsure, share(error), bounds))
    if is_fitted_on(risks, confidences, is_right):
        caption += " These images chose the thresholds: `visgraft evaluate --out` on others tests them."
    header = ["--max-error", "Confidence from", "Unsure", "Error of the rest", "95% interval"]
    return join([note(caption), tag("div", chart, class_="charts"), table(header, rows)])
