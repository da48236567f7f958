"""Gathers what a finished run knows into `report.html`."""

import json
import shlex
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from visgraft.config.schema import Config
from visgraft.core.urls import hide_secrets
from visgraft.report.data_check import DataCheck, Split
from visgraft.report.page import Report, write_report
from visgraft.runs.provenance import shareable
from visgraft.tasks.findings import report_sections
from visgraft.tasks.presenter import Presenter
from visgraft.training.inputs import Inputs
from visgraft.training.program import Outcome
from visgraft.weights.plan import WeightPlan


def write_run_report(folder: Path, config: Config, outcome: Outcome, inputs: Inputs, plan: WeightPlan | None) -> None:
    """Write `report.html`. Call it on rank 0. It decodes only the images that it shows."""
    spec = outcome.spec
    presenter = inputs.task.presenter(spec)
    report = Report(
        title=folder.resolve().name,
        subtitle=_shareable(f"{config.model.name}, trained on {inputs.train.source}"),
        classes=spec.classes,
        metrics=outcome.metrics,
        steps=outcome.steps,
        model_step=outcome.model.step,
        curves=read_curves(folder / "metrics.jsonl", outcome.start_figures),
        results=report_sections(presenter, outcome.metrics, outcome.predictions, inputs.val, outcome.explainer),
        cautions=presenter.cautions(outcome.metrics, inputs.val),
        data=_data_check(inputs, presenter),
        weight_plan=None if plan is None else _shareable(str(plan)),
        settings=list(_rows(config.model_dump(mode="json"))),
        provenance=_read_provenance(folder / "provenance.json"),
    )
    write_report(report, folder / "report.html")


def _data_check(inputs: Inputs, presenter: Presenter[Any]) -> DataCheck:
    datasets = {"train": inputs.train, "val": inputs.val}
    return DataCheck(
        splits=[
            Split(name, each.source, len(each), {} if each.truth is None else each.truth.counts())
            for name, each in datasets.items()
        ],
        unit=presenter.unit,
        notes=list(dict.fromkeys(hide_secrets(note) for each in datasets.values() for note in each.notes)),
        skipped=[each.reason for each in inputs.skipped],
        noun=presenter.noun,
    )


def read_curves(path: Path, start_figures: Mapping[str, float]) -> dict[str, tuple[array, array]]:
    """Each logged number over the steps. A line that someone has spoilt is passed over."""
    curves: dict[str, tuple[array, array]] = defaultdict(lambda: (array("d"), array("d")))
    with suppress(OSError), path.open("rb") as file:
        for line in file:
            try:
                values = json.loads(line)
                step = float(values.pop("step"))
            except (ValueError, KeyError, TypeError, AttributeError):
                continue
            for name, value in values.items():
                if isinstance(value, int | float) and name != "epoch":
                    curves[name][0].append(step)
                    curves[name][1].append(value)
    for name, value in start_figures.items():
        curves[name][0].insert(0, 0)
        curves[name][1].insert(0, value)
    return curves


def _read_provenance(path: Path) -> list[tuple[str, str]]:
    try:
        record = json.loads(path.read_text(encoding="utf-8", errors="surrogateescape"))
        record["command"] = shlex.join(record["command"])
        record["restarts"] = ", ".join(start["started"] for start in record["restarts"]) or "none"
    except (OSError, ValueError, KeyError, TypeError):
        return [(path.name, "could not be read")]
    record.pop("format_version", None)
    if record.get("git"):
        record["git"].pop("untracked", None)
    versions = record.get("versions", {})
    record["versions"] = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    return [(name, value) for name, value in _rows(record) if value != "null"]


def _rows(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Nested values under their dotted names."""
    for name, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from _rows(value, f"{prefix}{name}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield f"{prefix}{name}", _shareable(f"{name}={text}").removeprefix(f"{name}=")


def _shareable(text: str) -> str:
    """Reports get passed around, and a URL of weights may hold a login or a signature."""
    return shareable([text])[0]
