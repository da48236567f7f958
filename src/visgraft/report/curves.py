"""Metrics over steps, as SVG whose size does not grow with the number of steps."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from visgraft.report.axes import round_levels, short, tick_spacing
from visgraft.report.markup import Html, join, note, tag

Floats = NDArray[np.float64]
Curves = Mapping[str, tuple[ArrayLike, ArrayLike]]

_MOST_POINTS = 200
_MOST_DOTS = 30
_WIDTH, _HEIGHT = 340, 210
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 324, 10, 184
_LABELS = {"loss": "training", "val_loss": "validation", "lr": "learning rate"}


@dataclass(frozen=True)
class _Line:
    """Each point stands for a stretch of steps: their mean, and their lowest and highest value."""

    label: str
    steps: Floats
    means: Floats
    lows: Floats
    highs: Floats


@dataclass(frozen=True)
class _Axes:
    last_step: float
    low: float
    high: float

    def x(self, step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / self.last_step, 1)

    def y(self, value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - self.low) / (self.high - self.low), 1)

    def points(self, steps: Floats, values: Floats) -> str:
        return " ".join(f"{self.x(step)},{self.y(value)}" for step, value in zip(steps, values, strict=True))


def draw_curves(curves: Curves, model_step: int) -> Html:
    """One chart for the losses, one for the validation metrics and one for each other value."""
    charts: dict[str, list[_Line]] = {"Loss": [], "Validation": []}
    for name, (steps, values) in curves.items():
        label = _LABELS.get(name, name.removeprefix("val_"))
        title = "Loss" if name.endswith("loss") else "Validation" if name.startswith("val_") else label.capitalize()
        if line := _condense(label, np.asarray(steps, float), np.asarray(values, float)):
            charts.setdefault(title, []).append(line)
    last_step = max(1, model_step, *(np.asarray(steps).max(initial=0) for steps, _ in curves.values()))
    drawn = [_chart(title, lines, model_step, last_step) for title, lines in charts.items() if lines]
    if not drawn:
        return note("No steps were logged.")
    caption = f"By step. The dashed line marks the model that was kept, from step {model_step:,}."
    if any((line.lows < line.highs).any() for lines in charts.values() for line in lines):
        caption += " A long curve shows the mean of neighbouring steps, with their range shaded."
    return join([note(caption), tag("div", *drawn, class_="charts")])


def draw_coverage(coverage: Floats, errors: Floats) -> Html:
    """`coverage` rises, and is in percent."""
    shown = np.unique(np.linspace(0, len(errors) - 1, _MOST_POINTS).astype(np.intp))
    title = "Error by the percentage of images taken"
    return _chart(title, [_Line(title.lower(), coverage[shown], *[errors[shown]] * 3)], 100, 100, "coverage")


def _condense(label: str, steps: Floats, values: Floats) -> _Line | None:
    steps, values = steps[np.isfinite(values)], values[np.isfinite(values)]
    if not len(values):
        return None
    starts = np.arange(0, len(values), -(-len(values) // _MOST_POINTS))
    counts = np.diff(starts, append=len(values))
    middles, means = (np.add.reduceat(each, starts) / counts for each in (steps, values))
    return _Line(label, middles, means, np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts))


def _chart(title: str, lines: list[_Line], model_step: int, last_step: float, unit: str = "step") -> Html:
    levels = round_levels(min(line.lows.min() for line in lines), max(line.highs.max() for line in lines))
    axes = _Axes(last_step, levels[0], levels[-1])

    parts = []
    for level in levels:
        y = axes.y(level)
        parts += [tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y), tag("text", short(level), x=_LEFT - 6, y=y + 4)]
    for step in range(0, int(axes.last_step) + 1, max(int(tick_spacing(axes.last_step)), 1)):
        parts.append(tag("text", short(step), x=axes.x(step), y=_BOTTOM + 18, class_="step"))
    parts.append(tag("line", x1=axes.x(model_step), x2=axes.x(model_step), y1=_TOP, y2=_BOTTOM, class_="kept"))
    parts += [tag("g", *_marks(line, axes, unit), class_=f"s{number % 4}") for number, line in enumerate(lines)]
    keys = [tag("span", line.label, class_=f"key s{number % 4}") for number, line in enumerate(lines)]
    return tag(
        "figure",
        tag("figcaption", tag("b", title), *(keys if lines[0].label != title.lower() else [])),
        tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=f"{title} by {unit}"),
    )


def _marks(line: _Line, axes: _Axes, unit: str) -> list[Html]:
    marks = [tag("polyline", points=axes.points(line.steps, line.means))]
    if (line.lows < line.highs).any():
        outline = f"{axes.points(line.steps, line.highs)} {axes.points(line.steps[::-1], line.lows[::-1])}"
        marks.append(tag("polygon", points=outline))
    if len(line.steps) <= _MOST_DOTS:
        for step, value in zip(line.steps, line.means, strict=True):
            hint = tag("title", f"{unit} {step:,.0f}: {value:.4g}")
            marks.append(tag("circle", hint, cx=axes.x(step), cy=axes.y(value), r=2.5))
    return marks
