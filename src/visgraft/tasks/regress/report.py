"""The report's part on values: each target's errors, predicted against true, and the worst misses."""

from functools import partial

import numpy as np

from visgraft.core.figures import figure
from visgraft.data.dataset import Dataset
from visgraft.report.markup import Html, bar, join, long_table, note, tag
from visgraft.report.pictures import MOST_THUMBNAILS
from visgraft.report.scatter import Floats, draw_scatter
from visgraft.tasks.evaluate import truth_rows
from visgraft.tasks.figures import Metrics
from visgraft.tasks.presenter import Show
from visgraft.tasks.regress.metrics import median_errors

_MOST_CHARTED = 8

_grouped = partial(figure, grouped=True)


def value_sections(metrics: Metrics, predicted: Floats, val: Dataset, show: Show) -> dict[str, Html]:
    truth, figures = truth_rows(val), [metrics["per_target"][name] for name in val.classes]
    explained = [each.get("r2", np.nan) for each in figures]
    weakest_first = sorted(range(len(figures)), key=explained.__getitem__)
    guessing, bias = median_errors(truth), (predicted - truth).mean(axis=0)
    rows = [
        (
            val.classes[at],
            *map(_grouped, (figures[at]["mae"], guessing[at], figures[at]["rmse"], bias[at])),
            bar(explained[at]),
        )
        for at in weakest_first
    ]
    header = ["Target", "MAE", "Median's MAE", "RMSE", "Mean residual", "R\N{SUPERSCRIPT TWO}"]
    caption = "Weakest first, in each target's units. A model that has learnt something beats always naming the median."
    return {
        "Targets": join([note(caption), long_table(header, rows)]),
        "Residuals": _charts(weakest_first, predicted, truth, val),
        "Mistakes": _mistakes(predicted, truth, val, show),
    }


def _charts(targets: list[int], predicted: Floats, truth: Floats, val: Dataset) -> Html:
    caption = "A point is a validation image, and a perfect model keeps to the dashed line. "
    caption += "A residual is the predicted value less the true one."
    if len(targets) > _MOST_CHARTED:
        caption += f" These are the {_MOST_CHARTED} weakest targets."
    parts = [note(caption)]
    for at in targets[:_MOST_CHARTED]:
        against_true = draw_scatter("Predicted against true", "true", truth[:, at], predicted[:, at], slope=1)
        residuals = draw_scatter("Residuals", "predicted", predicted[:, at], predicted[:, at] - truth[:, at], slope=0)
        parts += [tag("h3", val.classes[at]), tag("div", against_true, residuals, class_="charts")]
    return join(parts)


def _mistakes(predicted: Floats, truth: Floats, val: Dataset, show: Show) -> Html:
    spreads = truth.std(axis=0)
    errors = np.abs(predicted - truth) / np.where(spreads > 0, spreads, 1)
    chosen = []
    for index in np.argsort(-errors.max(axis=1), kind="stable")[:MOST_THUMBNAILS].tolist():
        at = errors[index].argmax()
        facts = [("labelled", _grouped(truth[index, at])), ("predicted", _grouped(predicted[index, at]))]
        chosen.append((index, [("target", val.classes[at]), *facts]))
    caption = "The largest errors first, measured against each target's spread: look here for wrong labels."
    return join([note(caption), show(chosen)])
