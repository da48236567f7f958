"""What a run says and writes as it begins, and as it ends."""

import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from visgraft.config.load import save_config
from visgraft.core.console import log
from visgraft.core.errors import RunError, first_few
from visgraft.core.figures import counted
from visgraft.core.urls import without_secrets
from visgraft.core.world import World
from visgraft.models.build import Graft
from visgraft.models.file import write_model
from visgraft.models.licenses import warn_of_license
from visgraft.models.spec import ModelSpec
from visgraft.runs.provenance import note_the_end, write_provenance
from visgraft.runs.record import RunRecord, drop_secrets, inspect_folder
from visgraft.runs.run import Run
from visgraft.runs.saved_model import MODEL_FILE, SavedModel
from visgraft.runs.training_features import write_training_features
from visgraft.training.divergence import require_no_divergence
from visgraft.training.finished import mark_finished
from visgraft.training.inputs import Inputs
from visgraft.training.plan import RunPlan
from visgraft.training.program import Outcome, Program
from visgraft.training.reporting import write_run_report
from visgraft.training.start import WEIGHT_PLAN


class TrainingRun(Run):
    """It adds `trained_on` to the model in each checkpoint. A ladder's own state would hold several copies of it."""

    def __init__(self, folder: Path, trained_on: str | None, **options: Any) -> None:
        super().__init__(folder, **options)
        self._trained_on = trained_on

    def save(self, step: int, **stateful: Any) -> bool:
        model = SavedModel(**stateful[".model"])
        if spec := ModelSpec.from_metadata(model.metadata, MODEL_FILE):
            model = replace(model, metadata=replace(spec, trained_on=self._trained_on).to_metadata())
        return super().save(step, **stateful | model.as_state())


def announce(program: Program, grafted: Graft, inputs: Inputs, world: World) -> None:
    if grafted.plan is not None:
        log.info("%s", replace(grafted.plan, notes=()))  # Loading has shown the notes already.
        warn_of_license(grafted.license, grafted.plan.source)
    if tile := grafted.options.get("tile_size"):
        log.info("The detector sees each image in tiles of %dx%d.", *tile)
    if known := grafted.known:
        new = [name for name, row in zip(inputs.train.classes, known.rows, strict=True) if row is None]
        kept = counted(len(known.rows) - len(new), "row")
        log.info(
            "The head then takes %s from the earlier one by name%s.", kept, f", and adds {first_few(new)}" * bool(new)
        )
        if known.dropped:
            log.warning(
                "the data has no %s, so the new model will not know what the earlier one did of that. "
                "To keep it, add its images to the data.", first_few(known.dropped),
            )  # fmt: skip
    elif inputs.own.module is not None and grafted.plan is None:
        log.info("The module's weights look %s.", "trained, so it is fine-tuned" if grafted.came_trained else "random")
    if unusual := inputs.train.pixel_rules.in_words():
        log.info("In these images, %s. The model keeps that rule.", unusual)
    log.info(
        "Training %s at %dx%d on %s, validating on %d: %s on %s%s (%s), seed %d.",
        program.config.model.name, *grafted.preprocessing.size, counted(len(inputs.train), "image"), len(inputs.val),
        program.extent, f"{world.size} x " * (world.size > 1), world.device.type, world.precision,
        world.seed,
    )  # fmt: skip
    for note in inputs.overlap.notes:
        log.warning("%s", note)
    for entry in program.config.model.unfreeze:
        if entry.epoch >= (program.config.epochs or 0):
            log.warning(
                "model.unfreeze waits for %s to be done, but the run has %d, so %r stays frozen.",
                counted(entry.epoch, "epoch"), program.config.epochs, entry.pattern,
            )  # fmt: skip


def open_folder(
    folder: Path, found: RunRecord | None, new: RunRecord | None, plan: RunPlan, grafted: Graft, world: World
) -> None:
    if inspect_folder(folder) != found:
        raise RunError(f"another command began a run in {folder} a moment ago. Use another --out.")
    if new:
        new.write(folder)
    elif found:
        drop_secrets(folder, found)
    save_config(without_secrets(plan.settings.model_dump()), folder / "config.yaml")
    write_provenance(
        folder, seed=world.seed, fingerprints=plan.fingerprints, device=world.device, processes=world.size,
        save_diff=plan.settings.save_diff,
    )  # fmt: skip
    if grafted.plan is not None:
        grafted.plan.save(folder / WEIGHT_PLAN, overwrite=True)


def write_results(
    folder: Path, plan: RunPlan, outcome: Outcome, inputs: Inputs, grafted: Graft, seed: int, started: float
) -> None:
    require_no_divergence(folder, outcome.model.step)
    spec = replace(outcome.spec, trained_on=inputs.trained_on)
    outcome = replace(outcome, spec=spec, model=replace(outcome.model, metadata=spec.to_metadata()))
    model = outcome.model
    for caution in inputs.task.presenter(outcome.spec).cautions(outcome.metrics, inputs.val):
        log.warning("%s", caution)
    write_model(model.weights, model.metadata, folder / MODEL_FILE)
    if neighbours := outcome.explainer.neighbours:
        write_training_features(folder, neighbours.images.key_list(), neighbours.features)
    write_run_report(folder, plan.settings, outcome, inputs, grafted.plan)
    summary = {"steps": outcome.steps, "metrics": outcome.metrics, "model_step": model.step, **outcome.details}
    skipped = {"skipped": len(inputs.skipped), "skipped_images": [asdict(each) for each in inputs.skipped]}
    summary["val_left_out"] = len(inputs.overlap.left_out)
    note_the_end(folder, time.monotonic() - started)
    mark_finished(folder, model, summary | skipped, seed, keeps_checkpoints="checkpoint.keep" in plan.given)
