"""The report's part on tags: each tag's figures, and the worst misses."""

import numpy as np
from numpy.typing import NDArray

from visgraft.core.errors import first_few
from visgraft.data.dataset import Dataset
from visgraft.report.markup import Html, bar, join, long_table, note, share
from visgraft.report.pictures import MOST_THUMBNAILS
from visgraft.tasks.evaluate import truth_rows
from visgraft.tasks.figures import Metrics
from visgraft.tasks.multilabel.metrics import Probabilities
from visgraft.tasks.presenter import Show


def tag_sections(
    metrics: Metrics, probabilities: Probabilities, thresholds: NDArray[np.float64], val: Dataset, show: Show
) -> dict[str, Html]:
    mistakes = _mistakes(probabilities, probabilities >= thresholds, val, show)
    return {"Tags": _per_tag(metrics, val), "Mistakes": mistakes}


def _per_tag(metrics: Metrics, val: Dataset) -> Html:
    rows = [
        (
            name,
            f"{row['images']:,}",
            f"{row['threshold']:.2f}",
            *(share(row[each]) for each in ("precision", "recall", "f1")),
            bar(row["ap"]),
        )
        for name, row in sorted(metrics["per_class"].items(), key=lambda item: item[1]["ap"])
    ]
    caption = "Weakest first. Precision, recall and F1 are at each tag's threshold, which the training images chose."
    if absent := [name for name in val.classes if name not in metrics["per_class"]]:
        caption += f" No validation image has {first_few(absent, 20)}, which the means leave out."
    header = ["Tag", "Images", "Threshold", "Precision", "Recall", "F1", "AP"]
    return join([note(caption), long_table(header, rows)])


def _mistakes(probabilities: Probabilities, given: NDArray[np.bool_], val: Dataset, show: Show) -> Html:
    wanted = truth_rows(val) > 0
    errors = np.abs(probabilities - wanted) * (given != wanted)
    wrong = np.flatnonzero((given != wanted).any(axis=1))
    if not len(wrong):
        return note("Every validation image got exactly the tags that it is labelled with.")

    def listed(index: int, chosen: NDArray[np.bool_]) -> str:
        worst_first = sorted(np.flatnonzero(chosen), key=lambda at: -errors[index, at])
        return first_few(f"{val.classes[at]} {probabilities[index, at]:.2f}" for at in worst_first)

    chosen = []
    for index in wrong[np.argsort(-errors.max(axis=1)[wrong], kind="stable")[:MOST_THUMBNAILS]].tolist():
        facts = {
            "labelled": first_few(val.classes[at] for at in np.flatnonzero(wanted[index])) or "no tags",
            "missed": listed(index, wanted[index] & ~given[index]),
            "false": listed(index, given[index] & ~wanted[index]),
        }
        chosen.append((index, [fact for fact in facts.items() if fact[1]]))
    caption = (
        f"{len(wrong):,} of {len(val):,} images have a missed or a false tag, shown with its probability. "
        "The most confident mistakes come first: look here for wrong labels."
    )
    return join([note(caption), show(chosen)])
