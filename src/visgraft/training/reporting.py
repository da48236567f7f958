"""Gathers what a finished run knows into `report.html`."""

import json
import shlex
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from visgraft.core.sample import Pixels
from visgraft.data.dataset import Dataset
from visgraft.data.open import class_counts
from visgraft.report.curves import Curves
from visgraft.report.data_check import DataCheck, Split
from visgraft.report.page import Report, write_report
from visgraft.report.pictures import try_picture
from visgraft.report.results import ClassifierResults
from visgraft.runs.provenance import without_secrets
from visgraft.training.inputs import Inputs
from visgraft.training.loop import Loop
from visgraft.training.reporting_boxes import detector_results
from visgraft.weights.plan import WeightPlan

_MOST_MISTAKES = 24
_THUMBNAIL_SIDE = 240


def write_run_report(folder: Path, loop: Loop, inputs: Inputs, plan: WeightPlan | None) -> None:
    """Write `report.html`. Call it on rank 0, after `loop.finish`. It decodes only the images that it shows."""
    spec, chosen = loop.task.spec, loop.chosen
    report = Report(
        title=folder.resolve().name,
        subtitle=_shareable(f"{loop.config.model.name}, trained on {inputs.train.source}"),
        classes=spec.classes,
        metrics=chosen["metrics"],
        steps=loop.total_steps,
        model_step=chosen["step"],
        curves=_read_curves(folder / "metrics.jsonl", loop.start_figures),
        results=(detector_results if inputs.has_boxes else _classifier_results)(chosen, inputs.val),
        data=_data_check(inputs),
        weight_plan=None if plan is None else _shareable(str(plan)),
        settings=list(_rows(loop.config.model_dump(mode="json"))),
        provenance=_read_provenance(folder / "provenance.json"),
    )
    write_report(report, folder / "report.html")


def _classifier_results(chosen: Mapping[str, Any], val: Dataset) -> ClassifierResults:
    assert val.labels is not None
    predicted, confidences = np.asarray(chosen["predicted"]), np.asarray(chosen["confidences"])
    wrong = np.flatnonzero(predicted != val.labels)
    mistakes = []
    for index in wrong[np.argsort(-confidences[wrong], kind="stable")[:_MOST_MISTAKES]].tolist():
        guess, label = val.classes[predicted[index]], val.classes[val.labels[index]]
        facts = [("labelled", label), ("taken for", guess), ("confidence", f"{confidences[index]:.3f}")]
        mistakes.append(try_picture(partial(_thumbnail, val, index), val.key(index), facts))
    return ClassifierResults(val.labels, predicted, mistakes)


def _thumbnail(dataset: Dataset, index: int) -> Pixels:
    image = Image.fromarray(dataset.image(index, _THUMBNAIL_SIDE))
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    return np.asarray(image)


def _data_check(inputs: Inputs) -> DataCheck:
    datasets = {"train": inputs.train, "val": inputs.val}
    return DataCheck(
        splits=[Split(name, each.source, len(each), class_counts(each)) for name, each in datasets.items()],
        unit="boxes" if inputs.has_boxes else "images",
        notes=list(dict.fromkeys(note for each in datasets.values() for note in each.notes)),
        skipped=[each.reason for each in inputs.skipped],
    )


def _read_curves(path: Path, start_figures: Mapping[str, float]) -> Curves:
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
    return without_secrets([text])[0]
