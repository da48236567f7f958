"""A cloud of points beside the line on which they should lie, as SVG of a bounded size."""

import numpy as np
from numpy.typing import NDArray

from visgraft.report.axes import round_levels, short
from visgraft.report.markup import Html, tag

Floats = NDArray[np.float64]

_MOST_POINTS, _FARTHEST_POINTS = 900, 100
_WIDTH, _HEIGHT = 340, 310
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 324, 10, 270


def draw_scatter(title: str, x_name: str, xs: Floats, ys: Floats, slope: float) -> Html:
    """The line goes through the origin. Of many points it shows an even sample, and those farthest from the line."""
    x_levels = round_levels(xs.min(), xs.max())
    ends = np.array([x_levels[0], x_levels[-1]])
    y_levels = round_levels(min(ys.min(), slope * ends[0]), max(ys.max(), slope * ends[1]))

    def across(value: float) -> float:
        return round(float(np.interp(value, ends, (_LEFT, _RIGHT))), 1)

    def down(value: float) -> float:
        return round(float(np.interp(value, (y_levels[0], y_levels[-1]), (_BOTTOM, _TOP))), 1)

    parts = [tag("text", x_name, x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 4, class_="step")]
    for level in y_levels:
        y = down(level)
        parts += [tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y), tag("text", short(level), x=_LEFT - 6, y=y + 4)]
    parts += [tag("text", short(level), x=across(level), y=_BOTTOM + 18, class_="step") for level in x_levels]
    parts.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=down(slope * ends[0]), y2=down(slope * ends[1]), class_="kept"))
    farthest = np.abs(ys - slope * xs).argsort()[-_FARTHEST_POINTS:]
    shown = np.union1d(np.arange(0, len(xs), -(-len(xs) // _MOST_POINTS)), farthest)
    points = [tag("circle", cx=across(xs[index]), cy=down(ys[index]), r=2.5) for index in shown]
    parts.append(tag("g", *points, class_="s0 cloud"))
    chart = tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=f"{title}, by {x_name}")
    return tag("figure", tag("figcaption", tag("b", title)), chart)
