"""`run.json`: marks a folder as a training run's, and says which settings, data and weights it was started with."""

import json
from dataclasses import asdict, dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any

from visgraft.core.errors import RunError, first_few
from visgraft.core.files import write_json
from visgraft.core.pixel_rules import FIRST_RULES, PixelRules
from visgraft.core.urls import without_secrets

# Version 2 added the pixel rules, and settings such as `task`.
FORMAT_VERSION = 2
_NAME = "run.json"
_FORMAT = "visgraft run"


@dataclass(frozen=True)
class RunRecord:
    """It is the first file that a run writes, and it never changes.

    Attributes:
        settings: Every setting, resolved. The secrets of URLs are not written.
        given: The dotted names of those that the user chose.
        fingerprints: Of the "train" and "val" data, and of the starting "weights".
        counts: The samples in "train" and "val".
        formats: The data formats that read "train" and "val". Version 1 has none.
        pixel_rules: How its images are decoded.
        license: That of the starting weights, if known.
        model: The description of the starting model, as in a model file. Version 1 has none.
    """

    settings: dict[str, Any]
    given: list[str]
    fingerprints: dict[str, str]
    counts: dict[str, int]
    formats: dict[str, str] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION
    pixel_rules: PixelRules = FIRST_RULES
    license: str | None = None
    model: dict[str, Any] | None = None

    def write(self, folder: Path) -> None:
        write_json(
            folder / _NAME,
            {
                "format": _FORMAT,
                **asdict(self),
                "settings": without_secrets(self.settings),
                "model": without_secrets(self.model),
            },
        )


def drop_secrets(folder: Path, record: RunRecord) -> None:
    """Version 1 stored URLs whole."""
    if (settings := without_secrets(record.settings)) != record.settings:
        content = json.loads((folder / _NAME).read_text(encoding="utf-8", errors="surrogateescape"))
        write_json(folder / _NAME, content | {"settings": settings})


def read_record(folder: Path) -> RunRecord | None:
    """The folder's record, or None if it has none of ours."""
    path = folder / _NAME
    try:
        content = json.loads(path.read_text(encoding="utf-8", errors="surrogateescape"))
        if not isinstance(content, dict) or content.get("format") != _FORMAT:
            return None
        if content["format_version"] > FORMAT_VERSION:
            raise RunError(f"{path} was written by a newer visgraft. Upgrade visgraft to use this run.")
        settings, given, fingerprints, counts = itemgetter("settings", "given", "fingerprints", "counts")(content)
        formats, version = content.get("formats", {}), content["format_version"]
        rules = PixelRules.from_json(content["pixel_rules"]) if "pixel_rules" in content else FIRST_RULES
        license, model = content.get("license"), content.get("model")
        return RunRecord(settings, given, fingerprints, counts, formats, version, rules, license, model)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise RunError(f"cannot read {path}: {error}. Restore it, or use another folder.") from error


def inspect_folder(folder: Path) -> RunRecord | None:
    """The record of the run in `folder`, or None if one may start there. Raises if it holds anything else."""
    try:
        record = read_record(folder)
        entries = [] if record or not folder.exists() else sorted(folder.iterdir())
    except OSError as error:
        reason = "it is a file" if isinstance(error, NotADirectoryError) else error.strerror
        raise RunError(f"cannot use {folder} as a run folder: {reason}. Choose another --out.") from error
    # A run that was killed before its record was whole leaves only hidden files: its lock, and the record's draft.
    if others := [entry.name for entry in entries if not entry.name.startswith(".")]:
        raise RunError(
            f"{folder} holds something other than a visgraft run ({first_few(others, 3)}). "
            "Nothing was changed. Choose a new or empty folder with --out."
        )
    return record
