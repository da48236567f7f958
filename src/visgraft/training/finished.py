"""The files of a finished run, and the one checkpoint from which a lost one is made again."""

import json
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from visgraft.core.console import log
from visgraft.core.errors import ModelError, RunError, WeightsError, WriteError
from visgraft.core.files import remove_drafts, write_bytes, write_errors
from visgraft.models.file import write_model
from visgraft.models.spec import ModelSpec
from visgraft.runs.lock import FolderLock
from visgraft.runs.metrics import jsonable
from visgraft.runs.saved_model import DIVERGED, MODEL_FILE, SUMMARY, SavedModel, read_saved_model, stated_metrics
from visgraft.runs.store import FINAL, CheckpointStore
from visgraft.tasks.figures import Metrics
from visgraft.weights.read import open_checkpoint

REPORT = "report.html"
# What a run writes before it has saved a step, but for the files that the next start replaces anyway.
_OF_A_START = (
    "checkpoints/step-*", ".newest-checkpoint", "metrics.jsonl", "tensorboard/events.*", "provenance.json", "git.diff",
    "git.restart-*.diff", "weight_plan.json", "images.npz", "data_changes.json", DIVERGED,
)  # fmt: skip


def mark_finished(folder: Path, model: SavedModel, summary: object, seed: int, *, keeps_checkpoints: bool) -> None:
    """Write the summary, after the model file and the report. Before that, the checkpoints give way to the results."""
    content = (json.dumps(jsonable(summary, "the summary"), indent=2, ensure_ascii=False) + "\n").encode(
        "utf-8", "surrogateescape"
    )
    if not keeps_checkpoints:
        store = CheckpointStore(folder)
        with suppress(WriteError, OSError):  # Then the last checkpoint stays, and serves as well.
            final = replace(model, results={REPORT: (folder / REPORT).read_bytes(), SUMMARY: content})
            store.write(store.newest_step() or 0, final.as_state(), {"seed": seed, FINAL: 1})
            for damaged in store.folder.glob("step-*.damaged"):
                damaged.unlink()
    write_bytes(folder / SUMMARY, content)


def finished_metrics(folder: Path) -> Metrics | None:
    """The metrics of a finished run, whose lost or damaged results are made again. None if it has to go on for that."""
    metrics, model = stated_metrics(folder), folder / MODEL_FILE
    has_model = _is_whole(model)
    if metrics and has_model:
        remove_drafts(folder)
        return metrics
    store = CheckpointStore(folder)
    if not _has_results(folder) and not store.looks_final():
        return None
    with closing(FolderLock.acquire(folder)):
        if not has_model and model.exists():
            log.warning("%s is damaged, so it is made again. The old file is now %s.damaged.", model, model.name)
            with write_errors(model):
                model.replace(f"{model}.damaged")
        whole = store.newest_whole()
        if whole is None or FINAL not in whole.facts or (saved := read_saved_model(whole)) is None:
            return None
        store.prune()
        if not has_model:
            write_model(saved.weights, saved.metadata, model)
        for name in (REPORT, SUMMARY):
            if not (folder / name).exists() or (name == SUMMARY and not metrics):
                write_bytes(folder / name, saved.results[name])
    return stated_metrics(folder)


def _has_results(folder: Path) -> bool:
    return (folder / MODEL_FILE).exists() or (folder / SUMMARY).exists()


def saved_step(folder: Path) -> float | None:
    """How far the run has been saved: None for not at all, and infinity for one with results."""
    store = CheckpointStore(folder)
    return float("inf") if _has_results(folder) or store.looks_final() else store.newest_step()


def clear_start(folder: Path) -> None:
    """Make room for a run with other settings, in a folder in which no step is saved."""
    with closing(FolderLock.acquire(folder)), write_errors(folder):
        if saved_step(folder):
            raise RunError(f"another command saved a step in {folder} a moment ago. Use another --out.")
        for path in [path for pattern in _OF_A_START for path in folder.glob(pattern)]:
            path.unlink()


def _is_whole(model: Path) -> bool:
    try:
        return ModelSpec.from_metadata(open_checkpoint(model).metadata, str(model)) is not None
    except (WeightsError, ModelError):
        return False
