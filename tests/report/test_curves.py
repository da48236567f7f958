import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st
from report_support import Page

from visgraft.report.curves import draw_curves


def points(element):
    return np.array([pair.split(",") for pair in element["points"].split()], float)


def test_a_million_steps_stay_small_and_keep_a_single_spike():
    values = np.ones(1_000_000)
    values[500_000] = 9
    markup = draw_curves({"loss": (np.arange(1, len(values) + 1), values)}, len(values))
    page = Page(markup)
    line, band = points(page.all("polyline")[0]), points(page.all("polygon")[0])
    x, y = band[band[:, 1].argmin()]
    assert len(markup) < 12_000 and y < line[:, 1].min() - 100 and abs(x - line[:, 0].mean()) < 2


@given(st.lists(st.floats(width=32), max_size=8))
@example([0.0])
@example([-2.0, -2.0])
def test_every_finite_value_lies_inside_the_chart(values):
    page = Page(draw_curves({"loss": (range(1, len(values) + 1), values)}, 0))
    assert len(page.all("circle")) == np.isfinite(values).sum()
    assert all(0 <= float(dot["cx"]) <= 340 and 0 <= float(dot["cy"]) <= 210 for dot in page.all("circle"))


def test_a_run_without_steps_says_so():
    assert "No steps" in draw_curves({}, 0)
