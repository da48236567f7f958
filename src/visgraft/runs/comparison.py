"""Runs side by side, as lines of text."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from visgraft.core.console import log
from visgraft.core.errors import RunError
from visgraft.core.figures import figure
from visgraft.runs.provenance import seconds_taken, shareable
from visgraft.runs.record import RunRecord, read_record
from visgraft.runs.saved_model import SUMMARY

_NONE = "-"
_WIDEST = 48


@dataclass(frozen=True)
class _Column:
    record: RunRecord
    figures: dict[str, str]
    settings: dict[str, str]


def comparison(folders: Sequence[Path]) -> list[str]:
    columns = list(map(_column, folders))
    if len({each.record.fingerprints.get("val") for each in columns}) > 1:
        log.warning(
            "these runs were validated on different images or labels, so their metrics do not compare. "
            "Run visgraft evaluate with the same data for each."
        )
    rows = [["", *map(str, folders)], *_rows([each.figures for each in columns])]
    differing = [row for row in _rows([each.settings for each in columns]) if len(set(row[1:])) > 1]
    rows += [[""] * len(rows[0]), *([name, *_shortened(cells)] for name, *cells in differing)] if differing else []
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def _column(folder: Path) -> _Column:
    if (record := read_record(folder)) is None:
        raise RunError(f"{folder} is not a run folder: it has no run.json of visgraft's. Name the --out of a training.")
    path, figures = folder / SUMMARY, {"steps": "unfinished"}
    try:
        if path.exists():
            summary, seconds = json.loads(path.read_text(encoding="utf-8", errors="replace")), seconds_taken(folder)
            numbers = {name: value for name, value in summary["metrics"].items() if isinstance(value, int | float)}
            figures = {name: figure(value) for name, value in (numbers | {"steps": summary["steps"]}).items()}
            figures["time"] = _NONE if seconds is None else _duration(seconds)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise RunError(
            f"cannot read {path}: {error}. Repeat the run's train command, which writes it again."
        ) from error
    return _Column(record, figures, dict(_dotted(record.settings)))


def _dotted(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """What is not set is left out, as it is in the runs of a release that lacked the setting."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{name}.")
        elif value is not None and value != []:
            text = value if isinstance(value, str) and value.isprintable() else json.dumps(value, ensure_ascii=False)
            yield prefix + name, shareable([f"{name}={text}"])[0].removeprefix(f"{name}=")


def _rows(columns: Sequence[Mapping[str, str]]) -> list[list[str]]:
    names = dict.fromkeys(name for each in columns for name in each)
    return [[name, *(each.get(name, _NONE) for each in columns)] for name in names]


def _shortened(cells: list[str]) -> list[str]:
    """Long ones are shown from about where they begin to differ."""
    long = [cell for cell in cells if len(cell) > _WIDEST]
    alike = next((at for at, same in enumerate(zip(*long, strict=False)) if len(set(same)) > 1), 0)
    first = max(alike - _WIDEST // 3, 0)
    return [
        "..." * bool(first) + cell[first : first + _WIDEST] + "..." * (len(cell) > first + _WIDEST)
        if cell in long
        else cell
        for cell in cells
    ]


def _duration(seconds: float) -> str:
    return (
        f"{seconds:.0f} s"
        if seconds < 180
        else f"{seconds / 60:.0f} min"
        if seconds < 7200
        else f"{seconds / 3600:.1f} h"
    )
