"""The model that a checkpoint of `visgraft train` describes, which can be used without knowing how the run trains."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from visgraft.core.console import log
from visgraft.core.errors import RunError
from visgraft.runs.checkpoint import DamagedCheckpointError, read_checkpoint
from visgraft.runs.record import read_record
from visgraft.runs.store import CheckpointStore, Whole

MODEL_FILE = "model.safetensors"
SUMMARY = "summary.json"
# It holds the message with which the run failed.
DIVERGED = "diverged.txt"
_NAME = ".model"


@dataclass(frozen=True)
class SavedModel:
    """What the model file would hold if the run ended now.

    Attributes:
        metadata: That of its `ModelSpec`.
        weights: Its state dict. Tensors that the checkpoint holds anyway take no more room.
        step: After which the weights were taken.
        is_best: They were chosen by a validation, and are not just the newest.
        results: Once the run has finished, the content of its other result files, by name.
    """

    metadata: Mapping[str, str]
    weights: Mapping[str, Tensor]
    step: int
    is_best: bool
    results: Mapping[str, bytes] = field(default_factory=dict)

    def as_state(self) -> dict[str, object]:
        """The last keyword for `Run.save`. `Run.resume` does without it."""
        return {_NAME: dict(vars(self))}


def read_saved_model(whole: Whole) -> SavedModel | None:
    """None if the checkpoint describes no model."""
    state = read_checkpoint(whole.path, [_NAME]).get(_NAME)
    return state and SavedModel(**state)


def stated_metrics(folder: Path) -> dict[str, Any] | None:
    """Those of a finished run's model, or None if its summary is missing or damaged."""
    try:
        return json.loads((folder / SUMMARY).read_text(encoding="utf-8", errors="surrogateescape"))["metrics"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def model_so_far(folder: Path) -> SavedModel | None:
    """That of the newest whole checkpoint, or None if `folder` is no run. The run may be training meanwhile."""
    if read_record(folder) is None:
        return None
    if (mark := folder / DIVERGED).is_file():
        raise RunError(f"cannot use {folder}: {mark.read_text(encoding='utf-8', errors='replace').strip()}")
    store, advice = CheckpointStore(folder), "Repeat its train command to continue it"
    # A live run deletes its old checkpoints, perhaps just as one is read.
    for _ in range(3):
        try:
            if whole := store.newest_whole():
                saved = read_saved_model(whole)
                break
        except DamagedCheckpointError:
            continue
    else:
        raise RunError(f"the run in {folder} holds no {MODEL_FILE}, and no whole checkpoint yet. {advice}.")
    if saved is None:
        raise RunError(
            f"the run in {folder} holds no {MODEL_FILE}, and the checkpoints of an earlier visgraft do not describe "
            f"their model. {advice}: it can be used once a step is saved, as by Ctrl-C."
        )
    state = f"has lost its {MODEL_FILE}" if saved.results else "is unfinished"
    kind = "best model so far" if saved.is_best else "newest model"
    log.warning("the run in %s %s. Using its %s, of step %d.", folder, state, kind, saved.step)
    return saved
