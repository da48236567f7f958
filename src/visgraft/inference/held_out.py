"""Chooses what `evaluate` scores, so that a run's own training images never pass for validation."""

from collections.abc import Mapping
from os.path import realpath
from pathlib import Path
from typing import Any

from visgraft.core.console import log
from visgraft.core.errors import DataError
from visgraft.core.files import expanded
from visgraft.data.dataset import Dataset
from visgraft.data.division import divide
from visgraft.data.formats.format import as_read_before
from visgraft.data.formats.table import read_splits
from visgraft.data.open import open_for_evaluation, open_splits
from visgraft.data.screening import fingerprint
from visgraft.models.spec import ModelSpec
from visgraft.runs.record import RunRecord, read_record


def evaluation_data(
    data: Any,
    spec: ModelSpec,
    run_folder: Path | None,
    split: str | None,
    on_error: str | None,
    columns: Mapping[str, Any],
) -> tuple[Dataset, str]:
    """The dataset, and what to do about its damaged images. A run's own data is read as the run read it."""
    columns = {"pixel_rules": spec.pixel_rules, **columns}
    record = read_record(run_folder) if run_folder else None
    if record is None or not (_is_at_its_place(data, record) or _is_a_copy(data, spec, record, columns)):
        return open_for_evaluation(data, spec.classes, task=spec.task, split=split, **columns), on_error or "raise"
    settings, options = record.settings["data"], _as_the_run_read(record, columns)
    if split is None and not settings["val"]:
        data, options = open_splits(data, task=spec.task, **options)[1], {}
    dataset = open_for_evaluation(data, spec.classes, task=spec.task, split=split, **options)
    if split is None and settings["val"] and len(dataset) == record.counts["train"]:
        log.warning("%s is the data that this run was trained on. It was validated on %s.", data, settings["val"])
    return dataset, on_error or settings["on_error"]


def _is_at_its_place(data: Any, record: RunRecord) -> bool:
    known = record.settings["data"]["path"]
    return bool(known) and isinstance(data, str | Path) and realpath(expanded(data)) == realpath(known)


def _is_a_copy(data: Any, spec: ModelSpec, record: RunRecord, columns: Mapping[str, Any]) -> bool:
    """Only data without splits needs recognising, since the run divided that itself."""
    options = _as_the_run_read(record, columns)
    fraction = options.pop("val_fraction")
    try:
        whole = read_splits(data, spec.task, spec.classes, **options).get(None)
    except DataError:  # Other data need not be in the run's format.
        return False
    if whole is None or len(whole) != sum(record.counts.values()):
        return False
    return fingerprint(divide(whole, fraction, record.format_version)[1]) == record.fingerprints["val"]


def _as_the_run_read(record: RunRecord, columns: Mapping[str, Any]) -> dict[str, Any]:
    settings = record.settings["data"]
    options = {name: value for name, value in settings.items() if name.endswith(("_column", "_fraction"))}
    options["format"] = settings.get("format")
    options |= as_read_before(record.format_version, record.formats.get("train"))
    return options | {name: value for name, value in columns.items() if value is not None}
