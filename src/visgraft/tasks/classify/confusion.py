"""Which classes a classifier takes for which. No array here grows with the square of the class count."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from visgraft.report.markup import Html, join, note, table, tag
from visgraft.report.pictures import data_url

Labels = NDArray[np.int64]

_MOST_NAMED = 20
_MOST_PAIRS = 12
_MOST_PIXELS = 200
_RIGHT, _WRONG = (37, 99, 235), (217, 72, 15)


def draw_confusion(classes: Sequence[str], labels: Labels, predicted: Labels) -> Html:
    """A matrix and the commonest mix-ups. With many classes, a map shows them all and the matrix only those."""
    cells = Counter(zip(labels.tolist(), predicted.tolist(), strict=True))
    totals = np.bincount(labels, minlength=len(classes))
    reading = "Rows are the labels and columns the predictions. Shading is the share of the row."
    pairs = [(pair, count) for pair, count in cells.most_common() if pair[0] != pair[1]]
    rows = [
        (classes[label], classes[guess], f"{count:,} of {totals[label]:,}")
        for (label, guess), count in pairs[: min(len(classes), _MOST_PAIRS)]
    ]
    commonest = table(["Labelled", "Taken for", "Images"], rows, "pairs") if rows else ""
    if len(classes) <= _MOST_NAMED:
        matrix = _matrix(classes, range(len(classes)), cells, totals)
        return join([note(reading), tag("div", matrix, commonest, class_="beside")])
    overview = _overview(len(classes), labels, predicted)
    if not pairs:
        return overview
    shown = list(dict.fromkeys(index for pair, _ in pairs for index in pair))[:_MOST_NAMED]
    heading = tag("h3", f"The {len(shown)} classes of the commonest mix-ups")
    matrix = _matrix(classes, shown, cells, totals)
    return join([tag("div", overview, commonest, class_="beside"), heading, note(reading), matrix])


def _matrix(classes: Sequence[str], shown: Sequence[int], cells: Counter[tuple[int, int]], totals: Labels) -> Html:
    is_part = len(shown) < len(classes)
    names = [classes[index] for index in shown] + ["(any other)"] * is_part
    rows = [tag("tr", tag("td"), *(tag("th", tag("div", name), title=name, scope="col") for name in names))]
    for label in shown:
        counts = [cells[label, guess] for guess in shown]
        counts += [totals[label] - sum(counts)] * is_part
        row = [_cell(count, totals[label], shown.index(label) == column) for column, count in enumerate(counts)]
        rows.append(tag("tr", tag("th", tag("div", classes[label]), title=classes[label], scope="row"), *row))
    return tag("div", tag("table", *rows, class_="matrix"), class_="scroll")


def _cell(count: int, total: int, is_right: bool) -> Html:
    if not count:
        return tag("td")
    red, green, blue = _RIGHT if is_right else _WRONG
    style = f"background:rgb({red} {green} {blue}/{0.12 + 0.53 * count / total:.2f})"
    return tag("td", f"{count:,}", style=style, title=f"{count / total:.1%} of {total:,}")


def _overview(class_count: int, labels: Labels, predicted: Labels) -> Html:
    group = -(-class_count // _MOST_PIXELS)
    side = -(-class_count // group)
    right, wrong = np.zeros((2, side, side))
    for counts, chosen in ((right, labels == predicted), (wrong, labels != predicted)):
        np.add.at(counts, (labels[chosen] // group, predicted[chosen] // group), 1)
    shares = np.maximum(right, wrong) / np.maximum((right + wrong).sum(axis=1, keepdims=True), 1)
    pixels = np.zeros((side, side, 4), np.uint8)
    pixels[..., :3] = np.where((right > wrong)[..., None], _RIGHT, _WRONG)
    # The root keeps a single mistake visible.
    pixels[..., 3] = np.where(shares > 0, 40 + 215 * np.sqrt(shares), 0)
    caption = f"All {class_count:,} classes in order" + f", {group} to a square" * (group > 1)
    caption += ": labels down, predictions across. Blue is right and orange is wrong."
    picture = tag("img", src=data_url(Image.fromarray(pixels), "png"), alt="The whole confusion matrix")
    return tag("figure", picture, tag("figcaption", caption, class_="note"), class_="overview")
