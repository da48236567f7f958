"""What the four numbers of a box mean: corners or sizes, and pixels, shares or percent."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from visgraft.core.errors import DataError
from visgraft.data.formats.delimited.box_names import CORNERS, FROM_CENTRE, FROM_CORNER

PIXELS, SHARES, PERCENT = "pixels", "shares", "percent"
UNITS = (PIXELS, SHARES, PERCENT)
CONVENTIONS = {
    CORNERS: "two corners",
    FROM_CORNER: "a corner and the size",
    FROM_CENTRE: "the centre and the size",
    "yxyx": "two corners with y first",
}

Numbers = NDArray[np.float64]
# The (height, width) of the image of each box at these positions. Infinite where it cannot be read.
Sizes = Callable[[NDArray[np.intp]], Numbers]

_BOXES_TRIED = 400
# Some objects reach past their image, and some boxes are slips of the hand.
_MOST_MISFITS = 0.25
_SLACK = 0.02


def as_corners(numbers: Numbers, convention: str) -> Numbers:
    first, second = numbers[:, :2], numbers[:, 2:]
    if convention == FROM_CORNER:
        return np.hstack([first, first + second])
    if convention == FROM_CENTRE:
        return np.hstack([first - second / 2, first + second / 2])
    return numbers if convention == CORNERS else numbers[:, [1, 0, 3, 2]]


def find_unit(numbers: Numbers, sizes: Sizes, table: Path) -> str:
    if np.abs(numbers).max(initial=0) <= 2:
        return SHARES
    if (
        numbers.max() <= 101
        and (numbers % 1).any()
        and 200 < np.median(sizes(_some(len(numbers))).max(axis=1)) < np.inf
    ):
        raise DataError(
            f"the boxes in {table} all end before 100, in much larger images, so they may be in percent. "
            f"Pass --format boxes:{PERCENT} or --format boxes:{PIXELS}."
        )
    return PIXELS


def find_convention(
    numbers: Numbers, unit: str, sizes: Sizes, possible: Sequence[str], usual: Collection[str], table: Path
) -> str:
    """The one of the `possible` conventions under which the boxes lie in their images. The `usual` win a tie."""
    if len(possible) == 1 or not len(numbers):
        return possible[0]
    chosen = _some(len(numbers))
    limits = sizes(chosen)[:, ::-1] if unit == PIXELS else np.ones((len(chosen), 2))
    slack = np.where(np.isfinite(limits), _SLACK * limits, 1)
    misfits = {}
    for convention in possible:
        near, far = np.split(as_corners(numbers[chosen], convention), 2, axis=1)
        misfits[convention] = float(((far <= near) | (near < -slack) | (far > limits + slack)).any(axis=1).mean())
    least = min(misfits.values())
    fitting = [each for each in possible if misfits[each] <= min(2 * least + 0.01, _MOST_MISFITS)]
    if len(fitting := [each for each in fitting if each in usual] or fitting) == 1:
        return fitting[0]
    offers = ", or ".join(f"--format boxes:{each} for {CONVENTIONS[each]}" for each in fitting or possible)
    example = ", ".join(f"{number:g}" for number in numbers[0])
    why = "read in several ways" if fitting else "do not fit their images in any usual way"
    raise DataError(f"the boxes in {table}, such as {example}, {why}. Pass {offers}.")


def _some(count: int) -> NDArray[np.intp]:
    return np.arange(0, count, count // _BOXES_TRIED + 1)
