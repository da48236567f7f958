"""What a run was started with, and whether a command continues it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from visgraft.config.load import load_config
from visgraft.config.request import Request, by_dotted_name, with_values
from visgraft.config.schema import Config
from visgraft.core.errors import RunError
from visgraft.core.pixel_rules import PixelRules
from visgraft.core.urls import without_secrets
from visgraft.runs.record import RunRecord

# These change how fast a run goes or where its files lie. The data and weights themselves are fingerprinted.
_HARMLESS = (
    "workers", "device", "deterministic", "tensorboard", "data.path", "data.val", "data.cache", "data.cache_gib",
    "data.on_change", "checkpoint.every_steps", "checkpoint.every_seconds", "checkpoint.keep", "save_diff",
)  # fmt: skip
# A command that leaves these out takes the run's.
_REMEMBERED = ("seed", "task", "data.format", "time_limit")
# A path is made absolute only while its file is there.
_MAY_BE_GONE = ("model.name", "model.weights")
_WEIGHT_CHANGES = {
    "weights": "the starting weights have changed",
    "normalisation": "the mean or std that comes with the starting weights has changed",
}
_WAY_OUT = "Nothing was changed. Use {} to continue it, or another --out to start a new run."


class OtherSettingsError(RunError):
    """The folder's run has other settings than the command."""


class OtherInputsError(RunError):
    """The folder's run has other data or starting weights than the command."""


@dataclass(frozen=True)
class RunPlan:
    """`run.json` with types: see `RunRecord`. What a run decides as it goes is kept in its checkpoints instead."""

    settings: Config
    given: frozenset[str]
    fingerprints: Mapping[str, str]
    counts: Mapping[str, int]
    pixel_rules: PixelRules

    @classmethod
    def from_record(cls, record: RunRecord) -> Self:
        settings, given = load_config(record.settings, schema=Config), frozenset(record.given)
        if settings.task is None:
            settings = with_values(settings, {"task": _task_of_version_1(settings, given)})
        return cls(settings, given, record.fingerprints, record.counts, record.pixel_rules)

    def as_record(self) -> RunRecord:
        given = [name for name in by_dotted_name(self.settings) if name in self.given]
        settings = self.settings.model_dump(mode="json")
        return RunRecord(settings, given, dict(self.fingerprints), dict(self.counts), pixel_rules=self.pixel_rules)

    def continued_with(self, request: Request, folder: Path) -> Config:
        """The stored settings with the request's harmless ones. Raises if it asks for a different run.

        A setting that the user chose neither then nor now keeps its stored value, so new defaults never strand a run.
        """
        stored, taken, changes = by_dotted_name(self.settings), {}, []
        for name, now in by_dotted_name(request.settings).items():
            then = stored[name]
            if name in _MAY_BE_GONE and now and then == os.path.abspath(os.path.expanduser(str(now))):  # noqa: PTH100, PTH111
                continue
            is_open = name in _REMEMBERED and (now is None or then is None)
            # A link may be signed anew. Of two forms of one, that which still has its secrets is of use.
            if now != then and without_secrets(now) == without_secrets(then):
                taken[name] = then if now == without_secrets(now) else now
            # Weights may move as data may, since they too are known by their fingerprint.
            elif name in _HARMLESS or (name == "model.weights" and now and then) or (is_open and then is None):
                taken[name] = now
            elif name in self.given | request.given and now != then and not is_open:
                then, now = without_secrets((then, now))
                changes.append(f"{name} was {then!r} and is now {'not set' if now is None else repr(now)}")
        if changes:
            way_out = _WAY_OUT.format("the same settings")
            raise OtherSettingsError(f"{folder} holds a run with other settings: {'; '.join(changes)}. {way_out}")
        return with_values(self.settings, taken)

    def require_same_weights(self, fingerprints: Mapping[str, str], folder: Path) -> None:
        """Raise if the starting weights are not those that the run began with."""
        for name, change in _WEIGHT_CHANGES.items():
            if name in fingerprints and fingerprints[name] != self.fingerprints.get(name, fingerprints[name]):
                way_out = _WAY_OUT.format("the originals")
                raise OtherInputsError(f"{folder} holds a run, but {change} since it began. {way_out}")


def _task_of_version_1(settings: Config, given: frozenset[str]) -> str | None:
    """That version read every label as a class, even one that now passes for tags or a value. Boxes tell their own."""
    # A detector's run refused the first two, and only a classifier's recipe filled in the third.
    is_filled = settings.early_epochs is not None and "early_epochs" not in given
    return "classify" if settings.optim.label_smoothing or settings.model.fit_head or is_filled else None
