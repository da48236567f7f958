"""Puts the page together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from visgraft.core.figures import bounds_in_words, figure
from visgraft.core.files import PathLike, write_text
from visgraft.report.curves import Curves, draw_curves
from visgraft.report.data_check import DataCheck
from visgraft.report.markup import Html, fold, join, note, table, tag

# Were any markup to slip through, the browser would still run and fetch nothing.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_METRIC_NAMES = {
    "accuracy": "accuracy", "balanced_accuracy": "balanced accuracy", "map": "mAP", "r2": "R\N{SUPERSCRIPT TWO}",
    "count": "validation images", "unknown": "of unknown classes", "unknown_flagged": "of those flagged",
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Report:
    """Everything that the page shows.

    Attributes:
        metrics: The final model's, on the validation images.
        model_step: The step that the final model is from, out of `steps`.
        curves: For each logged name, its steps and its values.
        results: The task's own sections, by their titles.
        weight_plan: As text, or None if no weights were loaded.
        settings, provenance: Rows of a name and a value.
    """

    title: str
    subtitle: str
    classes: Sequence[str]
    metrics: Mapping[str, Any]
    steps: int
    model_step: int
    curves: Curves
    results: Mapping[str, Html]
    data: DataCheck
    weight_plan: str | None
    settings: Sequence[tuple[str, str]]
    provenance: Sequence[tuple[str, str]]
    cautions: Sequence[str] = ()


def write_report(report: Report, path: PathLike) -> None:
    """Write the page of a run."""
    sections = {
        "Curves": draw_curves(report.curves, report.model_step),
        **report.results,
        "Data": report.data.draw(report.classes),
        "Weights": tag("pre", report.weight_plan) if report.weight_plan else note("No weights were loaded."),
        "Settings": fold("All settings, as in config.yaml", table([], report.settings, "text")),
        "Provenance": table([], report.provenance, "text"),
    }
    figures = {report.data.noun[1]: f"{len(report.classes):,}", "steps": f"{report.steps:,}"}
    header = [note(report.subtitle), headline(report.metrics, report.cautions, figures)]
    write_text(path, page_of_sections(report.title, header, sections))


def page_of_sections(title: str, header: Sequence[Html], sections: Mapping[str, Html]) -> Html:
    return html_page(
        title,
        header,
        tag("nav", *(tag("a", name, href=f"#{name.lower()}") for name in sections)),
        *(tag("section", tag("h2", name), content, id=name.lower()) for name, content in sections.items()),
    )


def html_page(title: str, header: Sequence[Html], *content: Html) -> Html:
    """A whole HTML file that has no script and fetches nothing."""
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{title} - visgraft"),
        tag("style", Html((files(__package__) / "style.css").read_text(encoding="utf-8"))),
    )
    body = tag("body", tag("header", tag("h1", title), *header), *content)
    return join([Html("<!doctype html>\n"), tag("html", head, body, lang="en"), "\n"])


def headline(metrics: Mapping[str, Any], cautions: Sequence[str], more: Mapping[str, str]) -> Html:
    """`cautions` come before any figure, and `more` figures after the metrics."""
    figures = {
        _METRIC_NAMES.get(name, name.upper()): figure(value, grouped=True)
        for name, value in metrics.items()
        if isinstance(value, int | float) and name != "baseline"
    }
    cards = (tag("div", tag("dt", name), tag("dd", value)) for name, value in (figures | dict(more)).items())
    findings = (tag("p", each[:1].upper() + each[1:], class_="finding") for each in cautions)
    bounds = [note(bounds_in_words(next(iter(figures)), metrics))] if "interval" in metrics else []
    return join([*findings, tag("dl", *cards), *bounds])
